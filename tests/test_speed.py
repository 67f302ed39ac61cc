"""benchmarks/speed.py, on sides whose clock is made up."""

import json
import shutil
import sys

import pytest
import speed

# A trial takes SECONDS[side], or that side fails in the way named.
SIDE = """
import os, time, types
clock = [0]
time.perf_counter = lambda: clock[0]
print("A library's chatter.")
describe = lambda: dict(name=__name__, device="cpu", dtype="float32")
peak_memory = lambda: 10**9

def case(setting, seconds):
    cost = seconds["ours" if __name__ == "speed_ours" else "compiled" if setting["compiled"] else "eager"]
    def run():
        if cost == "raises":
            raise RuntimeError("no C++ compiler")
        if cost == "dies":
            os._exit(9)
        clock[0] += cost
    return types.SimpleNamespace(run=run, steps=1, flops=8)

matmul = lambda setting: case(setting, dict(ours=1, eager=2))
beam = lambda setting: case(setting, SECONDS)
scst = lambda setting: case(setting, dict(ours="raises"))
"""


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "WORKER", shutil.copy(speed.WORKER, tmp_path))
    monkeypatch.setattr(speed, "SETTLING_SECONDS", 0)

    def run(cases, **seconds):
        for side in ("ours", "peer"):
            (tmp_path / f"speed_{side}.py").write_text(f"SECONDS = {seconds}\n{SIDE}")
        return speed.measure(cases, sys.executable, True, tmp_path / "out.json")

    return run


@pytest.mark.parametrize(("compiled", "mode", "speedup"), [(3, "compiled", 1.5), (7, "eager", 2.5)])
def test_the_faster_peer_counts(measure, compiled, mode, speedup):
    result = measure(["beam"], ours=2, eager=5, compiled=compiled)["beam"]
    assert (result["peer_mode"], result["speedup"], result["share_of_peak"]) == (mode, speedup, 0.5)


@pytest.mark.parametrize(("failure", "reason"), [("raises", "no C++ compiler"), ("dies", "status 9")])
def test_a_peer_that_fails_to_compile_is_reported(measure, capsys, failure, reason):
    results = measure(["beam"], ours=2, eager=5, compiled=failure)
    speed.show(results)
    printed = capsys.readouterr()
    assert results["beam"]["speedup"] == 2.5 and reason in printed.err and "failed" in printed.out


def test_figures_outlive_a_later_case_that_fails(measure, tmp_path):
    with pytest.raises(speed.Failed, match=r"speed_ours\.scst"):
        measure(["beam", "scst"], ours=2, eager=5, compiled=4)
    assert json.loads((tmp_path / "out.json").read_text())["beam"]["speedup"] == 2
