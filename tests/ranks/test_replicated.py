"""DDP, in each of the ways that people call it, and the schemes that are refused."""

import random
import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from mmweights import CheckpointError, CheckpointWarning, load_flat, open_flat, save_flat
from tests.ranks.launch import launch
from tests.ranks.runs import build, bytes_by_rank, local, manifest_of, whole
from tests.support import frozen, state_of, steps_in, train


def _loop_state(rank, seed):
    from torchdata.stateful_dataloader import StatefulDataLoader

    random.seed(seed + rank)
    np.random.seed(seed + rank)
    loader = StatefulDataLoader(range(60), 2, sampler=DistributedSampler(range(60)))
    return {"loader": loader, "noise": torch.Generator().manual_seed(seed + rank)}


def _continue(model, opt, extra, batches):
    train(model, opt, 3)
    draws = random.random(), np.random.rand(), torch.rand(1, generator=extra["noise"]).item()
    return local(model, opt), draws, next(batches).tolist()


def _save_together(rank, run):
    (model, opt), extra = build("ddp", steps=2), _loop_state(rank, 0)
    next(batches := iter(extra["loader"]))
    save_flat(model, opt, run, extra={**extra, "loss": rank / 2, "lr": 1}, group=dist.group.WORLD)
    return whole(model, opt), _continue(model, opt, extra, batches)


def _resume_together(rank, run):
    (model, opt), extra = build("ddp", seed=1), _loop_state(rank, 10)
    loaded = load_flat(model, opt, run, extra=extra, group=dist.group.WORLD)
    assert loaded.extra == {"loss": rank / 2, "lr": 1}
    return _continue(model, opt, extra, iter(extra["loader"]))


def _resume_on_more(rank, run):
    (model, opt), extra = build("ddp", seed=1), _loop_state(rank, 10)
    before = frozen([torch.get_rng_state(), extra["noise"].get_state()])
    with pytest.raises(CheckpointError, match="belongs to rank 0, 1 of 2"):
        load_flat(model, opt, run, extra=extra, group=dist.group.WORLD)
    with pytest.warns(CheckpointWarning) as caught:
        loaded = load_flat(model, opt, run, extra=extra, group=dist.group.WORLD, strict=False)
    warned = "\n".join(str(warning.message) for warning in caught)
    assert f"belongs to rank 0, 1 of 2, and this is rank {rank} of 3" in warned
    assert "norm.running_mean" in warned
    assert sorted(loaded.missing) == ["extra.loader", "extra.loss", "extra.noise", "rng"]
    assert loaded.extra == {"lr": 1}
    assert frozen([torch.get_rng_state(), extra["noise"].get_state()]) == before
    assert len(list(extra["loader"])) == 10
    return whole(model, opt)


def test_with_a_group_ranks_split_the_bytes_and_keep_their_own_state(run):
    (state, first), (_, second) = launch(2, _save_together, run)
    assert first[1:] != second[1:]
    assert launch(2, _resume_together, run) == [first, second]

    written = bytes_by_rank(run / "step-00000001")
    entries = manifest_of(run / "step-00000001").tensors
    assert sum(written.values()) == sum(entry.nbytes for entry in entries)
    assert [entry.name for entry in entries].count("embed.weight") == 1
    assert 0.8 < written[0] / written[1] < 1.25

    assert launch(3, _resume_on_more, run) == [state] * 3


def _first_rank_only(rank, run):
    (model, opt), noise = build("ddp", steps=2), torch.Generator().manual_seed(rank)
    expected, saved_rng = whole(model, opt), torch.get_rng_state()
    if rank == 0:
        save_flat(model, opt, run, extra={"noise": noise})
    dist.barrier()
    model, opt = build("ddp", seed=1)
    own_rng = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load_flat(model, opt, run, extra={"noise": noise.manual_seed(7)}, strict=False)
    assert whole(model, opt) == expected
    assert torch.equal(torch.get_rng_state(), own_rng if rank else saved_rng)
    assert noise.initial_seed() == (7 if rank else 0)
    return sorted(loaded.missing), ["group=" in str(warning.message) for warning in caught]


def test_the_first_rank_saves_alone_and_its_generators_stay_its_own(run):
    assert launch(2, _first_rank_only, run) == [([], []), (["extra.noise", "rng"], [True, True])]


def _in_turn(rank, order, action):
    """Run an action on one rank after the other, or on all at once if there is no order."""
    for turn in order or [rank]:
        if turn == rank:
            result = action()
        dist.barrier()
    return result


def _all_call_alone(rank, root):
    model, opt = build("ddp", steps=1)
    for order in (None, [0, 1, 2], [2, 1, 0]):
        for steps, expected in (([10, 20, 30], [10, 20, 30]), ([None] * 3, [1, 2, 3])):
            for blocking in (True, False):
                run = root / f"{order}{steps}{blocking}"

                def three_saves(run=run, steps=steps, blocking=blocking):
                    saves = [
                        save_flat(
                            model, opt, run, step=s, extra={"by": rank}, keep=2, blocking=blocking
                        )
                        for s in steps
                    ]
                    saves[-1].wait()
                    return saves[-1].step

                assert _in_turn(rank, order, three_saves) == expected[-1], run
                assert steps_in(run) == expected[1:], run
                assert load_flat(model, path=run).extra == {"by": 0}, run


