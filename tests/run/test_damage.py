"""Damaged bytes never load, and never pass for a fresh start."""

import os
import shutil
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
import torch
from torch import nn

from mmweights import (
    CheckpointError,
    CheckpointWarning,
    load,
    load_flat,
    open_flat,
    save,
    save_flat,
)
from mmweights.format import values
from mmweights.state import generators
from mmweights.tensors.loader import Loader
from tests.store.scenarios import contents, get, put, state
from tests.support import flip, frozen, state_of, steps_in


def file_of(checkpoint, role="model"):
    return min(checkpoint.glob(f"{role}*"), key=lambda path: path.stat().st_size)


def each_damage(directory):
    """Flip each byte of each file, cut it at each length, lengthen it and remove it."""
    for path in sorted(directory.iterdir()):
        whole = path.read_bytes()
        for offset in range(len(whole)):
            flip(path, offset)
            yield "flip"
            flip(path, offset)
        os.truncate(path, len(whole) + 1)
        yield "size"
        for length in reversed(range(len(whole))):
            os.truncate(path, length)
            yield "size"
        path.unlink()
        yield "size"
        path.write_bytes(whole)


def stepped(seed):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.randn(3)).sum().backward()
    opt.step()
    return model, opt


@pytest.mark.once
@pytest.mark.parametrize("io", ["auto", "plain"])
def test_every_flip_and_cut_is_refused_or_harmless(run, monkeypatch, io):
    monkeypatch.setattr(
        generators, "capture_globals", dict
    )  # 12,000 more bytes under the same checksum.
    saved = stepped(0)
    path = save_flat(*saved, run).path
    live, harmless = stepped(1), 0
    before = state_of(*live)
    for kind in each_damage(path):
        try:
            load_flat(*live, run, io=io, rng=False, missing_ok=True)
        except CheckpointError:
            assert state_of(*live) == before
        else:
            assert kind == "flip" and state_of(*live) == state_of(*saved)
            live, harmless = stepped(1), harmless + 1
    assert harmless == 2 * (64 - 24)  # The padding after the weight and after its momentum.


@pytest.mark.once
def test_every_flip_and_cut_of_a_tree_is_refused(tmp_path):
    save(tree := {"a": torch.arange(16.0), "b": (1, "x")}, path := tmp_path / "tree")
    for _ in each_damage(path):
        with pytest.raises(CheckpointError):
            load(path)
    assert frozen(load(path)) == frozen(tree)


DAMAGE = {
    "flipped": (lambda c: flip(file_of(c)), r"step-00000002/model-.*\.bin.*weight"),
    "truncated": (lambda c: os.truncate(file_of(c), 8), r"step-00000002/model-.*\.bin.*weight"),
    "optimizer": (lambda c: flip(file_of(c, "optimizer")), r"optimizer-.*\.bin.*momentum_buffer"),
    "manifest": (lambda c: flip(file_of(c, "manifest"), 900), "manifest.msgpack is damaged"),
    "header": (lambda c: flip(file_of(c, "manifest"), 20), "manifest.msgpack is damaged"),
    "no manifest": (lambda c: file_of(c, "manifest").unlink(), "partly copied"),
    "no data": (lambda c: file_of(c).unlink(), "partly copied"),
    "emptied": (lambda c: [path.unlink() for path in c.iterdir()], "partly copied"),
}


