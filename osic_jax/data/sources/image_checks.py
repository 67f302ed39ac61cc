"""Decodes images, to learn whether each can be read and which picture it is. The results are cached by stamp."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from osic_jax.config import DataOptions
from osic_jax.console import progress
from osic_jax.data.identity import identity_of
from osic_jax.data.images import PREPROCESSING_VERSION, describe_failure, try_decoding
from osic_jax.data.records import ImageCheck, ImageSource, Record
from osic_jax.files import cache_dir, write_text

_VERSION = [5, PREPROCESSING_VERSION]  # Other decoding may refuse a file that was sound.
_CHUNK = 64


def cache_key(options: DataOptions, split: str) -> str:
    return f"{os.path.abspath(options.path)}:{options.images}:{split}"


def checked_split(records: Sequence[Record], options: DataOptions, split: str, thorough: bool = False) -> list[Record]:
    return with_checks(records, f"Checking {split} images", cache_key(options, split), thorough)


def with_checks(records: Sequence[Record], title: str, key: str, thorough: bool = False) -> list[Record]:
    """Returns the records with their checks. An image that has one is not decoded again."""
    lacking = [record.image for record in records if record.check is None]
    checks = iter(check_images(lacking, title, key, thorough) if lacking else ())
    return [record if record.check else replace(record, check=next(checks)) for record in records]


def check_images(images: Sequence[ImageSource], title: str, key: str, thorough: bool = False) -> list[ImageCheck]:
    """Checks the images on all cores. `key` names the set in the cache. A thorough check trusts no earlier result."""
    file = cache_dir() / "checked" / f"{_digest(key.encode(errors='replace'))}.json"
    known = {} if thorough else _read_cache(file)
    chunks = [images[start : start + _CHUNK] for start in range(0, len(images), _CHUNK)]
    checks: list[ImageCheck] = []
    pool = ThreadPoolExecutor(min(64, os.cpu_count() or 1))
    try:
        with progress(title, len(images)) as advance:
            for done in pool.map(lambda chunk: [_check_image(image, known) for image in chunk], chunks):
                checks += done
                advance(len(done))
    finally:
        pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for all the rest.
    sound = {check.stamp: [check.digest, check.hash, check.remark] for check in checks if not check.fault}
    if thorough or not sound.keys() <= known.keys():
        if len(known) < 2 * len(sound):  # The set may come again with or without a part, but must not grow for ever.
            sound = known | sound
        with contextlib.suppress(OSError):  # Without a cache it is only slower.
            write_text(file, json.dumps({"version": _VERSION, "sound": sound}))
    return checks


def _read_cache(file: Path) -> dict[str, list[str]]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_bytes())
        if stored["version"] == _VERSION:
            return dict(stored["sound"])
    return {}


def _check_image(image: ImageSource, known: dict[str, list[str]]) -> ImageCheck:
    """Decodes the whole image, since nothing less finds damage in the middle of a file."""
    try:
        stamp = _digest(image.stamp().encode(errors="backslashreplace"))
        if stamp in known:
            digest, hashed, remark = known[stamp]
        else:
            data = image.read()
            remark = try_decoding(data)
            digest, hashed = identity_of(data)
    except Exception as error:  # Decoders raise nearly every type on a damaged file.
        is_url = isinstance(error, OSError) and "://" in image.name
        return ImageCheck("it is a URL; download it first" if is_url else describe_failure(error))
    return ImageCheck(digest=digest, hash=hashed, stamp=stamp, remark=remark)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
