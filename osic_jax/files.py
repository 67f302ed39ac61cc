"""Where caches live, and writes that a crash cannot leave half done."""

import json
import os
from pathlib import Path
from typing import Any

import platformdirs


def cache_dir() -> Path:
    return Path(os.environ.get("OSIC_CACHE_DIR") or platformdirs.user_cache_dir("osic-jax")).expanduser()


def partial_beside(path: Path) -> Path:
    """A hidden name of this process's own, to write to before renaming."""
    name = path.name if len(os.fsencode(path.name)) <= 200 else path.name[:50]  # A name has 255 bytes at most.
    return path.with_name(f".{name}.{os.getpid()}.partial")


def write_text(path: Path, text: str) -> None:
    """Replaces `path` in one step: a reader sees the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
    try:
        partial.unlink(missing_ok=True)  # It may be a link that someone left for us.
        with partial.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")
