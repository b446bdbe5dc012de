"""The benchmark runs, reports what it should, and notices a wrong load. Timings are not judged."""

import importlib
import json
import subprocess
import sys
import threading

import pytest
import torch

from tests.support import ROOT

BENCH = ROOT / "tools" / "bench"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def bench(monkeypatch):
    """Import one of the benchmark's modules."""
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.mark.long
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
    # Not every filesystem has direct reads.
    assert list(gpt2["samples"]) in (rows, [*rows, "limit: direct read"])
    for row in rows:
        assert f"\n| {row} " in done.stdout
    for figure in ("first save", "steady save", "pause", "warm resume", "cold resume"):
        assert len(gpt2["samples"]["mmweights"][f"{figure} (s)"]) == 2
        assert len(gpt2["samples"]["torch.save"][f"{figure} (s)"]) == 2
        assert f"\n| {figure} (s) " in done.stdout
    assert {"save memory (MiB)", "resume memory (MiB)"} < set(gpt2["samples"]["mmweights"])

    peer = lora["samples"]["torch.save"]
    assert peer["further checkpoint (MiB)"] == pytest.approx(peer["first checkpoint (MiB)"] * 2)


@pytest.mark.long
def test_the_default_scenarios_of_a_gpu_also_run_on_the_cpu(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Tiny steps on several threads crawl under load.
    names = bench("scenarios").DEFAULTS["cuda"]
    options = "--size 1 --repeats 1 --only mmweights-overlap --json out"
    command = [sys.executable, BENCH, *names, *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    lost, *others = json.loads((tmp_path / "out").read_text())["results"]
    assert len(lost["samples"]["mmweights-overlap"]["time lost (s)"]) == 1
    assert [len(r["samples"]["mmweights-overlap"]["pause (s)"]) for r in others] == [1, 1]


def test_the_medium_workload_has_the_shape_of_gpt2_medium(bench):
    workloads = bench("workloads")
    model = workloads.build_model(workloads.Workload("medium", workloads.MEDIUM_MIB, "meta"))
    sizes = [p.nbytes for p in model.parameters()]
    assert (len(sizes), round(3 * sum(sizes) / 2**20)) == (292, workloads.MEDIUM_MIB)


@pytest.fixture
def dcp_overlap(bench):
    """The name of the peer that copies beside the next step."""
    staging = pytest.importorskip("torch.distributed.checkpoint.staging")
    if not hasattr(staging, "DefaultStager"):
        pytest.skip("this torch cannot stage on a thread")
    checksums = torch.serialization.get_crc32_options()
    yield "dcp-async-overlap"
    torch.serialization.set_crc32_options(checksums)


def test_the_update_waits_for_the_copy_of_the_peer_that_overlaps(bench, dcp_overlap, tmp_path):
    trials = bench("trials")
    contender, state = trials.prepare(
        trials.Job(dcp_overlap, trials.Workload("gpt", 1), tmp_path, 1)
    )
    contender.save(state, 1)()
    # Hold the stager's only thread until something waits for it.
    stager, release = contender.stager, threading.Event()
    stager._staging_executor.submit(release.wait, 60)
    synchronize = stager.synchronize_staging
    stager.synchronize_staging = lambda: release.set() or synchronize()

    expected = state.fingerprint()
    wait = contender.save(state, 2)
    assert not release.is_set()
    trials.train(state, 1)
    assert release.is_set()
    wait()
    state.forget()
    contender.resume(state, 2)
    trials.check(state, expected)


def test_a_save_that_holds_a_later_step_is_caught(bench, monkeypatch, tmp_path):
    contenders, trials = bench("contenders"), bench("trials")

    class Late(contenders.TorchSave):
        def save(self, state, step):
            trials.train(state, 1)
            return super().save(state, step)

    monkeypatch.setitem(contenders.CONTENDERS, "late", Late)
    job = trials.Job("late", trials.Workload("gpt", 1), tmp_path, repeats=1)
    with pytest.raises(trials.WrongLoadError):
        list(trials.time_lost(job))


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
    assert compare(result, "save (s)") == [
        ["save (s)", "mmweights", "2.50x (fast)", "4.00x (disk)"]
    ]
    assert compare(result, "training (steps/s)")[0][2:] == ["1.50x (fast)", "2.00x (disk)"]


def test_a_pause_with_a_copy_is_not_held_against_one_without(bench):
    samples = {
        "mmweights-background": {"pause (s)": [2]},
        "mmweights-overlap": {"pause (s)": [0.5]},
        "peer": {"pause (s)": [6]},
        "peer-overlap": {"pause (s)": [1]},
    }
    result, compare = bench("scenarios").Result("name", "", samples), bench("report").comparisons

    def against_peers(figure):
        return [line[2] for line in compare(result, figure)]

    assert against_peers("pause (s)") == ["3.00x (peer)", "2.00x (peer-overlap)"]
    for row, lost in zip(samples.values(), (2, -0.1, 7, 4)):
        row["time lost (s)"] = [lost]
    assert against_peers("pause (s)")[0] == "2.00x (time lost by peer-overlap)"
    assert against_peers("time lost (s)")[1] == "within the noise (peer-overlap)"
