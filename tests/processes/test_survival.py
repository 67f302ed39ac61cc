"""Real processes, killed, stopped and starved, for both objectives."""

import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from tiny import lines_of

from osic_jax import Captioner, OsicError, evaluate, train
from osic_jax.data.sources.shapes import write_shapes
from osic_jax.runs.folder import RunFolder


def assert_same_run(workdir, reference):
    assert lines_of(workdir) == lines_of(reference)
    ours, theirs = (RunFolder(run).checkpoints for run in (workdir, reference))
    assert ours.best() == theirs.best()
    jax.tree.map(np.testing.assert_array_equal, ours.resume(), theirs.resume())


def test_kill_9_changes_nothing_in_the_end(recipe, tmp_path):
    run, killed = tmp_path / "run", {"exits": -signal.SIGKILL, "OSIC_CACHE_DIR": str(tmp_path / "cache")}
    recipe.run(run, "kill-in-cache 5", **killed)
    assert "features of 32 images" in recipe.run(run, "kill-in-save 3", **killed)
    assert list(run.glob("checkpoints/*tmp*"))
    assert "Resuming" in recipe.run(run, "kill-in-step 8", {"data.workers": 2}, **killed)
    recipe.run(run, **killed | {"exits": 0})
    assert_same_run(run, recipe.reference)
    assert [path.name[:7] for path in (run / "checkpoints").iterdir() if not path.name.isdecimal()] == ["frozen-"]


def test_sigterm_and_ctrl_c_save_and_leave_no_worker(recipe, tmp_path):
    for number in (signal.SIGTERM, signal.SIGINT):
        process = recipe.start(tmp_path, "pause 1", {"data.workers": 1})
        assert process.stdout.readline() == "paused\n"
        os.killpg(process.pid, number)  # A terminal and a scheduler both signal the workers too.
        assert "same command again" in recipe.finish(process, exits=128 + number)
    assert RunFolder(tmp_path).checkpoints.steps()[-2:] == [1, 2]
    assert_same_run(train(recipe.config, tmp_path, recipe.overrides), recipe.reference)


def test_non_finite_steps_are_counted_and_a_streak_stops_the_run(recipe, tmp_path):
    err = recipe.run(tmp_path, "poison 10", {"train.max_skipped_steps": 5}, exits=2)
    assert "not finite" in err and "Step 8 is saved" in err
    assert next(line for line in lines_of(tmp_path) if line["step"] == 5)["skipped_steps"] == 1
    last = RunFolder(tmp_path).checkpoints.resume()
    assert last.step == 8 and last.optimiser["head"]["count"] == 7
    assert all(np.isfinite(array).all() for array in jax.tree.leaves((last.params, last.optimiser)))


def test_a_full_disk_leaves_earlier_checkpoints_whole(recipe, tmp_path):
    assert "Earlier checkpoints are whole" in recipe.run(tmp_path, "fill-disk 7", exits=2)
    assert RunFolder(tmp_path).checkpoints.steps()[-2:] == [4, 6]
    assert_same_run(train(recipe.config, tmp_path, recipe.overrides), recipe.reference)


def test_a_folder_that_cannot_be_written_is_refused(recipe, tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    with pytest.raises(OsicError, match="Can't write to"):
        train(recipe.config, tmp_path / "file/run", recipe.overrides)


def flip_a_byte(checkpoint):
    file = max((path for path in checkpoint.glob("params/**/*") if path.is_file()), key=os.path.getsize)
    data = bytearray(file.read_bytes())
    data[200] ^= 1  # In an array. Further on are tables that a restore doesn't read.
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda checkpoint: shutil.rmtree(checkpoint / "optimiser")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(recipe, damage, tmp_path, capsys):
    run = shutil.copytree(recipe.reference, tmp_path / "run")
    *_, before, last = RunFolder(run).checkpoints.steps()
    damage(run / "checkpoints" / str(last))
    train(recipe.config, run, recipe.overrides)
    err = capsys.readouterr().err
    assert "is damaged" in err and f"Resuming from step {before} " in err
    assert_same_run(run, recipe.reference)


def test_a_live_run_refuses_a_second_trainer_but_can_be_read(recipe, tiny, tmp_path, without_java):
    process = recipe.start(tmp_path, "pause 8")
    assert process.stdout.readline() == "paused\n"
    with pytest.raises(OsicError, match="Another process is training"):
        train(recipe.config, tmp_path, recipe.overrides)
    assert evaluate(tmp_path, "val", "last")["step"] == 6
    assert Captioner.load(tmp_path)(f"{tiny['data.path']}/images/0.png")
    recipe.finish(process)
    assert_same_run(tmp_path, recipe.reference)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_memory_stays_flat_over_5000_steps(recipe, tmp_path):
    write_shapes(tmp_path / "data", {"train": 1000, "val": 7})
    long = {
        "data.path": tmp_path / "data",
        "train.batch_size": 2,
        "train.epochs": 10,
        "train.checkpoint_every": 250,
    }
    process = recipe.start(tmp_path / "run", "memory 100", long)
    resident = [int(line) for line in process.stdout]
    recipe.finish(process)
    assert len(resident) == 50
    # From step 1,000, by when all is compiled. A leak of 8 kB a step would fail.
    assert np.median(resident[-10:]) - np.median(resident[10:20]) < 24e6