@pytest.mark.parametrize(("harm", "message"), DAMAGE.values(), ids=DAMAGE)
class TestADamagedNewestCheckpoint:
    def test_is_skipped_with_a_warning_unless_asked_for(self, run, harm, message):
        put(run, 1, metric=2)
        harm(put(run, 2, metric=1).path)
        for step in (None, "best"):
            with pytest.warns(CheckpointWarning, match=message):
                assert get(run, step=step) == (1, 1)
        with pytest.raises(CheckpointError, match=message):
            get(run, step=2)

    def test_is_not_a_fresh_start(self, run, harm, message):
        harm(put(run, 2).path)
        with pytest.raises(CheckpointError, match=message):
            get(run, missing_ok=True)

    def test_does_not_push_an_intact_one_out(self, run, harm, message):
        put(run, 1, keep=2)
        harm(put(run, 2, keep=2).path)
        put(run, 3, keep=2)
        assert get(run, step=1) == (1, 1)

    def test_can_be_saved_below_and_over(self, run, harm, message):
        put(run, 0)
        harm(put(run, 2).path)
        put(run, 1, keep=1)
        put(run, 2, value=5, keep=2)
        assert contents(run) == {1: 1, 2: 5}


def test_rot_that_a_load_has_found_does_not_count_towards_keep(run):
    put(run, 1, keep=2)
    path = file_of(put(run, 2, keep=2).path)
    stamp = path.stat()
    flip(path)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.warns(CheckpointWarning):
        get(run)
    put(run, 3, keep=2)
    assert steps_in(run) == [1, 2, 3]


def test_a_damaged_checkpoint_whose_metric_is_nan_is_skipped(run):
    put(run, 1)
    flip(file_of(put(run, 2, metric=float("nan")).path))
    with pytest.warns(CheckpointWarning):
        assert get(run) == (1, 1)


def test_a_broken_link_to_a_run_is_not_a_fresh_start(tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CheckpointError, match="broken symbolic link"):
        get(tmp_path / "scratch" / "run", missing_ok=True)


def test_a_copy_that_stopped_in_its_first_file_is_not_a_fresh_start(run):
    (run / "step-00000004").mkdir(parents=True)
    (run / "step-00000004" / ".manifest.msgpack.Xa91bc").touch()
    with pytest.raises(CheckpointError, match="partly copied"):
        get(run, missing_ok=True)


def test_a_run_of_renamed_checkpoints_is_not_a_fresh_start(run):
    shutil.move(put(run, 4).path, run / "final")
    assert get(run, missing_ok=True) == (4, 4)


def test_only_an_empty_run_is_a_fresh_start(run):
    assert load_flat(*state(0), run, missing_ok=True).step == 0
    with pytest.raises(CheckpointError, match="no mmweights checkpoint"):
        get(run)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no FIFOs here")
@pytest.mark.parametrize("role", ["model", "manifest"])
def test_a_fifo_in_the_place_of_a_file_does_not_hang(run, role):
    path = file_of(put(run, 1).path, role)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match="not a regular file"):
        get(run)


def test_a_start_just_above_checkpoints_names_them(tmp_path):
    put(tmp_path / "first-try", 4)
    (tmp_path / "logs").mkdir()
    with pytest.warns(CheckpointWarning, match=r"Did you mean a folder in it: first-try\?"):
        assert load_flat(*state(0), tmp_path, missing_ok=True).step == 0


@pytest.mark.parametrize("lacking", ["memory", "a time zone", "a tag"])
def test_what_this_machine_lacks_is_not_damage(run, monkeypatch, lacking):
    def failing(error):
        return mock.Mock(side_effect=error)

    put(run, 1)
    save_flat(*state(2), run, step=2, extra={"log": [torch.ones(3), ZoneInfo("UTC")]})
    if lacking == "memory":
        monkeypatch.setattr(Loader, "owned", failing(RuntimeError("can't allocate memory")))
    elif lacking == "a tag":
        monkeypatch.delitem(values._TYPES, "ZoneInfo")
    else:
        monkeypatch.setitem(values._TYPES, "ZoneInfo", (ZoneInfo, None, failing(KeyError("UTC"))))
    with pytest.raises(
        RuntimeError if lacking == "memory" else CheckpointError, match=r"allo|Zone"
    ):
        load_flat(*state(0), run)


@pytest.mark.parametrize("read", [load, open_flat])
def test_a_string_is_not_taken_for_a_flag(run, read):
    put(run, 1)
    with pytest.raises(TypeError, match="verify"):
        read(run, verify="")
