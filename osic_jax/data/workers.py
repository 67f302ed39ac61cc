"""Loader processes, which answer over pipes.

grain's own pass batches through /dev/shm, where Docker gives 64 MB, and keep named semaphores there, which a
killed job leaves behind. These use none of it.
"""

import atexit
import contextlib
import multiprocessing
import pickle
import queue
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from osic_jax.errors import OsicError


@contextlib.contextmanager
def worker_processes(make: Callable[[int], Any], count: int) -> Iterator[Callable[[int], Any]]:
    """Yields `make` as it runs in an idle one of `count` processes. Call it from that many threads."""
    context = multiprocessing.get_context("spawn")
    task = cloudpickle.dumps(make)
    idle: queue.SimpleQueue[tuple[Connection, bool]] = queue.SimpleQueue()
    processes: list[Any] = []

    def call(number: int) -> Any:
        pipe, has_task = idle.get()
        try:
            if not has_task:
                pipe.send_bytes(task)
            pipe.send(number)
            result = pipe.recv()
        except (EOFError, OSError):
            raise OsicError(
                "A loader process died, perhaps for lack of memory. Lower --config.data.workers; 0 uses threads."
            ) from None
        finally:
            idle.put((pipe, True))
        if isinstance(result, Exception):
            raise result
        return result

    def stop() -> None:
        for process in processes:
            process.kill()
            process.join()

    atexit.register(stop)  # At exit, multiprocessing would wait for ever on workers that ignore its signal.
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
            processes.append(process)
            idle.put((ours, False))
        yield call
    finally:
        stop()
        atexit.unregister(stop)


def _serve(pipe: Connection) -> None:
    """Until the parent is gone. A signal to the whole job is the parent's to answer, after it has saved."""
    for ignored in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError):
        task = pipe.recv_bytes()
        make = None
        while True:
            number = pipe.recv()
            try:
                make = make or pickle.loads(task)  # Our own parent's, never a file's.
                result = make(number)
            except OsicError as error:
                result = error
            except Exception:
                result = RuntimeError(f"In a loader process:\n{traceback.format_exc()}")
            pipe.send(result)
