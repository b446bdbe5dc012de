"""The staged copy, driven with CPU tensors that pass for remote ones, and on CUDA if present."""

import copy
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mmweights import load, load_flat, open_flat, save, save_flat
from mmweights.format.records import WINDOW
from mmweights.state.handlers import generators
from mmweights.store import windows
from mmweights.tensors import table
from mmweights.transfer import staging
from tests.support import frozen, python, state_of, tiny_model, tiny_run, train

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
devices = pytest.mark.parametrize("device", ["staged", "cuda"], indirect=True)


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


@devices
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


@devices
def test_small_odd_and_overlapping_tensors_go_out_whole(run, device):
    flat, wave = torch.randn(12, device=device), torch.randn(3, device=device, dtype=torch.cfloat)
    tree = [flat[:8], flat[4:], flat.sum(), flat > 0, flat[:0], wave.conj(), wave.expand(2, 3)]
    save(tree, run)
    assert frozen(load(run)) == frozen(tree)


def test_staging_is_a_few_windows_and_waits_for_the_device_first(run, staged):
    model = holding(torch.randn(10 * WINDOW // 4))
    for call in (save_flat, load_flat):
        staged.clear()
        call(model, None, run)
        sizes = [size for name, size in staged if name == "copy"]
        assert staged[0] == ("wait", 0)
        assert (max(sizes), sum(sizes)) == (WINDOW, model.value.nbytes)
    assert sum(map(len, staging._ring.values())) <= windows.THREADS


@pytest.mark.parametrize("blocking", [True, False])
def test_a_staged_resume_is_exact(run, staged, blocking):
    model, opt = tiny_run(0, 2)
    saving = save_flat(model, opt, run, blocking=blocking)
    train(model, opt, 3)
    saving.wait()
    other, fresh = tiny_run(1)
    load_flat(other, fresh, run)
    train(other, fresh, 3)
    assert state_of(other, fresh) == state_of(model, opt)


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
    monkeypatch.setattr(staging, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 512 * (index == 1))
    staging.wait_for_devices([torch.ones(1)])
    assert waited == [torch.device("cuda", 1)]


def test_an_allocator_that_keeps_no_count_has_the_current_gpu_waited_for(monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    waited = []
    monkeypatch.setattr(staging, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", refuse)
    staging.wait_for_devices([torch.ones(1)])
    assert waited == [torch.device("cuda", 2)]


class Average:
    """`take(old, saved)` gives the tensors that it holds after a load."""

    def __init__(self, take):
        self.take, self.shadow = take, [torch.randn(50, 100).T]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = self.take(self.shadow[0], state["shadow"][0])


@pytest.fixture
def resumed_average(run, monkeypatch):
    """Gives the saved tensor, the loaded ones, and each (copy to "the GPU", old one was gone)."""
    if torch.cuda.is_available():
        pytest.skip("tests/test_gpu.py does this for real")

    def resume(take):
        saved, live, entry, moves = Average(take), Average(take), table.TensorInfo, []
        with monkeypatch.context() as patch:
            patch.setattr(table, "TensorInfo", lambda *args: entry(*args)._replace(device="cuda"))
            save_flat(nn.ReLU(), None, run, extra={"ema": saved})
        old = weakref.ref(live.shadow[0])

        def to_gpu(tensor):
            moved = tensor.clone()
            moves.extend([(moved.data_ptr(), old() is None)] if tensor.numel() else [])
            return moved

        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.Tensor, "cuda", to_gpu)
        load_flat(nn.ReLU(), None, run, extra={"ema": live})
        return saved.shadow[0], live.shadow, moves

    return resume


COPIES_IN = {
    "copies": lambda old, saved: [old.copy_(saved)],
    "moves and copies": lambda old, saved: [old.copy_(saved.to(old.device))],
}
KEEPS = {
    "keeps": lambda old, saved: [saved],
    "clones": lambda old, saved: [saved.clone()],
    "deep-copies": lambda old, saved: [copy.deepcopy(saved).to(old.device, old.dtype)],
    "wraps": lambda old, saved: [nn.Parameter(saved)],
    "keeps and wraps": lambda old, saved: [saved, nn.Parameter(saved)],
}


@pytest.mark.parametrize("way", COPIES_IN)
def test_a_saved_tensor_that_a_helper_copies_from_never_goes_to_the_gpu(resumed_average, way):
    saved, (live,), moves = resumed_average(COPIES_IN[way])
    assert torch.equal(live, saved) and moves == []


@pytest.mark.parametrize("way", KEEPS)
def test_one_that_it_keeps_goes_there_once_its_old_one_is_gone(resumed_average, way):
    saved, held, moves = resumed_average(KEEPS[way])
    for live in held:
        assert torch.equal(live, saved) and live.stride() == saved.stride()
        assert moves == [(live.data_ptr(), True)]


def test_one_that_it_computes_with_goes_there_at_once(resumed_average):
    saved, (live,), moves = resumed_average(lambda old, saved: [saved.to(torch.float64)])
    assert torch.equal(live, saved.double()) and [gone for _, gone in moves] == [False]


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
    train_on("cuda", *(first := on("cuda", 0, **{option: True})), 2)
    save_flat(*first, run)
    train_on("cuda", *first, 3)
    load_flat(*(second := on("cuda", 1, **{option: True})), run)
    train_on("cuda", *second, 3)
    assert state_of(*second) == state_of(*first)


@cuda
@pytest.mark.parametrize(("saved", "live"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices_with_its_ties(run, saved, live):
    train_on(saved, *(first := on(saved, 0)), 2)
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


def test_a_device_that_is_not_threadsafe_is_copied_to_and_from_on_one_thread(run, monkeypatch):
    threads, lend = set(), staging.buffer
    monkeypatch.setattr(staging, "is_remote", lambda tensor: True)
    monkeypatch.setattr(staging, "is_threadsafe", lambda tensor: False)
    monkeypatch.setattr(staging, "synchronize", lambda device: None)
    monkeypatch.setattr(
        staging, "buffer", lambda *a: threads.add(threading.get_ident()) or lend(*a)
    )
    model = nn.Linear(2048, 4096).requires_grad_(False)
    save_flat(model, None, run)
    save_flat(model, None, run)
    load_flat(model, None, run)
    assert threads == {threading.get_ident()}
