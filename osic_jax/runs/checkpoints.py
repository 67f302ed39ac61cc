"""A run's orbax checkpoints: the last two, and the best.

`checkpoints/<step>/` has three items: `params`, `optimiser` and `info`. Frozen weights lie beside the steps, once.
Older checkpoints go only after a new one is written, so a failure never costs one that was whole.
"""

import atexit
import contextlib
import json
import logging
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt32
from orbax.checkpoint import checkpoint_managers as keep

from osic_jax.console import warn
from osic_jax.errors import OsicError
from osic_jax.runs.migrations import FORMAT_VERSION, migrate_checkpoint_info, migrate_optimiser
from osic_jax.runs.tensor_file import digest_of, frozen_file, read_frozen, remove_frozen, write_tensors

_KEEP_LAST = 2
_SECONDS_TO_SETTLE = 5
_MOST_SECONDS_AT_EXIT = 30
_DISCARDED = "discarded"


class Checkpoint(NamedTuple):
    step: int
    params: dict[str, Any]  # The whole model, with its frozen weights.
    optimiser: dict[str, Any]  # Empty unless it was asked for.
    info: dict[str, Any]


class _Damaged(OsicError):
    pass


@jax.jit
def _sum_of_bits(array: Array) -> UInt32[Array, ""]:
    return jax.lax.bitcast_convert_type(array, jnp.uint32).sum(dtype=jnp.uint32)


def _checksum(tree: Mapping[str, Any]) -> int:
    """Catches damage that still decompresses. A sum comes out the same however an array is sharded."""
    arrays = jax.tree.leaves(dict(tree))
    # An array that is spread over devices is summed where it lies. A whole one is about to be fetched anyway.
    bits = [
        int(_sum_of_bits(array))
        if isinstance(array, jax.Array) and not array.is_fully_replicated
        else np.asarray(array).view(np.uint32).sum(dtype=np.uint32)
        for array in arrays
    ]
    return zlib.crc32(np.array(bits, "<u4").tobytes())


