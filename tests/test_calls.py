"""The public calls, as people type them."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import mmweights
from mmweights import CheckpointError, load, load_flat, open_flat, save, save_flat
from tests.forks import call_in_fork
from tests.support import flip, frozen, state_of, steps_in, tiny_run


def test_the_two_calls_work_with_no_other_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, opt = tiny_run(steps=2)
    assert [save_flat(model, opt).step for _ in range(2)] == [1, 2]
    other = tiny_run(seed=1)
    assert load_flat(*other).path == Path("checkpoints/step-00000002")
    assert state_of(*other) == state_of(model, opt)


def test_a_save_changes_nothing_live_and_stores_no_gradients(run):
    model, opt = tiny_run(steps=2)

    def live():
        tensors = [(p.data_ptr(), p._version, frozen(p.grad)) for p in model.parameters()]
        return state_of(model, opt), tensors, frozen(torch.get_rng_state())

    before = live()
    save_flat(model, opt, run)
    assert live() == before
    assert list(open_flat(run)) == list(model.state_dict())


def test_a_missing_checkpoint_is_an_error_unless_that_is_expected(run):
    model, opt = tiny_run()
    with pytest.raises(CheckpointError, match="no mmweights checkpoint in"):
        load_flat(model, opt, run)
    assert load_flat(model, opt, run, missing_ok=True).step == 0
    assert not run.exists()


def test_readers_take_a_run_a_renamed_checkpoint_or_a_manifest(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, _ = tiny_run(steps=1)
    save_flat(model, path="~/run", step=7).path.rename(tmp_path / "any name")
    save_flat(model, path=run, step=7)
    for path in "~/run", tmp_path / "any name", tmp_path / "any name/manifest.msgpack":
        other, _ = tiny_run(seed=1)
        assert load_flat(other, path=path).step == 7
        assert state_of(other) == state_of(model)


@pytest.mark.parametrize(
    "wrong",
    [
        {"step": -1},
        {"step": 1.5},
        {"step": True},
        {"keep": 0},
        {"keep_best": -1},
        {"mode": "low"},
        {"metric": "0.1"},
        {"metric": torch.ones(2)},
        {"io": "fast"},
        {"extra": [1]},
        {"opt": "run"},
        {"path": ""},
        {"path": "ftp://bucket/run"},
        {"model": {"w": torch.ones(1)}},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_and_costs_nothing(run, wrong):
    model, opt = tiny_run()
    save_flat(model, opt, run, keep=1)
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        save_flat(**{"model": model, "opt": opt, "path": run, "keep": 1, **wrong})
    assert os.listdir(run) == ["step-00000001"]


def test_open_flat_never_changes_the_checkpoint_and_outlives_it(run):
    model, _ = tiny_run(steps=1)
    expected = frozen(dict(model.state_dict()))
    save_flat(model, path=run, keep=1)
    open_flat(run)["1.weight"].zero_()
    weights = open_flat(run)
    with pytest.raises(TypeError):
        weights["1.weight"] = torch.ones(1)
    for seed in range(1, 4):
        save_flat(tiny_run(seed)[0], path=run, keep=1)
    assert steps_in(run) == [4]
    assert frozen(dict(weights)) == expected


def test_checksums_are_skipped_only_on_request(run):
    model, _ = tiny_run()
    flip(next(save_flat(model, path=run).path.glob("model-*")))
    for read in open_flat, load, lambda path, **kw: load_flat(tiny_run()[0], path=path, **kw):
        with pytest.raises(CheckpointError, match=r"0\.weight"):
            read(run)
        read(run, verify=False)


def test_load_gives_a_training_checkpoint_as_state_dicts(run):
    model, opt = tiny_run(steps=2)
    save_flat(model, opt, run, step=5, extra={"note": "x"})
    tree, other = load(run), tiny_run(seed=1)
    other[0].load_state_dict(tree["model"])
    other[1].load_state_dict(tree["optimizer"])
    assert (tree["step"], tree["extra"]) == (5, {"note": "x"})
    assert state_of(*other) == state_of(model, opt)


def test_save_and_save_flat_do_not_replace_each_other(run, tmp_path):
    model, _ = tiny_run()
    checkpoint = save_flat(model, path=run).path
    save([1], tmp_path / "tree")
    (tmp_path / "file").write_text("mine")
    for path in run, checkpoint, tmp_path / "file":
        with pytest.raises(CheckpointError, match="cannot save"):
            save([2], path)
    for path in checkpoint, tmp_path / "tree", tmp_path / "file":
        with pytest.raises(CheckpointError, match="cannot save"):
            save_flat(model, path=path)
    with pytest.raises(CheckpointError, match=r"read it with load\(\)"):
        load_flat(model, path=tmp_path / "tree")


def test_progress_counts_up_to_the_whole(tmp_path):
    calls = []
    save(torch.ones(3 << 20), tmp_path / "t", progress=lambda *call: calls.append(call))
    assert calls == [(n << 20, 12 << 20) for n in (4, 8, 12)]


def test_every_public_name_is_there():
    assert all(getattr(mmweights, name).__doc__ for name in mmweights.__all__)


def memory_kib(field):
    with open("/proc/self/status") as status:
        return int(next(line for line in status if line.startswith(field)).split()[1])


def holding(tensor):
    model = torch.nn.Module()
    model.register_buffer("w", tensor)
    return model


def peaks_of_strided_calls(run):
    """Return how many MiB above the start this process was at the peak of each save and load."""
    base = torch.ones(8192, 8192)
    start = memory_kib("VmRSS")
    peaks = []

    @contextmanager
    def measured():
        Path("/proc/self/clear_refs").write_text("5")
        yield
        peaks.append((memory_kib("VmHWM") - start) // 1024)

    for io in ("mmap", "plain"):
        with measured():
            save_flat(holding(base.t()), path=run, io=io, step=1)
        with measured():
            load_flat(holding(base.t()), path=run, io=io)
        with measured():
            load_flat(holding(base), path=run, io=io)
        with measured():
            gaps = holding(base[:, ::2])
            save_flat(gaps, path=run, io=io, step=1, overwrite=True, blocking=False).wait()
        save_flat(holding(base[:1]), path=run, step=0, overwrite=True)
    return peaks


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's peak RSS")
def test_a_256_mib_transposed_tensor_needs_at_most_64_mib_more(run):
    peaks = call_in_fork(peaks_of_strided_calls, run).result
    assert len(peaks) == 8
    assert max(peaks) <= 64, peaks


def test_starting_afresh_beside_checkpoints_in_another_format_warns(tmp_path):
    model, opt = tiny_run()
    torch.save(model.state_dict(), tmp_path / "last.pt")
    with pytest.warns(mmweights.CheckpointWarning, match=r"step 0.*last\.pt.*own path"):
        assert load_flat(model, opt, tmp_path, missing_ok=True).step == 0


def test_mistaken_arguments_are_named_and_change_nothing(run, tmp_path):
    model, opt = tiny_run()
    save_flat(model, opt, run, step=5)
    with pytest.raises(TypeError, match="overwrite must be True or False"):
        save_flat(model, opt, run, step=1, overwrite="False")
    for call in save_flat, load_flat:
        with pytest.raises(TypeError, match="progress must be a function"):
            call(model, opt, run, progress=True)
        with pytest.raises(TypeError, match="For a state_dict"):
            call(model.state_dict(), opt, run)
    with pytest.raises(CheckpointError, match="which is a file"):
        load_flat(model, opt, run / "step-00000005/manifest.msgpack/run", missing_ok=True)
    assert steps_in(run) == [5]


@pytest.mark.parametrize("url", [Path("s3://bucket/run"), Path("gs://bucket/run").absolute()])
def test_a_url_that_path_has_mangled_is_not_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="mounted filesystem"):
        save_flat(*tiny_run(), url)
