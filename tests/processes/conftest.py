import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from tiny import MAIN, TINY_SCST, flags

from osic_jax import train

# So that each test meets both optimisers as well as both objectives.
SCST = TINY_SCST | {"train.optimiser": "muon"}


@dataclass
class Recipe:
    config: str
    overrides: dict
    reference: Path  # The same run, left alone.
    started: list

    def start(self, workdir, fault=None, overrides=None, **environment):
        """In a process group of its own, as a shell would."""
        program = [sys.executable, str(Path(__file__).with_name("faulty.py")), *fault.split()] if fault else MAIN
        arguments = [
            "--config",
            self.config,
            "--workdir",
            str(workdir),
            *flags(self.overrides | (overrides or {})),
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | environment
        self.started.append(subprocess.Popen(program + arguments, **pipes, text=True, env=environment, process_group=0))
        return self.started[-1]

    def run(self, *args, exits=0, **kwargs):
        """Returns what it wrote to stderr."""
        return self.finish(self.start(*args, **kwargs), exits)

    def finish(self, process, exits=0):
        """Workers share the pipes, so one that is left behind makes this time out."""
        _, err = process.communicate(timeout=300)
        assert process.returncode == exits and "Traceback" not in err, err
        return err


@pytest.fixture(scope="session")
def scst_run(xe_run, tmp_path_factory):
    return train("cpu_scst", tmp_path_factory.mktemp("runs") / "scst", SCST | {"train.init_from": xe_run})


@pytest.fixture(params=["xe", "scst"])
def recipe(request, tiny, xe_run):
    overrides = tiny if request.param == "xe" else SCST | {"train.init_from": xe_run}
    recipe = Recipe(f"cpu_{request.param}", overrides, request.getfixturevalue(f"{request.param}_run"), [])
    yield recipe
    for process in recipe.started:
        if process.poll() is None or not process.stderr.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
