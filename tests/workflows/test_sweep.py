import csv
import json
import shutil

import numpy as np
import pytest
from tiny import flags

from osic_jax import OsicError, load_config
from osic_jax.cli import main
from osic_jax.runs.scores import Evaluation
from osic_jax.workflows.sweep.plan import load_sweep, plan_sweep
from osic_jax.workflows.sweep.results import differences

HOSTILE = r"=1+1 <b>a|b</b> 5% $x_1$ \input{y}"


@pytest.mark.parametrize(("sweep", "rows", "runs"), [("table4", 10, 20), ("figure5", 28, 50)])
def test_identical_configs_run_once(sweep, rows, runs):
    plan, jobs = plan_sweep(sweep, load_config("demo_xe"), {"train.epochs": "2"}, [1, 2, 1], None)
    assert (len(plan.rows), len(jobs)) == (rows, runs)
    assert all(job["train.epochs"] == 2 for job in jobs.values())
    assert all([jobs[run]["seed"] for run in row.runs] == [1, 2] for row in plan.rows)


def test_a_row_named_baseline_is_the_baseline_wherever_it_stands(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"z": {}, "a": {}, "Baseline": {}}))
    assert list(load_sweep(str(tmp_path / "s.json"))) == ["Baseline", "z", "a"]


def test_rows_whose_names_make_one_folder_name_stay_apart(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"../a b": {}, "../A/b": {"model.width": 8}}))
    _, jobs = plan_sweep(str(tmp_path / "s.json"), load_config("demo_xe"), {}, [], None)
    assert list(jobs) == ["runs/_a_b-seed42", "runs/_a_b_-seed42"]


@pytest.mark.parametrize(
    "row", [{"model.ddr.layers": 2}, {"model": {"ddr": {"layers": "2"}}}, ["--config.model.ddr.layers=2"]]
)
def test_the_forms_of_a_row(row, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"deep": row}), "utf-16")
    assert load_sweep(str(tmp_path / "s.json")) == {"deep": ({"model.ddr.layers": 2}, None)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": {}, "a": {}}', "'a' is there twice"),
        ('{"a": {},\n}', "line [12]"),
        ("[]", "named rows"),
        ('{"a": 3}', "row 'a': It must hold config overrides"),
        ('{"a": {}, "b": {"model.ddr.layer": 1}}', "row 'b'.*model.ddr.layers"),
        ('{"a": {"paper": "n/a"}}', "row 'a': paper must be"),
        ('{"a": {}, "b": {"model.heads": 7}}', "Row 'b'.*model.heads"),
        ('{"a": {"train.objective": "osic_jax:CrossEntropy", "model.heads": 7}}', "Row 'a'.*model.heads"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(text, message, tmp_path):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(OsicError, match=message):
        plan_sweep(str(tmp_path / "s.json"), load_config("demo_xe"), {}, [], None)


def test_the_paired_interval_is_that_of_the_differences():
    rng = np.random.default_rng(0)
    hard, gain = rng.normal(60, 50, 900), rng.normal(2, 6, 900)

    def scored(values, ids=range(900)):
        return Evaluation(
            {"tokenizer": "osic"}, {}, {i: values[i] for i in ids}, {"r": {i: (values[i], 2) for i in ids}}
        )

    ours = [scored(hard + gain + 1), scored(hard + gain - 1, range(900)[::-1])]
    margin = 1.96 * gain.std() / 30
    found = differences(ours, [scored(hard)])
    assert found["CIDEr"][:3] == pytest.approx(gain.mean() + np.array([0, -margin, margin]), abs=0.04)
    assert found["r"][:3] == pytest.approx(np.divide(found["CIDEr"][:3], 2))
    assert differences(ours, [scored(hard, range(899))]) == {}


def test_a_sweep_goes_past_a_failure_resumes_and_keeps_names_as_text(tiny, tmp_path, capsys, without_java):
    rows = {"baseline": {"paper": 92.2}, "broken": {"model.backbone.name": "nothing"}, HOSTILE: {"train.max_steps": 1}}
    (tmp_path / "s.json").write_text(json.dumps(rows))
    workdir = tmp_path / "sweep"
    command = ["sweep", str(tmp_path / "s.json"), "--config", "cpu_xe", "--workdir", str(workdir), "--seeds", "1,2"]
    command += flags(tiny | {"train.max_steps": 4})
    assert main([*command, "--index", "1"]) == 0
    assert [path.name for path in (workdir / "runs").iterdir()] == ["baseline-seed2"]
    scores = workdir / "runs/baseline-seed2/eval/test/scores.json"
    written = scores.stat().st_mtime_ns

    assert main(command) == 1
    out, err = capsys.readouterr()
    assert scores.stat().st_mtime_ns == written and "broken-seed2 failed" in err and HOSTILE in out and "0 of 2" in out
    baseline, broken, hostile = csv.DictReader((workdir / "table.csv").read_text().splitlines())
    ciders = [json.loads(path.read_text())["CIDEr"] for path in workdir.glob("runs/baseline*/eval/test/scores.json")]
    assert float(baseline["CIDEr"]) == pytest.approx(np.mean(ciders))
    assert float(baseline["CIDEr_sd"]) == pytest.approx(abs(ciders[0] - ciders[1]) / 2**0.5)
    assert float(hostile["CIDEr_difference"]) == pytest.approx(float(hostile["CIDEr"]) - np.mean(ciders))
    assert 0 < float(hostile["difference_p"]) <= 1 and baseline["difference_p"] == ""
    assert (baseline["paper_CIDEr"], broken["CIDEr"], hostile["row"]) == ("92.2", "", f"'{HOSTILE}")
    assert r"5\% \$x\_1\$ \textbackslash{}input\{y\}" in (workdir / "table.tex").read_text()
    assert r"\<b\>a\|b" in (workdir / "table.md").read_text()
    page = (workdir / "report.html").read_text()
    assert "&lt;b&gt;a|b" in page and "<b>a|b" not in page and page.count('class="panel card"') == 5

    shutil.move(workdir, tmp_path / "moved")
    assert main(["report", "--workdir", str(tmp_path / "moved")]) == 0
    assert (tmp_path / "moved/report.html").read_text().count('class="panel card"') == 5
