"""Exact resumes on a device. What also means something on the CPU runs there too."""

import copy
import gc
import os
import signal
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mmweights import CheckpointWarning, load_flat, open_flat, save_flat
from tests.forks import call_in_fork
from tests.ranks.launch import LOOPBACK, launch
from tests.simdev import simdev
from tests.state.resuming import assert_exact
from tests.support import bits, frozen, state_of, steps_in

MIB = 1 << 20
OVERLAP = {"blocking": False, "overlap": True}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
savings = pytest.mark.parametrize("saving", [{}, OVERLAP], ids=["blocking", "overlapped"])


def mlp(device, seed, optimizer="AdamW", width=32, **options):
    torch.manual_seed(seed)
    layers = [nn.Linear(width, width), nn.Dropout(0.2), nn.Tanh(), nn.Linear(width, width)]
    model = nn.Sequential(*layers).to(device)
    return model, getattr(torch.optim, optimizer)(model.parameters(), **{"lr": 0.01, **options}), {}


def loss_of(model, device=None):
    weight = model[0].weight
    return model(torch.randn(4, weight.shape[1], device=device or weight.device)).square().mean()


def step(model, opt, extra):
    loss_of(model).backward()
    extra.get("update", opt.step)()
    opt.zero_grad()


def form_of(opt):
    """What equal values do not show: where the state lives, and which kernels will run."""
    places = [{key: getattr(v, "device", None) for key, v in s.items()} for s in opt.state.values()]
    return places, [opt.param_groups[0].get(key) for key in ("capturable", "foreach", "fused")]


def holding(tensor):
    module = nn.Module()
    module.register_buffer("value", tensor)
    return module


@savings
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_resumes_with_its_scale_and_its_skipped_steps(run, device, fused, saving):
    def build(seed):
        scaler = torch.amp.GradScaler(device, init_scale=2.0**27, growth_interval=3)
        return *mlp(device, seed, fused=fused)[:2], {"scaler": scaler}

    def scaled_step(model, opt, extra):
        with torch.autocast(device, torch.float16):
            loss = loss_of(model)
        extra["scaler"].scale(loss).backward()
        extra["scaler"].step(opt)
        extra["scaler"].update()
        opt.zero_grad()
        return loss, extra["scaler"].get_scale()

    model, opt, _ = assert_exact(run, build, scaled_step, before=12, after=8, **saving)
    assert 0 < opt.state[model[0].weight]["step"] < 20


