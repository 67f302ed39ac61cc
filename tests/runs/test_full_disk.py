import shutil
import subprocess
import sys

import numpy as np
import pytest

from osic_jax import OsicError
from osic_jax.files import fresh_partial_beside
from osic_jax.runs.checkpoints import Checkpoints

TREE = {"w": np.ones(1000, np.float32)}


def test_a_save_that_would_not_fit_is_not_begun(tmp_path, monkeypatch):
    disk = shutil.disk_usage(tmp_path)._replace(free=7999)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(OsicError, match=r"Could not save step 3: .* needs"):
        checkpoints.save(3, TREE, TREE, {})
    assert not list(tmp_path.iterdir())


def test_what_a_killed_export_left_is_removed_by_the_next(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as live:
        kept = {f".m[1].{live.pid}.partial", f".m[1].v2.{dead.pid}.partial"}
        for name in (*kept, f".m[1].{dead.pid}.partial"):
            (tmp_path / name / "inside").mkdir(parents=True)
        fresh_partial_beside(tmp_path / "m[1]")
    assert {path.name for path in tmp_path.iterdir()} == kept
