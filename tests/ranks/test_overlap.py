"""overlap=True on several ranks."""

import threading
from unittest import mock

import pytest
import torch.distributed as dist

from mmweights import CheckpointError, load_flat, save_flat
from mmweights.tensors.files import Files
from tests.ranks.launch import launch
from tests.ranks.runs import build, bytes_by_rank, local, manifest_of
from tests.support import steps_in, train


def _overlapped(model, opt, run):
    return save_flat(model, opt, run, blocking=False, overlap=True, group=dist.group.WORLD)


def _resume_and_then_change(rank, run, kind):
    model, opt = build(kind, steps=2)
    saved = _overlapped(model, opt, run)
    train(model, opt, 3)
    saved.wait()
    load_flat(*(other := build(kind, seed=1)), run, group=dist.group.WORLD)
    train(*other, 3)
    assert local(*other) == local(model, opt)

    changed, lay_out = threading.Event(), Files.lay_out

    def held_back(*args):
        assert threading.current_thread() is threading.main_thread() or changed.wait(60)
        lay_out(*args)

    with mock.patch.object(Files, "lay_out", held_back):
        saved = _overlapped(model, opt, run)
        for parameter in model.parameters() if rank == 1 else ():
            parameter.data.add_(1)
        changed.set()
        with pytest.raises(CheckpointError, match="changed before it was copied"):
            saved.wait()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_resume_is_exact_and_a_change_on_one_rank_fails_all(run, kind):
    launch(2, _resume_and_then_change, run, kind)
    assert steps_in(run) == [1]
    entries = manifest_of(run / "step-00000001").tensors
    assert sum(bytes_by_rank(run / "step-00000001").values()) == sum(e.nbytes for e in entries)
