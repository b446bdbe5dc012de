"""Copies to and from a device. What also means something on the CPU runs there too."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mmweights import load, load_flat, open_flat, save, save_flat
from mmweights.state import generators
from mmweights.tensors import table
from mmweights.transfer import devices
from tests.support import frozen, python, state_of, tiny_model, tiny_run, train

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def holding(tensor):
    module = nn.Module()
    module.register_buffer("value", tensor)
    return module


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "offset": lambda t: torch.cat([t[:3], t])[3:],
    "gaps": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "bf16": lambda t: t.bfloat16(),
}


@pytest.mark.parametrize("into", LAYOUTS)
@pytest.mark.parametrize("saved", LAYOUTS)
def test_any_layout_goes_out_and_into_any_other_across_windows(run, device, saved, into):
    value = LAYOUTS[saved](torch.randn(1201, 1001, device=device))
    target = LAYOUTS[into](torch.zeros(1201, 1001, device=device))
    place = target.data_ptr(), target.stride()
    save_flat(holding(value), None, run)
    load_flat(holding(target), None, run)
    assert torch.equal(target, value.to(target.dtype))
    assert (target.data_ptr(), target.stride()) == place


def test_small_odd_and_overlapping_tensors_go_out_whole(run, device):
    flat, wave = torch.randn(12, device=device), torch.randn(3, device=device, dtype=torch.cfloat)
    tree = [flat[:8], flat[4:], flat.sum(), flat > 0, flat[:0], wave.conj(), wave.expand(2, 3)]
    save(tree, run)
    assert frozen(load(run)) == frozen(tree)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_checkpoint_that_says_cuda_loads_without_one(run, monkeypatch):
    model, opt = tiny_run(0, 2)
    entry, capture = table.TensorInfo, generators.capture_globals
    with monkeypatch.context() as patch:
        patch.setattr(table, "TensorInfo", lambda *fields: entry(*fields)._replace(device="cuda"))
        patch.setattr(
            generators,
            "capture_globals",
            lambda: {**capture(), "cuda": [bytes(16)], "cuda_device": 0},
        )
        opt.param_groups[0]["capturable"] = True
        save_flat(model, opt, run, extra={"mean": torch.ones(3)})
        opt.param_groups[0]["capturable"] = False
    train(model, opt)
    other, fresh = tiny_run(1)
    other.register_load_state_dict_pre_hook(lambda *args: None)
    assert load_flat(other, fresh, run).extra["mean"].is_cpu
    train(other, fresh)
    assert state_of(other, fresh) == state_of(model, opt)


def test_cuda_starts_before_its_generators_are_set(monkeypatch):
    """Torch applies a pending manual_seed after a pending set_rng_state, whichever came first."""
    calls, states = [], {**generators.capture_globals(), "cuda": [b"a", b"b"], "cuda_device": 1}
    stand_in = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        init=lambda: calls.append("init"),
        set_rng_state=lambda state, device=None: calls.append((bytes(state.tolist()), device)),
    )
    restore = generators.plan_globals(states, [])
    monkeypatch.setattr(torch, "cuda", stand_in)
    restore()
    assert calls == ["init", (b"a", 0), (b"b", None)]


def test_a_gpu_runs_generators_are_passed_over_where_cuda_cannot_start(monkeypatch):
    def init():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    restore = generators.plan_globals({**generators.capture_globals(), "cuda": [b"a"]}, [])
    expected = torch.rand(3)
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(is_available=lambda: True, init=init))
    restore()
    assert torch.equal(torch.rand(3), expected)


def test_every_gpu_in_use_is_waited_for_even_for_host_tensors(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 512 * (index == 1))
    devices.wait_for_queued_work([])
    assert waited == [torch.device("cuda", 1)]


def test_an_allocator_that_keeps_no_count_has_the_current_gpu_waited_for(monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", refuse)
    devices.wait_for_queued_work([])
    assert waited == [torch.device("cuda", 2)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test does this for real")
def test_a_cpu_run_asks_nothing_of_cuda(run, monkeypatch):
    model, opt = tiny_run(0, 1)
    for name in ("_lazy_init", "init", "synchronize", "get_rng_state_all", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: pytest.fail(name))
    save_flat(model, opt, run)
    load_flat(model, opt, run)


@cuda
def test_a_cpu_save_does_not_start_cuda(run):
    code = "import sys, torch, mmweights; mmweights.save_flat(torch.nn.PReLU(), None, sys.argv[1])"
    python("-c", f"{code}; assert not torch.cuda.is_initialized()", run)


def on(device, seed, **options):
    model = tiny_model(seed).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, **options)


def train_on(device, model, opt, steps):
    with torch.device(device):
        for _ in range(steps):
            tokens = torch.randperm(11)  # No repeats, whose gradients a GPU adds in any order.
            opt.zero_grad()
            model(tokens).square().mean().backward()
            opt.step()


@cuda
@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_a_resume_on_a_gpu_is_exact(run, option):
    first = on("cuda", 0, **{option: True})
    train_on("cuda", *first, 2)
    save_flat(*first, run)
    train_on("cuda", *first, 3)
    second = on("cuda", 1, **{option: True})
    load_flat(*second, run)
    train_on("cuda", *second, 3)
    assert state_of(*second) == state_of(*first)


@cuda
@pytest.mark.parametrize(("saved", "live"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices_with_its_ties(run, saved, live):
    first = on(saved, 0)
    train_on(saved, *first, 2)
    save_flat(*first, run)
    model, opt = on(live, 1)
    load_flat(model, opt, run)
    assert state_of(model, opt) == state_of(*first)
    assert model[0].weight is model[4].weight
    assert opt.state[model[0].weight]["exp_avg"].device.type == live
    assert all(tensor.is_cpu for tensor in open_flat(run).values())
    train_on(live, model, opt, 1)


@cuda
def test_a_save_waits_for_work_on_any_stream(run):
    model = holding(torch.zeros(1 << 20, device="cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        model.value.fill_(1)
    save_flat(model, None, run)
    assert open_flat(run)["value"].eq(1).all()


@cuda
@pytest.mark.parametrize("hooked", [False, True])
def test_nothing_is_cloned_on_the_gpu(run, hooked):
    model = nn.Linear(8192, 8192, device="cuda")
    opt = torch.optim.SGD(model.parameters(), momentum=0.9)
    opt.state[model.weight]["momentum_buffer"] = torch.ones_like(model.weight)
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *args: None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    save_flat(model, opt, run)
    load_flat(model, opt, run)
    assert torch.cuda.max_memory_allocated() - before <= 64 << 20