def _is_not_about_a_checkpoint(record: logging.LogRecord) -> bool:
    return "/checkpoints/" not in record.getMessage()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """orbax logs the tracebacks of errors that it also raises, and that we explain."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [logger.level for logger in loggers]
    hook = sys.unraisablehook
    threads = set(threading.enumerate())
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    # After a failure, each write that was still under way prints one too.
    sys.unraisablehook = lambda error: None if str(error.exc_value) == "Event loop is closed" else hook(error)
    try:
        yield
    except Exception:
        deadline = time.monotonic() + _SECONDS_TO_SETTLE
        for thread in set(threading.enumerate()) - threads:
            with contextlib.suppress(Exception):  # orbax's threads raise their own error when joined.
                thread.join(max(0, deadline - time.monotonic()))
        time.sleep(0.5)  # tensorstore's threads can't be joined.
        logging.getLogger("asyncio").addFilter(_is_not_about_a_checkpoint)  # Failed writes also report when collected.
        raise
    finally:
        sys.unraisablehook = hook
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _wait_until_idle() -> None:
    """After a failed save tensorstore goes on with its other writes, and crashes if Python exits under them.

    Nothing tells when they are done, except that the process stops using the CPU.
    """
    for _ in range(_MOST_SECONDS_AT_EXIT):
        used = time.process_time()
        time.sleep(1)
        if time.process_time() - used < 0.01:
            return


def _read_item(folder: Path) -> dict[str, Any]:
    # Through the handler, which unlike a Checkpointer doesn't wait for the other hosts.
    handler = ocp.PyTreeCheckpointHandler()
    path = epath.Path(folder)
    with _quietly():
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), handler.metadata(path).tree)
        return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))


def _best(infos: Mapping[int, Mapping[str, Any]]) -> int | None:
    """Of equals the later wins, but step 0, the starting model, has to be beaten if it scores at all."""

    def rank(step: int) -> tuple[Any, ...]:
        score = infos[step]["score"]
        return infos[step].get("standing", [0, 0]), score, step == 0 and score != 0, step

    return max(
        (step for step, info in infos.items() if isinstance(info.get("score"), int | float)), key=rank, default=None
    )


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()  # orbax fails on a relative path.
        self._manager: ocp.CheckpointManager | None = None  # While a checkpoint is being written.
        self._saving = contextlib.ExitStack()
        self._frozen: str | None = None  # The digest of the frozen weights that go with the next checkpoints.

    def steps(self) -> list[int]:
        """orbax gives a folder its number only once it is whole."""
        found = self._path.iterdir() if self._path.is_dir() else ()
        return sorted(int(folder.name) for folder in found if folder.name.isdecimal())

    def info(self, step: int) -> dict[str, Any]:
        """Returns an empty dict if it can't be read."""
        try:
            return migrate_checkpoint_info(json.loads((self._path / str(step) / "info" / "metadata").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def best(self) -> int | None:
        return _best({step: self.info(step) for step in self.steps()})

    def _require_room(self, trees: Any, failure: str) -> None:
        needed = sum(array.nbytes for array in jax.tree.leaves(trees))
        disk = shutil.disk_usage(next(folder for folder in (self._path, *self._path.parents) if folder.exists()))
        if disk.total and disk.free < needed:  # Some mounted buckets report no size at all.
            kept = "Earlier checkpoints are whole. " if self.steps() else ""
            raise OsicError(
                f"{failure}: {self._path} needs {needed / 1e6:,.0f} MB, and its disk has {disk.free / 1e6:,.0f} MB "
                f"free.\n{kept}Make room or move the run to another --workdir, and run the same command again."
            )

    def require_room_for_run(self, params: Mapping[str, Any], trained: Collection[str], saves: int) -> None:
        """Checks for the least that it will need: the weights of those that are kept, and of the one being written."""
        further = [params[path] for path in trained] * min(saves - 1, _KEEP_LAST)
        self._require_room((dict(params), further), "There is no room for this run")

    def store_frozen(self, weights: Mapping[str, np.ndarray]) -> None:
        """The checkpoints that follow leave these weights out. Every host calls this."""
        self.wait()
        self._frozen = digest_of(weights) if weights else None
        is_stored = any(self.info(step).get("frozen") == self._frozen for step in self.steps())
        if self._frozen and not is_stored and jax.process_index() == 0:
            self._require_room(dict(weights), "Could not save the frozen weights")
            write_tensors(frozen_file(self._path, self._frozen), weights)

    def save(self, step: int, params: Mapping[str, Any], optimiser: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        """Every host calls this. With one host, orbax writes in the background."""
        self.wait()
        trees = {"params": dict(params), "optimiser": dict(optimiser)}
        if jax.process_count() == 1:
            trees = jax.device_get(trees)
            if jax.default_backend() == "cpu":  # Those are views of memory that the next step takes over.
                trees = jax.tree.map(np.array, trees)
        checksums = {name: _checksum(tree) for name, tree in trees.items()}
        info = {**info, "format_version": FORMAT_VERSION, "frozen": self._frozen, "checksums": checksums}
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        # Not orbax's BestN, which knows nothing of the scores that older releases stored, nor of step 0's rule.
        best = _best({stored: self.info(stored) for stored in self.steps()} | {step: info})
        policies = [keep.LatestN(_KEEP_LAST), keep.CustomSteps([] if best is None else [best])]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=keep.AnyPreservationPolicy(policies),
            todelete_subdir=_DISCARDED,  # Moved first, so that a kill leaves no half of a checkpoint under a number.
            enable_async_checkpointing=jax.process_count() == 1,  # Several hosts would have to agree when it is done.
        )
        if jax.process_index() == 0:
            self._sweep()  # What a killed save left may be what fills the disk.
        self._require_room(trees, f"Could not save step {step}")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._tidying_after(step))
            self._manager = stack.enter_context(ocp.CheckpointManager(self._path, options=options))
            self._manager.save(step, args=ocp.args.Composite(**items, info=ocp.args.JsonSave(info)), force=True)
            self._saving = stack.pop_all()
        self.wait(only_if_done=True)

    def wait(self, only_if_done: bool = False) -> None:
        """Waits for the checkpoint that is being written, and raises if that failed."""
        if not (only_if_done and self._manager and self._manager.is_saving_in_progress()):
            self._saving.close()

    @contextlib.contextmanager
    def _tidying_after(self, step: int) -> Iterator[None]:
        try:
            with _quietly():
                yield
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError.
            atexit.register(_wait_until_idle)
            self._sweep()
            free = shutil.disk_usage(self._path.parent).free
            raise OsicError(
                f"Could not save step {step} in {self._path} ({free / 1e9:.2f} GB free): {str(error)[:200]}\n"
                "Earlier checkpoints are whole. Make room or mend the permissions, and run the same command again."
            ) from error
        finally:
            self._manager = None
        if jax.process_index() == 0:
            self._sweep()
            infos = [self.info(kept) for kept in self.steps()]
            if all(infos):  # A checkpoint whose info can't be read may need any of them.
                remove_frozen(self._path, keep={info["frozen"] for info in infos})

    def _sweep(self) -> None:
        for folder in (*self._path.glob(f"*{_DISCARDED}"), *self._path.glob("*.orbax-checkpoint-tmp*")):
            shutil.rmtree(folder, ignore_errors=True)

    def _restore(self, step: int, with_optimiser: bool) -> Checkpoint:
        """Restores into host memory, so that it doesn't matter which devices saved it."""
        folder = self._path / str(step)
        info = self.info(step)
        trees: dict[str, Any] = {"params": {}, "optimiser": {}}
        try:
            for name in ("params", "optimiser") if with_optimiser else ("params",):
                trees[name] = _read_item(folder / name)
                if _checksum(trees[name]) != info["checksums"][name]:
                    raise ValueError(f"the checksum of its {name} is wrong")
            frozen = frozen_file(self._path, info["frozen"]) if info["frozen"] else None
        except MemoryError:
            raise
        except Exception as error:  # Damage surfaces as almost any kind of error.
            raise _Damaged(f"The checkpoint {folder} is damaged: {repr(error)[:160]}") from error
        params = (read_frozen(frozen) if frozen else {}) | trees["params"]
        return Checkpoint(step, params, migrate_optimiser(trees["optimiser"]), info)

    def _choose(self, which: str | int) -> int:
        steps = self.steps()
        if not steps:
            raise OsicError(f"{self._path.parent} has no checkpoint yet. Let its training get further first.")
        if which == "best" and (best := self.best()) is not None:
            return best
        if which == "best":
            warn(f"No checkpoint has a validation score yet, so the last one is used (step {steps[-1]}).")
        if which in ("best", "last"):
            return steps[-1]
        if str(which) not in map(str, steps):
            raise OsicError(f"There is no checkpoint {which}. Choose best, last or one of {steps}.")
        return int(which)

    def weights(self, which: str | int = "best") -> Checkpoint:
        """Returns the parameters of `best`, `last` or a step. It is safe while the run is still training."""
        while True:
            step = self._choose(which)
            try:
                return self._restore(step, with_optimiser=False)
            except _Damaged as error:
                if step in self.steps():  # Otherwise the trainer has just replaced it.
                    raise OsicError(f"{error}\nThe run has checkpoints at steps {self.steps()}.") from error

    def resume(self) -> Checkpoint:
        """Returns the latest checkpoint that is whole. Later, damaged ones are to be `set_aside`."""
        for step in reversed(self.steps()):
            try:
                return self._restore(step, with_optimiser=True)
            except _Damaged as error:
                warn(f"{error}\nFalling back to the one before.")
        raise OsicError(f"Every checkpoint in {self._path} is damaged. To start again, choose another --workdir.")

    def set_aside(self, after: int) -> None:
        """Frees the numbers of damaged checkpoints, and keeps their files for the user to judge."""
        for step in self.steps():
            if step > after:
                taken = len(list(self._path.glob(f"{step}.damaged*")))
                (self._path / str(step)).rename(self._path / f"{step}.damaged{taken or ''}")
