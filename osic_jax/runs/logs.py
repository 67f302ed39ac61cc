"""A run's `metrics.jsonl`, its TensorBoard events, and a user's own logger."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from osic_jax.config import Component, Config, blaming, nest
from osic_jax.console import warn
from osic_jax.errors import OsicError
from osic_jax.files import write_text


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Returns the whole lines of `metrics.jsonl`. A kill or a full disk may have torn the last one."""
    path = workdir / "metrics.jsonl"
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
            is_numeric = all(isinstance(value, int | float | None) for value in line.values())
            if is_numeric and line["step"] + line["time"] >= 0:
                lines.append(line)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return lines


class UserLogger:
    """Once training has begun, a logger that fails gets one warning. The run is worth more, and has its own log."""

    def __init__(self, config: Config, workdir: Path) -> None:
        self._component = Component("logger", config.train.logger, config.train.logger_options)
        self._log = self._component.make(ConfigDict(nest(config.values)), workdir)
        if not callable(self._log):
            raise OsicError(f"{self._component} must give a function, not {type(self._log).__name__}.")
        self._has_failed = False

    def _try(self, function: Any, *arguments: Any) -> None:
        try:
            with blaming(str(self._component)):
                function(*arguments)
        except OsicError as error:
            if not self._has_failed:
                warn(f"{error}\nTraining goes on, and metrics.jsonl has every line.")
            self._has_failed = True

    def write(self, line: Mapping[str, Any]) -> None:
        self._try(self._log, dict(line))

    def close(self) -> None:
        if hasattr(self._log, "close"):
            self._try(self._log.close)


class MetricsLog:
    """One line a step at most. Opening it drops the lines after `step`, which a resume will write again."""

    def __init__(self, workdir: Path, step: int | None, config: Config) -> None:
        self._user_logger = UserLogger(config, workdir) if config.train.logger else None
        kept = [line for line in read_metrics(workdir) if step is not None and line["step"] <= step]
        self._path = workdir / "metrics.jsonl"
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        # Events are written anew from the lines, so that the two agree. Not through SummaryWriter,
        # whose background thread would hide a full disk and then hang.
        events = workdir / "tensorboard"
        if events.is_symlink():
            events.unlink()
        shutil.rmtree(events, ignore_errors=True)
        events.mkdir()
        self._events = RecordWriter(str(events.absolute() / f"events.out.tfevents.{step or 0}"))
        self._events.write(Event(file_version="brain.Event:2").SerializeToString())
        for line in kept:
            self._write_events(line)

    def _write_events(self, line: Mapping[str, Any]) -> None:
        for name, value in line.items():
            if name not in ("step", "time") and value is not None:
                event = Event(wall_time=line["time"], step=line["step"], summary=scalar(name, value))
                self._events.write(event.SerializeToString())

    def write(self, line: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with self._path.open("a") as file:
            file.write(json.dumps(finite) + "\n")
        self._write_events(finite)
        self._events.flush()
        if self._user_logger:
            self._user_logger.write(finite)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._events.close()
        if self._user_logger:
            self._user_logger.close()
