"""The benchmark runs, reports what it should, and notices a wrong load. Timings are not judged."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parent.parent / "tools" / "bench"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def bench(monkeypatch):
    """Import one of the benchmark's modules."""
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def test_a_tiny_run_reports_every_figure_and_tidies_up(tmp_path):
    options = "gpt2 lora --size 4 --rounds 1 --repeats 2 --only mmweights,torch.save --json out"
    done = subprocess.run(
        [sys.executable, BENCH, *options.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]

    gpt2, lora = json.loads((tmp_path / "out").read_text())["results"]
    assert gpt2["failures"] == lora["failures"] == {}
    rows = ["mmweights", "torch.save", "torch.save, mmap=True", "limit: memcpy", "limit: raw disk"]
    assert list(gpt2["samples"]) == rows
    for row in rows:
        assert f"\n| {row} " in done.stdout
    for figure in ("first save", "steady save", "pause", "warm resume", "cold resume"):
        assert len(gpt2["samples"]["mmweights"][f"{figure} (s)"]) == 2
        assert len(gpt2["samples"]["torch.save"][f"{figure} (s)"]) == 2
        assert f"\n| {figure} (s) " in done.stdout
    assert {"save memory (MiB)", "resume memory (MiB)"} < set(gpt2["samples"]["mmweights"])

    peer = lora["samples"]["torch.save"]
    assert peer["further checkpoint (MiB)"] == pytest.approx(peer["first checkpoint (MiB)"] * 2)


@pytest.mark.parametrize("fault", ["one weight", "one moment", "stale", "rebound"])
def test_a_wrong_load_is_caught(bench, monkeypatch, tmp_path, fault):
    contenders, trials = bench("contenders"), bench("trials")

    class Faulty(contenders.TorchSave):
        def resume(self, state, step, reader=""):
            super().resume(state, max(1, step - 1) if fault == "stale" else step, reader)
            weight = state.model.norm.weight
            if fault == "one weight":
                weight.data[-1] += 1
            elif fault == "one moment":
                state.opt.state[weight]["exp_avg_sq"][-1] += 1
            elif fault == "rebound":
                weight.data = weight.data.clone()

    monkeypatch.setitem(contenders.CONTENDERS, "faulty", Faulty)
    job = trials.Job("faulty", trials.Workload("gpt", 1), tmp_path, repeats=1)
    with pytest.raises(trials.WrongLoadError):
        list(trials.save_and_resume(job))


def test_missing_and_failing_peers_are_reported(bench, monkeypatch, tmp_path):
    scenarios = bench("scenarios")

    def crash(trial, job, ranks):
        raise RuntimeError("out of luck")

    monkeypatch.setattr(bench("contenders").Flashpack, "package", "not_installed_here")
    monkeypatch.setattr(scenarios, "run_isolated", crash)
    scenario = scenarios.Scenario("Title", "gpt", 1, ("flashpack", "torch.save"), rounds=2)
    text = bench("report").markdown(scenarios.run("name", scenario, "cpu", tmp_path))
    assert "flashpack: not_installed_here is not installed" in text
    assert "torch.save: RuntimeError: out of luck" in text


def test_ratios_are_of_medians_against_the_best_peer(bench):
    samples = {
        "mmweights": {"save (s)": [1, 2, 90], "training (steps/s)": [6]},
        "slow": {"save (s)": [10], "training (steps/s)": [2]},
        "fast": {"save (s)": [5], "training (steps/s)": [4]},
        "limit: disk": {"save (s)": [0.5], "training (steps/s)": [12]},
    }
    result, compare = bench("scenarios").Result("name", "", samples), bench("report").comparisons
    assert compare(result, "save (s)") == [["save (s)", "mmweights", "2.50x (fast)", "4.00x"]]
    assert compare(result, "training (steps/s)")[0][2:] == ["1.50x (fast)", "2.00x"]