def test_all_ranks_calling_without_a_group_give_one_checkpoint_a_step(tmp_path):
    launch(3, _all_call_alone, tmp_path)


def _after_the_store(rank, run):
    model, opt = build("ddp")
    if rank:
        gone = dist.DistNetworkError("Broken pipe")
        with mock.patch.object(dist.PrefixStore, "compare_set", side_effect=gone) as ask:
            save_flat(model, opt, run, step=5)
        assert ask.called


def test_a_rank_saves_alone_after_the_one_that_served_the_store_has_left(run):
    launch(2, _after_the_store, run)
    assert steps_in(run) == [5]


def _some_ranks(rank, run):
    model, opt = build("ddp", steps=1)
    expected, group = local(model, opt), dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            save_flat(model, opt, run, group=group)
        return
    save_flat(model, opt, run, group=group)
    model, opt = build("plain", seed=1)
    load_flat(model, opt, run, group=group)
    assert local(model, opt)[1] == expected[1]


def test_a_group_may_leave_ranks_out(run):
    launch(3, _some_ranks, run)


def _stage(seed):
    torch.manual_seed(seed)
    stage = nn.Linear(4, 4)
    opt = torch.optim.AdamW(stage.parameters())
    stage(torch.randn(4)).sum().backward()
    opt.step()
    return stage, opt


def _pipeline(rank, run):
    group, name = dist.group.WORLD, f"stage{rank}"
    stage, opt = _stage(rank)
    with pytest.raises(CheckpointError, match=r"bias, weight.*Pipeline stages need names"):
        save_flat(stage, opt, run, group=group)
    assert steps_in(run) == []

    save_flat({name: stage}, opt, run, group=group)
    other, other_opt = _stage(9)
    loaded = load_flat({name: other}, other_opt, run, group=group)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert state_of(other, other_opt) == state_of(stage, opt)
    assert frozen(open_flat(run)[f"{name}.weight"]) == frozen(stage.weight)

    # Named optimizers are nobody's in particular, so they follow their stages anywhere.
    save_flat({name: stage}, {name: opt}, run, group=group)
    return state_of(stage, opt)


def test_pipeline_stages_need_names_of_their_own(run):
    expected = launch(2, _pipeline, run)
    runs = {f"stage{n}": _stage(9) for n in range(2)}
    stages, opts = ({name: run[at] for name, run in runs.items()} for at in (0, 1))
    load_flat(stages, opts, run, rng=False)
    assert [state_of(*run) for run in runs.values()] == expected


def _stages_without_a_group(rank, run):
    def save():
        if rank == 0:
            return save_flat(*_stage(rank), run)
        with pytest.raises(CheckpointError, match=r"ranks 0 and 1 .* Pipeline stages"):
            save_flat(*_stage(rank), run)

    _in_turn(rank, [0, 1], save)


def test_one_stage_does_not_pass_for_a_replica_of_another(run):
    launch(2, _stages_without_a_group, run)


def _unsupported(rank, run):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.Linear(4, 4)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    fsdp1 = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    for call in (save_flat, load_flat):
        for group in (None, dist.group.WORLD):
            with pytest.raises(CheckpointError, match="ZeroRedundancyOptimizer"):
                call(model, zero, run, group=group)
            for wrapped in (fsdp1, nn.Sequential(fsdp1)):
                with pytest.raises(CheckpointError, match="FSDP1"):
                    call(wrapped, path=run, group=group)


def test_fsdp1_and_zero_are_refused_by_name(run):
    launch(2, _unsupported, run)
    assert not run.exists()


def _one_value_apart(rank, run):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(40, 40) for _ in range(40)))
    model[23].weight.data[-1, -1] = rank

    def save():
        with (
            pytest.raises(CheckpointError, match="different parameters") if rank else nullcontext()
        ):
            return save_flat(model, None, run)

    _in_turn(rank, [0, 1], save)


def test_ranks_that_differ_in_one_value_do_not_pass_for_replicas(run):
    launch(2, _one_value_apart, run)


def _objects_of_the_first_rank(rank, run):
    model, opt = build("ddp")
    extra = {
        "data": _loop_state(rank, 0)["loader"],
        "sched": torch.optim.lr_scheduler.StepLR(opt, 1),
    }
    if rank == 0:
        save_flat(model, opt, run, extra=extra)
    dist.barrier()
    named = pytest.raises(CheckpointError, match=r"another rank had it: extra\.data\. ")
    with named if rank else nullcontext():
        assert load_flat(model, opt, run, extra=extra, rng=False).missing == []


def test_an_object_that_comes_from_another_rank_is_named(run):
    launch(2, _objects_of_the_first_rank, run)
