"""Caches the index of a large file, which takes a pass over it to build, until that file changes."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

from osic_jax.data.records import ImageFile
from osic_jax.files import cache_dir, write_text


def cached_index(file: str, kind: str, build: Callable[[], Any]) -> Any:
    """Returns `build()`, a JSON value. `kind` tells apart the indexes of one file, and carries a version."""
    key = hashlib.sha256(f"{ImageFile(file).stamp()}:{kind}".encode(errors="backslashreplace")).hexdigest()
    cached = cache_dir() / "indexes" / key[:32]
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = cached.read_text("ascii").partition(" ")
        if int(checksum) == zlib.crc32(text.encode()):
            return json.loads(text)
    value = build()
    text = json.dumps(value)
    with contextlib.suppress(OSError):  # Without a cache it is only slower.
        write_text(cached, f"{zlib.crc32(text.encode())} {text}")
    return value
