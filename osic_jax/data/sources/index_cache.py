"""What took a pass over a large file to learn, kept in the cache directory until that file changes."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

from osic_jax.data.records import ImageFile
from osic_jax.files import cache_dir, write_text


def remembered(file: str, question: str, learn: Callable[[], Any]) -> Any:
    """`learn()`, a JSON value. `question` tells apart what is kept about one file, and carries a version."""
    key = hashlib.sha256(f"{ImageFile(file).stamp()}:{question}".encode(errors="backslashreplace")).hexdigest()
    cached = cache_dir() / "indexes" / key[:32]
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = cached.read_text("ascii").partition(" ")
        if int(checksum) == zlib.crc32(text.encode()):
            return json.loads(text)
    value = learn()
    text = json.dumps(value)
    with contextlib.suppress(OSError):  # Without a cache it is only slower.
        write_text(cached, f"{zlib.crc32(text.encode())} {text}")
    return value
