"""Several devices and several processes, against the run on one device."""

import signal
import socket

import numpy as np
import pytest
from tiny import lines_of

from osic_jax import train
from osic_jax.runs.folder import RunFolder

STEPS = 12


def assert_matches_and_resumes_on_one_device(workdir, recipe):
    ours = lines_of(workdir)
    assert ours[-1]["step"] == STEPS
    for line, expected in zip(ours, lines_of(recipe.reference), strict=False):
        # The entropy is a mean of the parts' means.
        assert line | {"entropy": 0} == pytest.approx(expected | {"entropy": 0}, rel=2e-3, abs=1e-4)
    before = RunFolder(workdir).checkpoints.resume()
    after = RunFolder(
        train(recipe.config, workdir, recipe.overrides | {"train.max_steps": STEPS + 1})
    ).checkpoints.resume()
    assert 0 < np.abs(after.params["decoder.words"] - before.params["decoder.words"]).max() < 0.1


@pytest.mark.parametrize("sharded", [False, True], ids=["replicated", "sharded"])
def test_four_devices(recipe, sharded, tmp_path):
    # Two images a device allow only two parts.
    overrides = {"train.max_steps": STEPS, "train.shard_parameters": sharded, "train.micro_batches": 4}
    process = recipe.start(tmp_path, "layout 2", overrides, JAX_NUM_CPU_DEVICES="4")
    assert ("data" in process.stdout.readline()) == sharded
    assert "4 x cpu" in recipe.finish(process)
    assert_matches_and_resumes_on_one_device(tmp_path, recipe)


@pytest.fixture
def cluster():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return {"cluster.coordinator": f"127.0.0.1:{port}", "cluster.processes": 2, "train.shard_parameters": True}


@pytest.mark.parametrize("recipe", ["xe"], indirect=True)
def test_sigterm_before_the_loop_ends_every_process(recipe, cluster, tmp_path):
    processes = [recipe.start(tmp_path, "pause-before-loop 1", cluster | {"cluster.process_id": i}) for i in range(2)]
    assert all("paused\n" in iter(process.stdout.readline, "") for process in processes)
    for process in processes:
        process.terminate()
    assert [process.wait(20) for process in processes] == [-signal.SIGTERM] * 2


def test_two_processes(recipe, cluster, tmp_path):
    for steps in (6, STEPS):  # They resume together too.
        overrides = [cluster | {"cluster.process_id": i, "train.max_steps": steps} for i in range(2)]
        for process in [recipe.start(tmp_path, overrides=each) for each in overrides]:
            assert "2 x cpu in 2 processes" in recipe.finish(process)
    assert_matches_and_resumes_on_one_device(tmp_path, recipe)


@pytest.mark.parametrize("recipe", ["scst"], indirect=True)
def test_a_reward_that_raises_on_one_host_ends_both_and_is_named(recipe, cluster, tmp_path):
    (tmp_path / "failing.py").write_text(
        "import itertools, jax\n"
        "def make(references):\n"
        "    left = iter(range(2)) if jax.process_index() else itertools.count()\n"
        "    return lambda images, captions: [next(left)] * len(captions)\n"
    )
    overrides = [cluster | {"cluster.process_id": i, "scst.reward": "failing:make"} for i in range(2)]
    processes = [recipe.start(tmp_path / "run", overrides=each, PYTHONPATH=str(tmp_path)) for each in overrides]
    first, second = (recipe.finish(process, exits=2) for process in processes)
    assert "failed on another host" in first and "The reward failing:make, in" in second


@pytest.mark.parametrize("recipe", ["scst"], indirect=True)
def test_the_match_grpo_and_a_kl_term_on_four_devices(recipe, siglip, tmp_path):
    overrides = {"scst.reward": "cider,match", "scst.match_model": siglip, "scst.kl": 0.1, "scst.normalise": True}
    overrides |= {"train.max_steps": 3, "train.log_every": 1, "train.learning_rate": 0.01, "train.warmup_steps": 0}
    process = recipe.start(
        tmp_path / "four", None, overrides | {"train.shard_parameters": True}, JAX_NUM_CPU_DEVICES="4"
    )
    expected = lines_of(train(recipe.config, tmp_path / "one", recipe.overrides | overrides))[-1]
    assert "4 x cpu" in recipe.finish(process)
    assert expected["kl"] > 1e-3 and lines_of(tmp_path / "four")[-1] == pytest.approx(expected, rel=2e-3, abs=1e-4)
