"""The group's operations, on real ranks and in one process."""

import pytest
import torch.distributed as dist

from mmweights import CheckpointError, load_flat, save_flat
from mmweights.group import ALONE
from mmweights.ranks.gloo import connect
from tests.ranks.launch import launch
from tests.support import steps_in, tiny_run


def _operations(group):
    with group.step("nothing"):
        pass
    return (
        group.broadcast("first", lambda: group.rank + 10),
        group.all_reduce("sum", lambda: group.rank + 1, sum),
        group.reduce_scatter("reverse", lambda: group.rank, lambda ranks: ranks[::-1]),
        group.split("other").any([group.rank == 1, False, True]),
    )


def _on_ranks(rank):
    return _operations(connect(dist.group.WORLD))


def test_both_forms_have_the_same_operations():
    assert _operations(ALONE) == (10, 1, 0, [False, False, True])
    assert launch(3, _on_ranks) == [(10, 6, 2 - rank, [True, False, True]) for rank in range(3)]


def _disagree(rank, root):
    model, opt = tiny_run()
    everyone = dist.group.WORLD
    with pytest.raises(CheckpointError, match=r"rank 0 .*'capture'.* rank 1 .*'check the load'"):
        (load_flat if rank else save_flat)(model, opt, root / "run", group=everyone)
    with pytest.raises(CheckpointError, match=r"different .*mirror"):
        save_flat(model, opt, root / "run", group=everyone, mirror=None if rank else root / "copy")
    assert not (root / "run").exists()
    dist.barrier()
    save_flat(model, opt, root / "run", group=everyone, mirror=root / "copy").wait()


def test_ranks_that_make_different_calls_are_told_so_and_can_go_on(tmp_path):
    launch(2, _disagree, tmp_path)
    assert steps_in(tmp_path / "copy") == [1]
