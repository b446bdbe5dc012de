"""FSDP2 and tensor parallelism: exact resumes, and loads on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

from mmweights import CheckpointError, CheckpointWarning, load, load_flat, open_flat, save_flat
from mmweights.cli.main import main
from tests.ranks.launch import launch
from tests.ranks.runs import Net, build, bytes_by_rank, local, manifest_of, whole
from tests.support import frozen, train


def _save(rank, kind, run, optimizer=torch.optim.AdamW):
    model, opt = build(kind, steps=2, optimizer=optimizer)
    save_flat(model, opt, run, step=2)
    saved = whole(model, opt)
    train(model, opt, 3)
    return saved, local(model, opt)


def _resume(rank, kind, run, optimizer=torch.optim.AdamW):
    ends = []
    for steps in (0, 1):  # Into a fresh optimizer, then into one that has state.
        model, opt = build(kind, seed=1, steps=steps, optimizer=optimizer)
        before = [(id(p), _address(p)) for p in model.parameters()]
        assert load_flat(model, opt, run).step == 2
        assert [(id(p), _address(p)) for p in model.parameters()] == before
        assert model.head.weight is model.embed.weight
        train(model, opt, 3)
        ends.append(local(model, opt))
    return ends


def _address(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data_ptr()


@pytest.mark.parametrize("kind, world", [("fsdp", 2), ("tp", 2), ("hsdp", 4), ("fsdp+tp", 4)])
def test_resume_is_exact_and_each_byte_is_written_once(run, kind, world):
    saved = launch(world, _save, kind, run)
    assert launch(world, _resume, kind, run) == [[end, end] for _, end in saved]

    checkpoint = run / "step-00000002"
    entries, written = manifest_of(checkpoint).tensors, bytes_by_rank(checkpoint)
    assert sorted(written) == list(range(world))
    assert sum(written.values()) == sum(entry.nbytes for entry in entries)
    names = [entry.name for entry in entries if "running" not in entry.name]
    assert len(names) == len(set(names)) and "head.weight" not in names

    model, opt = build("plain", seed=1)
    with pytest.warns(CheckpointWarning):
        load_flat(model, opt, run)
    assert whole(model, opt) == saved[0][0]


class RowScaled(torch.optim.SGD):
    """Keeps one number for each row, as factored optimizers do."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            rows = p.grad.square().sum(1, keepdim=True) if p.ndim == 2 else p.grad.square()
            self.state[p]["rows"] = rows + self.state[p].get("rows", 1)
            p.sub_(0.01 * p.grad / self.state[p]["rows"])


def test_factored_optimizer_state_resumes_exactly(run):
    saved = launch(2, _save, "fsdp", run, RowScaled)
    assert launch(2, _resume, "fsdp", run, RowScaled) == [[end, end] for _, end in saved]


def _oddly_sharded(rank, run):
    model, opt = build("fsdp", steps=1)
    weight = model.embed.weight
    for odd in (weight.grad.to_local(), weight.grad.sum(1)):
        opt.state[weight]["odd"] = odd
        with pytest.raises(CheckpointError, match=r"embed\.weight.*not sharded like the parameter"):
            save_flat(model, opt, run)


def test_optimizer_state_that_would_come_back_sharded_otherwise_is_refused(run):
    launch(2, _oddly_sharded, run)


def _reshard(rank, kind, run):
    model, opt = build(kind, seed=1)
    state = torch.get_rng_state()
    with pytest.warns(CheckpointWarning) as caught:
        loaded = load_flat(model, opt, run)
    assert "Not restored: rng" in str(caught[0].message) and loaded.missing == ["rng"]
    assert torch.equal(torch.get_rng_state(), state)
    found = whole(model, opt)
    train(model, opt)
    save_flat(model, opt, run)
    return found, whole(model, opt)


def test_2_ranks_to_3_to_1_to_2_to_a_mesh(run):
    expected = launch(2, _save, "fsdp", run)[0][0]
    for kind, world in [("fsdp", 3), ("plain", 1), ("fsdp", 2), ("fsdp+tp", 4), ("tp", 2)]:
        results = [_reshard(0, kind, run)] if world == 1 else launch(world, _reshard, kind, run)
        assert [found for found, _ in results] == [expected] * world, kind
        expected = results[0][1]


