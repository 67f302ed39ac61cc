"""A user's own code, named `module:object`: importing it, and saying so when it fails."""

import contextlib
import importlib
import os
import pkgutil
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osic_jax.errors import OsicError

Options = tuple[tuple[str, Any], ...]  # Pairs, since a model's config must be hashable.

_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def is_code(name: str) -> bool:
    return re.fullmatch(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*", name) is not None


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """A user's program may raise anything. This names it, and the last line of it that ran."""
    try:
        yield
    except OsicError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == what or not frame.filename.startswith(_LIBRARIES)]
        file = "" if not own or own[-1].filename == what else f", in {own[-1].filename}"
        line = f", line {own[-1].lineno}" if own else ""
        raise OsicError(f"{what}{file}{line}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Component:
    kind: str  # Such as "refiner".
    name: str
    options: Options = ()

    def __str__(self) -> str:
        return f"The {self.kind} {self.name}"

    def load(self) -> Any:
        """Imports the object. Whoever calls this must have the user's consent."""
        here = os.getcwd()
        sys.path.insert(0, here)
        importlib.invalidate_caches()
        try:
            with blaming(f"{self} can't be imported from {here} or the installed packages"):
                return pkgutil.resolve_name(self.name)
        finally:
            sys.path.remove(here)
            if here not in sys.path:  # Last, where it hides nothing of ours. Loader workers import from it too.
                sys.path.append(here)

    def make(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the object, with its options."""
        maker = self.load()
        with blaming(str(self)):
            return maker(*args, **kwargs, **dict(self.options))
