"""A user's reader, named `module:object`. It yields what ours do, and is checked as it goes."""

import dataclasses
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from osic_jax.config import DataOptions
from osic_jax.config.components import Component, blaming
from osic_jax.data.records import Example, ImageBytes
from osic_jax.errors import OsicError

_SHAPE = "It should yield osic_jax.Example(image, captions) for each image."


def read(path: Path, options: DataOptions) -> Iterator[Example]:
    reader = Component("reader", options.format, options.options)
    examples = reader.make(path)
    if not isinstance(examples, Iterable) or isinstance(examples, str | bytes | dict):
        raise OsicError(f"{reader} returned {type(examples).__name__}. {_SHAPE}")
    tried: set[type] = set()
    with blaming(str(reader)):
        for number, example in enumerate(examples, 1):
            where = f"{reader.name}, example {number}"
            if fault := _fault(example):
                raise OsicError(f"{reader}, example {number}: {fault}. {_SHAPE}")
            image = example.image
            name = example.name
            if isinstance(image, os.PathLike):
                image = _as_name(Path(image), path if path.is_dir() else path.parent)
            elif isinstance(image, bytes):
                name = name or ("" if example.id is None else str(example.id))
                image = ImageBytes(f"{path}/{number}/{name}" if name else f"{path}/{number}", image)
            elif not isinstance(image, str):
                name = name or image.name
                if type(image) not in tried:
                    tried.add(type(image))
                    _try_source(image, str(reader))
            yield dataclasses.replace(example, image=image, name=name, where=example.where or where)


def _as_name(file: Path, folder: Path) -> str:
    """Python's paths start from the working directory. Names start from the data's folder, so ids survive a move."""
    if not file.exists():
        return file.as_posix()
    file, folder = Path(os.path.abspath(file)), Path(os.path.abspath(folder))
    return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()


def _fault(example: Any) -> str:
    if not isinstance(example, Example):
        return f"it is {type(example).__name__}"
    image = example.image
    captions = example.captions
    is_source = all(hasattr(image, name) for name in ("name", "read", "stamp"))
    if not (isinstance(image, str | os.PathLike | bytes) or is_source):
        return f"its image is {type(image).__name__}, not a path, bytes, or an object with name, read() and stamp()"
    if not all(isinstance(text, str) for text in (captions if isinstance(captions, list | tuple) else [captions])):
        return f"its captions are {str(captions)[:60]}, not a text or a list of texts"
    if not isinstance(example.id, int | str | None):
        return f"its id is {type(example.id).__name__}, not int or str"
    texts = (example.split, example.group, example.where, example.name, example.prompt)
    if not all(isinstance(text, str) for text in texts):
        return "its split, group, where, name and prompt must be texts"
    return ""


def _try_source(image: Any, reader: str) -> None:
    if not (isinstance(image.name, str) and isinstance(image.stamp(), str)):
        raise OsicError(f"{reader}: the name and the stamp() of its images must be texts.")
    try:
        cloudpickle.dumps(image)
    except (TypeError, pickle.PicklingError) as error:
        raise OsicError(f"{reader}: its images can't go to loader workers ({error}). Open files in read().") from None