CAPTURABLE = ["Adadelta", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
OPTIMIZERS = [
    *((name, {}) for name in [*CAPTURABLE, "Adafactor", "Adagrad"]),
    *((name, {"foreach": False}) for name in CAPTURABLE),
    *((name, {"capturable": True}) for name in CAPTURABLE),
    *((name, {"fused": True}) for name in ("Adam", "AdamW")),
    *(("SGD", {"momentum": 0.9, "fused": fused}) for fused in (False, True)),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizer_state_returns_to_its_device(run, device, name, options):
    if device == "cpu" and options.keys() & {"capturable", "foreach"}:
        pytest.skip("only differs on a GPU")

    def formed_step(*built):
        before = form_of(built[1])
        step(*built)
        return before

    assert_exact(run, lambda seed: mlp(device, seed, name, **options), formed_step)


@cuda
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@savings
def test_a_compiled_optimizer_stays_capturable(run, backend, saving):
    updates = {}

    def compiled_step(model, opt, _):
        if opt not in updates:
            torch.compiler.reset()
            updates[opt] = torch.compile(lambda: opt.step(), backend=backend)
        step(model, opt, {"update": updates[opt]})
        return form_of(opt)

    assert_exact(run, lambda seed: mlp("cuda", seed), compiled_step, **saving)


@cuda
def test_a_captured_graph_goes_on_from_what_is_loaded(run):
    rate = torch.tensor(0.01, device="cuda")
    model, opt, _ = built = mlp("cuda", 0, lr=rate, capturable=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # Torch asks for a warm-up off the default stream.
        for _ in range(3):
            step(*built)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_of(model).backward()
        opt.step()

    def replayed():
        for _ in range(2):
            graph.replay()
        return state_of(model, opt)

    saved = replayed()
    save_flat(model, opt, run)
    expected = replayed()
    rate.mul_(10)
    load_flat(model, opt, run)
    assert replayed() == expected != saved


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_rnn_layers_is_exact_or_warned_of(run, device, kind, dropout):
    def build(seed):
        torch.manual_seed(seed)
        model = kind(8, 8, 2, dropout=dropout).to(device)
        return model, torch.optim.AdamW(model.parameters())

    def trained(model, opt):
        for _ in range(2):
            model(torch.randn(5, 3, 8, device=device))[0].square().mean().backward()
            opt.step()
            opt.zero_grad()
        return state_of(model, opt)

    saved = trained(*(first := build(0)))
    save_flat(*first, run)
    expected, second = trained(*first), build(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        load_flat(*second, run)
    said = [str(warning.message) for warning in caught if warning.category is CheckpointWarning]
    assert state_of(*second) == saved
    if said:
        assert device == "cuda" and dropout and "cuDNN" in said[0]
    else:
        assert trained(*second) == expected


@pytest.fixture
def mesh(device, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, LOOPBACK["GLOO_SOCKET_IFNAME"])
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@savings
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2_resumes_on_one_rank(run, device, mesh, offload, saving):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    def build(seed):
        model = mlp(device, seed)[0]
        policy = CPUOffloadPolicy(pin_memory=device == "cuda") if offload else OffloadPolicy()
        for part in (model[0], model):
            fully_shard(part, mesh=mesh, offload_policy=policy)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def trained(model, opt):
        for _ in range(2):
            loss_of(model, device).backward()
            opt.step()
            opt.zero_grad()
        moments = [
            opt.state[p][key] for p in model.parameters() for key in ("exp_avg", "exp_avg_sq")
        ]
        return [(t.device, bits(t.to_local())) for t in (*model.parameters(), *moments)]

    trained(*(first := build(0)))
    saved = save_flat(*first, run, **saving)
    expected, second = trained(*first), build(1)
    saved.wait()
    load_flat(*second, run)
    assert trained(*second) == expected


def resume_as_a_replica(rank, run, device):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
    group = dist.new_group(backend="nccl" if device == "cuda" else "gloo")
    step(*(built := mlp(device, 0)))
    torch.manual_seed(rank)
    save_flat(*built[:2], run, group=group, **OVERLAP)
    step(*built)
    load_flat(*(other := mlp(device, 1))[:2], run, group=group)
    step(*other)
    return state_of(*built[:2]), state_of(*other[:2])


def test_two_ranks_resume_with_no_collective_of_the_devices_own(run, device):
    """NCCL would refuse one, as these ranks share a GPU."""
    (first, first_resumed), (second, second_resumed) = launch(2, resume_as_a_replica, run, device)
    assert first_resumed == first != second == second_resumed


@savings
@pytest.mark.parametrize("default", ["device", "meta"])
def test_the_default_device_and_inference_mode_make_no_difference(run, device, default, saving):
    step(*(built := mlp(device, 0)))
    other, generator = mlp(device, 1)[:2], torch.Generator(device)
    with torch.device(device if default == "device" else default):
        with torch.inference_mode():
            save_flat(*built[:2], run, extra={"noise": generator}, **saving).wait()
        expected = torch.rand(3, generator=generator, device=device)
        load_flat(*other, run, extra={"noise": generator})
    assert torch.equal(torch.rand(3, generator=generator, device=device), expected)
    assert (state_of(*other), form_of(other[1])) == (state_of(*built[:2]), form_of(built[1]))


@cuda
@pytest.mark.parametrize("saving", [{}, {"blocking": False}, OVERLAP], ids=str)
@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_host_tensor_that_the_gpu_is_filling_is_saved_full(run, saving, is_parameter):
    host, source = torch.zeros(MIB, pin_memory=True), torch.full((MIB,), 7.0, device="cuda")
    model = nn.ParameterDict({"value": nn.Parameter(host)}) if is_parameter else holding(host)
    save_flat(model, None, run, **saving).wait()  # A first save is slow enough to hide the fault.
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    host.copy_(source, non_blocking=True)
    save_flat(model, None, run, **saving).wait()
    assert open_flat(run)["value"].eq(7).all()


def reserve_little(run, strided, saving):
    weight = torch.randn(8192, 16384, device="cuda")
    model = nn.ParameterList([weight[:, ::2] if strided else weight])
    opt, before = torch.optim.SGD(model.parameters()), frozen(model[0])
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    save_flat(model, opt, run, **saving).wait()
    weight.zero_()
    load_flat(model, opt, run)
    assert torch.cuda.max_memory_reserved() - reserved <= 64 * MIB
    assert frozen(model[0]) == before


@cuda
@pytest.mark.parametrize(("strided", "saving"), [(True, {}), (True, OVERLAP), (False, OVERLAP)])
def test_at_most_64_mib_are_reserved_on_the_device(run, strided, saving):
    call_in_fork(reserve_little, str(run), strided, saving)  # No earlier save's memory to use.


def resume_in_a_fork(run, device):
    step(*(built := mlp(device, 0)))
    save_flat(*built[:2], run)
    expected = state_of(*built[:2])
    if (child := os.fork()) == 0:
        model, opt, _ = mlp("cpu", 1)
        load_flat(model, opt, run)
        os._exit(state_of(model, opt) != expected)
    assert os.waitpid(child, 0)[1] == 0


@cuda
def test_a_gpu_run_resumes_on_the_cpu_in_a_forked_child(run):
    call_in_fork(resume_in_a_fork, str(run), "cuda")


class Average:
    """A moving average of the weights, with the usual ways to load one."""

    def __init__(self, model, way):
        self.way, self.shadow = way, [p.detach().clone() for p in model.parameters()]

    def update(self, model):
        for kept, parameter in zip(self.shadow, model.parameters()):
            kept.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        return {"shadow": [kept.detach() for kept in self.shadow]}

    def load_state_dict(self, state):
        if self.way == "keeps":
            self.shadow = state["shadow"]
        elif self.way == "copies":
            for kept, given in zip(self.shadow, state["shadow"]):
                kept.copy_(given)
        elif self.way == "moves":
            self.shadow = [t.to(self.shadow[0].device) for t in state["shadow"]]
        elif self.way == "wraps":
            self.shadow = [nn.Parameter(t, requires_grad=False) for t in state["shadow"]]
        else:
            self.shadow = copy.deepcopy(state)["shadow"]


@pytest.mark.parametrize("way", [None, "keeps", "copies", "moves", "wraps", "deep-copies"])
def test_a_resumed_run_needs_no_more_gpu_memory_than_a_fresh_one(run, device, way):
    def peak_and_state(resume):
        if device == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        width = 8 if device == "cpu" else 3072 if simdev.kind else 6144
        model, opt, extra = mlp(device, resume, width=width, fused=True)
        # Or the gradients would be as large as a second average, and hide one.
        model[0].requires_grad_(False)
        if way:
            extra["average"] = Average(model, way)
        for number in range(load_flat(model, opt, run, extra=extra).step if resume else 0, 3):
            step(model, opt, extra)
            for average in extra.values():
                average.update(model)
            if number == 1 and not resume:
                save_flat(model, opt, run, step=2, extra=extra)
        peak = torch.cuda.max_memory_allocated() - before
        return peak, state_of(model, opt, *extra.values())

    step(*mlp(device, 0))  # The first matrix product takes a workspace, and keeps it.
    (fresh, expected), (resumed, found) = peak_and_state(False), peak_and_state(True)
    assert found == expected
    if device == "cuda":
        assert resumed <= fresh + 8 * MIB  # The allocator may round each block up by 1 MiB.


@pytest.mark.parametrize("place", ["disk", "/dev/shm"])
def test_overlapped_saves_over_reused_files_hold_the_state_at_the_call(tmp_path, device, place):
    if place != "disk" and not os.access(place, os.W_OK):
        pytest.skip(f"needs {place}")
    width = 2304 if device == "cuda" else 128  # On a GPU, a tensor takes more than one copy.
    model, opt, _ = built = mlp(device, 0, width=width, fused=True)
    model.append(nn.BatchNorm1d(width, affine=False, device=device))
    other, fresh = copy.deepcopy((model, opt))
    with tempfile.TemporaryDirectory(dir=tmp_path if place == "disk" else place) as run:
        step(*built)
        for number in range(1, 6):
            expected = state_of(model, opt)
            saved = save_flat(model, opt, run, keep=1, **OVERLAP)
            step(*built)
            saved.wait()
            load_flat(other, fresh, run, rng=False)
            assert steps_in(run) == [number] and state_of(other, fresh) == expected


def train_gpt2(run, device, seed, killed_at=None):
    """Save beside two of the steps, and return the first step and a digest of the last state."""
    import xxhash
    from transformers import GPT2Config, GPT2LMHeadModel

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(seed)
    # The simulator's kernels are the CPU's, so it gets a model of a few windows.
    sizes = {"n_layer": 2, "n_embd": 48} if simdev.kind else {"n_layer": 6}
    model = GPT2LMHeadModel(GPT2Config(**sizes, attn_implementation="eager")).to(device)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    start, digest = load_flat(model, opt, run, missing_ok=True).step, xxhash.xxh3_64()
    for number in range(start + 1, 7):
        tokens = torch.randint(50_000, (2, 4 if simdev.kind else 128), device=device)
        logits = model(tokens).logits[:, :-1].flatten(0, 1)
        nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        if number == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        opt.step()
        opt.zero_grad()
        if number in (2, 4):
            save_flat(model, opt, run, step=number, keep=1, **OVERLAP)
    for parameter in model.parameters():
        for tensor in (parameter, *(value for _, value in sorted(opt.state[parameter].items()))):
            digest.update(bits(tensor))
    return start, digest.hexdigest()


@cuda
def test_a_killed_gpt2_that_saves_with_overlap_ends_where_an_unbroken_one_does(run):
    pytest.importorskip("transformers")
    _, expected = call_in_fork(train_gpt2, f"{run}-unbroken", "cuda", 0).result
    killed = call_in_fork(train_gpt2, str(run), "cuda", 0, 5, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    start, found = call_in_fork(train_gpt2, str(run), "cuda", 1).result
    assert start in (2, 4) and found == expected
