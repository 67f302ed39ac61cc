"""A line-by-line conversation with a Java program that cannot hang us, whatever the user's locale."""

import contextlib
import os
import queue
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO

from osic_jax.errors import OsicError

# METEOR parses its own numbers in the default locale, and the tokenizer lower-cases in it.
_PROPERTIES = (
    "-Duser.language=en",
    "-Duser.country=US",
    "-Duser.language.format=en",
    "-Duser.country.format=US",
    "-Dfile.encoding=UTF-8",
)
_THROWN = re.compile(r'(Exception in thread ".*" |Caused by: )?(\w+\.)+[\w$]*(Exception|Error)\b')


class JavaError(OsicError):
    """Java is missing, failed or hung. The message is one line."""


def _cause(log: Sequence[str]) -> str:
    """Returns the innermost exception in Java's log."""
    if thrown := [line for line in log if _THROWN.match(line)]:
        return thrown[-1]
    return next((line for line in log if line.lower().startswith("error")), log[-1] if log else "")


class Conversation:
    """Threads do the reading and the writing, so that a full or silent pipe never blocks the caller."""

    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes], patience: float) -> None:
        self._process = process
        self._log = log
        self._patience = patience
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=[process.stdin], daemon=True).start()
        threading.Thread(target=self._read, args=[process.stdout], daemon=True).start()

    def send(self, text: str) -> None:
        self._requests.put(text.encode(errors="replace"))

    def end_input(self) -> None:
        self._requests.put(None)

    def read_line(self) -> str:
        line = self._next()
        if line is None:
            raise self._failure()
        return line.strip()

    def read_rest(self) -> str:
        text = "".join(iter(self._next, None))
        if self._status() != 0:
            raise self._failure()
        return text

    def _next(self) -> str | None:
        try:
            line = self._replies.get(timeout=self._patience)
        except queue.Empty:
            raise JavaError(f"Java gave no answer for {self._patience:g} s and was stopped") from None
        return None if line is None else line.decode(errors="replace")

    def _status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._patience)
        return self._process.returncode

    def _failure(self) -> JavaError:
        status = self._status()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        cause = _cause([line.strip() for line in lines if line.strip() and not line.startswith("Picked up ")])
        return JavaError(f"Java stopped with status {status}" + (f": {cause}" if cause else ""))

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # The reader reports a program that has died.
            for request in iter(self._requests.get, None):
                pipe.write(request)
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._replies.put(line)
        self._replies.put(None)


def find_java() -> str:
    java = shutil.which("java")
    if java is None and os.environ.get("JAVA_HOME"):
        java = shutil.which("java", path=os.path.join(os.environ["JAVA_HOME"], "bin"))
    if java is None:
        raise JavaError("Java was not found")
    return java


@contextlib.contextmanager
def run_java(arguments: Sequence[str], patience: float) -> Iterator[Conversation]:
    """Starts Java and stops it on leaving. `patience` is the longest wait for one line, in seconds."""
    java = find_java()
    environment = dict(os.environ)
    if "_JAVA_OPTIONS" in environment:  # It overrides the command line.
        environment["_JAVA_OPTIONS"] += " " + " ".join(_PROPERTIES)
    # In containers that share /tmp, performance data causes warnings on stdout, among the answers.
    command = [java, "-XX:-UsePerfData", *_PROPERTIES, *arguments]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
        except OSError as error:
            raise JavaError(f"{java} could not be started: {error.strerror}") from error
        conversation = Conversation(process, log, patience)
        try:
            yield conversation
        finally:
            process.kill()
            process.wait()
            conversation.end_input()