def test_readers_without_ranks_see_whole_tensors(run):
    (_, parameters), _ = launch(3, _save, "fsdp", run)[0][0]
    entries = {entry.name: entry for entry in manifest_of(run / "step-00000002").tensors}
    assert [shard.shape[0] for shard in entries["embed.weight"].shards] == [4, 4, 3]
    assert len(entries["gate.weight"].shards) == 1
    for weights in (open_flat(run), load(run)["model"]):
        assert {name: frozen(weights[name]) for name in parameters} == parameters
        assert frozen(weights["head.weight"]) == parameters["embed.weight"]
    assert main(["verify", str(run)]) == 0


def _after_evaluation(rank, run):
    model, opt = build("fsdp", steps=1)

    def evaluate():
        with torch.no_grad():
            return frozen(model.eval()(torch.arange(6)))

    expected, output = whole(model, opt), evaluate()
    assert not isinstance(model.embed.weight, DTensor)
    save_flat(model, opt, run)
    train(model.train(), opt)
    assert evaluate() != output
    load_flat(model, opt, run)
    assert evaluate() == output
    assert whole(model, opt) == expected

    # With one FSDP2 unit, a forward pass leaves no DTensor in sight.
    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    evaluate()
    assert sorted(bytes_by_rank(save_flat(model, path=run / "one").path)) == [0, 1]


def test_a_forward_pass_that_left_parameters_unsharded_changes_nothing(run):
    launch(2, _after_evaluation, run)


def _from_meta(rank, run):
    with torch.device("meta"):
        model = Net()
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)
    with pytest.raises(CheckpointError, match="to_empty"):
        load_flat(model, path=run, assign=True)
    model.to_empty(device="cpu")
    opt = torch.optim.AdamW(model.parameters())
    load_flat(model, opt, run)
    train(model, opt, 3)
    return local(model, opt)


def test_a_model_sharded_on_the_meta_device_resumes_after_to_empty(run):
    saved = launch(2, _save, "fsdp", run)
    assert launch(2, _from_meta, run) == [end for _, end in saved]


def _with_average(rank, run):
    (model, opt), (average, idle) = build("fsdp", steps=1), build("fsdp", seed=1)
    expected = whole(average, idle)
    save_flat(model, opt, run, extra={"ema": average})
    average, idle = build("fsdp", seed=2)
    with torch.no_grad():
        average(torch.arange(6))
    load_flat(model, opt, run, extra={"ema": average})
    assert whole(average, idle) == expected


def test_a_sharded_module_in_extra_is_restored(run):
    launch(2, _with_average, run)


def _interleaved(rank, run):
    from torch.distributed.tensor.placement_types import _StridedShard

    model, mesh = torch.nn.Module(), init_device_mesh("cpu", (2,))
    model.register_buffer("rows", torch.arange(8.0))
    save_flat(model, path=run, group=dist.group.WORLD)
    model.rows = DTensor.from_local(torch.zeros(4), mesh, [_StridedShard(0, split_factor=2)])
    for call in (save_flat, load_flat):
        with pytest.raises(CheckpointError, match="placements"):
            call(model, path=run)


def test_a_shard_that_is_not_one_box_is_refused(run):
    launch(2, _interleaved, run)


def _incomplete(rank, run):
    model, opt = build("fsdp")
    alone = [dist.new_group([r]) for r in range(2)][rank]
    with pytest.raises(CheckpointError, match=r"embed\.weight: the ranks .* only part of it"):
        save_flat(model, opt, run, group=alone)
    mesh = model.embed.weight.device_mesh
    model.register_buffer("total", DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    with pytest.raises(CheckpointError, match=r"total.*Partial"):
        save_flat(model, opt, run)


def test_part_of_a_tensor_is_never_saved(run):
    launch(2, _incomplete, run)
    assert list(run.iterdir()) == []


def _hooked(rank, run):
    def build(value):
        model = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.constant_(model.weight, value)
        model.register_state_dict_post_hook(lambda _, s, *__: s.update(weight=s["weight"] / 2))
        model.register_load_state_dict_pre_hook(lambda _, s, *__: s.update(weight=s["weight"] * 2))
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    save_flat(build(1), None, run)
    load_flat(model := build(0), None, run)
    assert model.weight.to_local().tolist() == [[1, 1]]


def test_hooks_that_change_sharded_values_run_both_ways(run):
    launch(2, _hooked, run)
    assert open_flat(run)["weight"].unique().tolist() == [0.5]
