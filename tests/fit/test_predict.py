"""will_it_fit against torch's profiler and against real checkpoints.

`python -m tests.fit.test_predict` makes the same comparisons at full size, for docs/fit.md.
"""

import copy
import dataclasses
import random
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import PackedSequence
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from mmweights import save_flat
from mmweights.fit import recurrent, will_it_fit
from tests.forks import call_in_fork
from tests.simdev import simdev
from tests.support import frozen, state_of, tiny_run, train

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def profiled_peak(build, step, batch):
    """The most that the CPU allocator held during a build and two real steps."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        built = build()
        for _ in range(2):
            step(*built, copy.deepcopy(batch))
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return int(np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max())


def update(model, opt, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return loss.item()


def gpt2(checkpointing=False, **changes):
    transformers = pytest.importorskip("transformers")
    settings = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 500, "use_cache": False}
    config = transformers.GPT2Config(**settings | changes, bos_token_id=0, eos_token_id=0)
    kind = transformers.GPT2LMHeadModel

    def build():
        model = kind(config)
        if checkpointing:
            # Older releases of transformers have only the second name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)()
        return model, torch.optim.AdamW(model.parameters())

    return build


def language_step(model, opt, batch_size, length=64, autocast=False):
    tokens = torch.randint(500, (batch_size, length))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(tokens, labels=tokens).loss
    update(model, opt, loss)


def resnet(**changes):
    transformers = pytest.importorskip("transformers")
    settings = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 10}
    config = transformers.ResNetConfig(**settings | changes)
    kind = transformers.ResNetForImageClassification

    def build():
        model = kind(config)
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    return build


def image_step(model, opt, batch_size, side=64):
    images, labels = torch.randn(batch_size, 3, side, side), torch.randint(10, (batch_size,))
    update(model, opt, model(images, labels=labels).loss)


def mlp(width=64, optimizer=torch.optim.AdamW, **options):
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    return model, optimizer(model.parameters(), **options)


def mlp_step(model, opt, batch_size):
    weight = model[0].weight
    inputs = torch.randn(batch_size, weight.shape[1], dtype=weight.dtype)
    update(model, opt, model(inputs).square().mean())


def checked(build, step, batch_size):
    fit = will_it_fit(build, step, batch_size)
    assert fit.peak == pytest.approx(profiled_peak(build, step, batch_size), rel=0.05)
    assert fit.peak == fit.weights + fit.gradients + fit.optimizer + fit.activations
    return fit


@pytest.fixture(scope="module")
def transformer():
    return checked(gpt2(), language_step, 8)


def test_a_transformer_matches_the_profiler(transformer):
    weights = sum(p.nbytes for p in gpt2()()[0].parameters())
    assert transformer.weights == weights
    assert transformer.optimizer == pytest.approx(2 * weights, rel=0.001)


def test_a_resnet_matches_the_profiler():
    checked(resnet(), image_step, 16)


def test_autocast_is_followed(transformer):
    fit = checked(gpt2(), partial(language_step, autocast=True), 8)
    assert fit.activations < 0.9 * transformer.activations


def test_activation_checkpointing_is_followed(transformer):
    fit = checked(gpt2(checkpointing=True), language_step, 8)
    assert fit.activations < 0.7 * transformer.activations


def test_transformers_skips_the_attention_mask_as_it_does_for_real():
    build = gpt2(attn_pdrop=0.0, n_embd=16)
    checked(build, partial(language_step, length=1024), 1)


def test_a_mixture_of_experts_runs():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 500}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    kind = transformers.MixtralForCausalLM

    def build():
        model = kind(config)
        return model, torch.optim.SGD(model.parameters())

    checked(build, language_step, 4)


def test_a_fused_rnn_is_reported_as_too_low():
    def step(model, _, size):
        model(torch.ones(5, size, 8))[0].sum().backward()

    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build has no fused RNN")
    assert "too low" in str(will_it_fit(lambda: (nn.LSTM(8, 8), None), step, 2))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def accelerator(request, monkeypatch):
    """A GPU, or the CPU with its recurrent layers treated like a GPU's."""
    if request.param == "cpu":
        monkeypatch.setattr(recurrent, "has_fake_kernels", lambda device: False)
    return request.param


RECURRENT = {
    "lstm": lambda: nn.LSTM(8, 6, 2, dropout=0.5, batch_first=True),
    "projected": lambda: nn.LSTM(8, 6, 3, proj_size=4, bidirectional=True),
    "gru": lambda: nn.GRU(8, 6, bias=False, bidirectional=True),
    "tanh": lambda: nn.RNN(8, 6),
    "relu": lambda: nn.RNN(8, 6, 2, nonlinearity="relu"),
    "cell": lambda: nn.GRUCell(8, 6),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("form", ["plain", "packed", "checkpointed"])
def test_an_accelerators_rnn_has_the_real_shapes_and_a_caveat(accelerator, kind, form):
    def build():
        model = RECURRENT[kind]().to(accelerator)
        return model, torch.optim.SGD(model.parameters())

    def parts(value):
        return (
            [value]
            if torch.is_tensor(value)
            else [t for v in value if v is not None for t in parts(v)]
        )

    def step(model, opt, size):
        inputs = torch.ones(5, size, 8, device=accelerator)
        if kind == "cell":
            inputs = inputs[0]
        elif form == "packed":
            inputs = PackedSequence(inputs.flatten(0, 1), torch.full((5,), size))
        call = partial(checkpoint, model, use_reentrant=False) if form == "checkpointed" else model
        outputs = parts(call(inputs))
        outputs[0].sum().backward()
        seen.append([(t.shape, t.dtype) for t in (*outputs, *(p.grad for p in model.parameters()))])
        opt.step()

    seen = []
    fit = will_it_fit(build, step, 3)
    step(*build(), 3)  # Also shows that nothing fake was left behind.
    assert seen[0] == seen[-1] and fit.gradients >= fit.weights > 0
    assert fit.device.startswith(accelerator) and "too low: a fused RNN" in str(fit)


def test_an_accelerators_rnn_follows_autocast(accelerator):
    def step(model, _, size):
        with torch.autocast(accelerator, torch.float16):
            assert model(torch.ones(50, size, 8, device=accelerator))[0].dtype is torch.float16

    fit = will_it_fit(lambda: (nn.GRU(8, 64, device=accelerator), None), step, 100)
    assert 1 < fit.activations / (50 * 100 * 64 * 2) < 2


def train_under_a_cap(device, cap):
    """Train at the largest batch; on a GPU, half as much again must run out of memory."""

    def build():
        layers = [nn.Linear(256, 2048), nn.GELU(), nn.Dropout(0.1), nn.Linear(2048, 256)]
        model = nn.Sequential(*layers).to(device)
        return model, torch.optim.AdamW(model.parameters())

    def step(model, opt, size):
        update(model, opt, model(torch.randn(size, 64, 256, device=device)).square().mean())

    size = will_it_fit(build, step, 8, budget=cap).largest_batch
    if device == "cpu":
        assert profiled_peak(build, step, size) <= cap < profiled_peak(build, step, size * 3 // 2)
        return
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(cap / total)
    built = build()
    for _ in range(3):
        step(*built, size)
    with pytest.raises(torch.OutOfMemoryError):
        step(*built, size * 3 // 2)


def test_the_largest_batch_really_fits_on_the_cpu():
    train_under_a_cap("cpu", 48 << 20)


@cuda
def test_the_largest_batch_really_fits_under_a_gpu_memory_cap():
    cap = 256 << 20 if simdev.kind else 3 << 30  # The simulator's kernels are the CPU's.
    call_in_fork(train_under_a_cap, "cuda", cap)  # The cap lasts as long as its process.


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_peak_inside_the_optimizer_matches_the_profiler(options):
    fit = checked(lambda: mlp(512, **options), mlp_step, 1)
    assert fit.gradients == fit.weights == 2 * 513 * 512 * 4


def test_the_worst_sample_is_reported_when_masks_decide_the_shapes():
    def step(model, opt, batch):
        labels = batch.pop("labels")
        hidden = model(batch["inputs"][:, : batch["lengths"].max()])
        wanted = labels[:, : hidden.shape[1]] != -100
        logits = hidden[wanted].repeat(1, 16)
        update(model, opt, cross_entropy(logits, labels[labels != -100]))

    def sample(length, labelled):
        labels = torch.full((8, 200), -100)
        labels[:, :labelled] = 1
        lengths = torch.tensor([length, 3])
        return {"inputs": torch.randn(8, 200, 64), "labels": labels, "lengths": lengths}

    samples = [sample(200, 10), sample(100, 90), sample(50, 50)]
    before = frozen(samples)
    fit = will_it_fit(mlp, step, samples=samples)
    assert (fit.worst_sample, fit.caveats) == (1, ())
    assert fit.peak == pytest.approx(profiled_peak(mlp, step, samples[1]), rel=0.05)
    assert frozen(samples) == before


def test_a_mask_from_the_model_is_taken_to_select_everything():
    def step(model, opt, size, threshold=0.0):
        outputs = model(torch.randn(size, 64))
        update(model, opt, outputs[outputs[:, 0] > threshold].repeat(1, 16).square().mean())

    fit = will_it_fit(mlp, step, 512)
    everything = profiled_peak(mlp, lambda *args: step(*args, threshold=-1e9), 512)
    assert fit.peak == pytest.approx(everything, rel=0.05)
    assert "select everything" in str(fit)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's units of resident memory")
def test_a_model_far_larger_than_memory_allocates_nothing():
    import resource

    will_it_fit(mlp, mlp_step, 1)  # For the imports.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fit = will_it_fit(lambda: mlp(2**20), mlp_step, 2**20)
    assert fit.weights == 2 * (2**40 + 2**20) * 4 and fit.checkpoint > 3 * fit.weights
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 << 10


@pytest.mark.parametrize("start", [1, 100_000])
def test_the_largest_batch_fits_and_the_next_does_not(start):
    fit = will_it_fit(mlp, mlp_step, start, budget=10e6, reserve=0.2)
    assert fit.reserve == 2e6 and fit.fits is bool(fit) is (start == 1)
    peaks = [will_it_fit(mlp, mlp_step, fit.largest_batch + more).peak for more in (0, 1)]
    assert peaks[0] <= 8e6 < peaks[1]


def test_samples_can_be_made_for_each_batch_size():
    def samples(size):
        return [torch.ones(size, length, 64) for length in (5, 20)]

    def step(model, opt, batch):
        update(model, opt, model(batch).sum())

    size = will_it_fit(mlp, step, 4, samples=samples, budget=2e6, reserve=0).largest_batch
    peaks = [will_it_fit(mlp, step, samples=samples(n)[1:]).peak for n in (size, size + 1)]
    assert peaks[0] <= 2e6 < peaks[1]


def test_no_batch_fits_when_the_weights_do_not():
    def step(model, opt, size):
        update(model, opt, model(torch.randint(11, (size,))).sum())

    assert will_it_fit(tiny_run, step, 8, budget=100).largest_batch == 0


def disk_use(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_checkpoint_and_disk_match_a_real_run_with_ties_and_extras(run):
    def build():
        model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 4000))
        model[1].weight = model[0].weight
        model.register_buffer("unsaved", torch.zeros(100_000), persistent=False)
        return model, torch.optim.AdamW(model.parameters()), {"ema": copy.deepcopy(model)}

    def step(model, opt, extra, size):
        update(model, opt, model(torch.randint(4000, (size,))).mean())

    fit = will_it_fit(build, step, 2, keep=2, path=run)
    assert fit.fits and not run.exists()
    model, opt, extra = build()
    sizes = []
    for number in range(1, 6):
        step(model, opt, extra, 2)
        extra["ema"].load_state_dict(model.state_dict())
        saved = save_flat(model, opt, run, extra=extra, keep=2, metric=number)
        sizes.append(disk_use(run))
    assert disk_use(saved.path) <= fit.checkpoint <= 1.01 * disk_use(saved.path)
    assert fit.disk == 4 * fit.checkpoint and max(sizes) <= fit.disk


def test_a_disk_that_is_too_small_does_not_fit(run):
    fit = will_it_fit(lambda: mlp(2**24), mlp_step, 1, path=run / "deeper")
    assert not fit and "does not fit" in str(fit)


def test_logging_checks_scaling_and_scheduling_work():
    log = []

    def build():
        model, opt = mlp()
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)
        return model, opt, {"scaler": torch.amp.GradScaler("cpu"), "schedule": schedule}

    def step(model, opt, extra, size):
        outputs = model(torch.from_numpy(np.ones((size, 64), np.float32)))
        loss = outputs.mean()
        assert torch.isfinite(loss) and not loss.isnan() and outputs.isfinite().all()
        extra["scaler"].scale(loss).backward()
        extra["scaler"].unscale_(opt)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        extra["scaler"].step(opt)
        extra["scaler"].update()
        extra["schedule"].step()
        guesses = outputs.argmax(1)
        log.append((f"{loss:.1f}", float(norm), guesses.cpu().numpy().shape, len(guesses.tolist())))

    fit = will_it_fit(build, step, 4)
    assert fit.optimizer >= 2 * fit.weights
    assert log[-1][0] == "1.0" and log[-1][2:] == ((4,), 4)


def test_models_can_be_cast_copied_and_compiled():
    def build():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        rates = torch.linspace(0, 0.5, 3).tolist()
        assert rates == [0, 0.25, 0.5]
        model = nn.TransformerEncoder(layer, 2).to(torch.bfloat16)
        return torch.compile(model, backend="eager"), torch.optim.SGD(model.parameters())

    def step(model, opt, size):
        update(model, opt, model(torch.ones(size, 5, 16, dtype=torch.bfloat16)).sum())

    assert will_it_fit(build, step, 2).weights == sum(p.nbytes for p in build()[0].parameters())


def test_several_models_and_inference_alone():
    def build():
        return {"first": mlp()[0], "second": mlp()[0]}, None

    def step(models, _, size):
        with torch.inference_mode():
            models["second"](models["first"](torch.ones(size, 64)))

    fit = checked(build, step, 1024)
    assert (fit.weights, fit.gradients, fit.optimizer) == (4 * 65 * 64 * 4, 0, 0)


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_state_is_untouched(fails):
    generator, total = torch.Generator().manual_seed(1), torch.zeros(3)

    def step(model, opt, size):
        random.random(), np.random.rand(), torch.rand(3, generator=generator)
        total.add_(1)
        train(model, opt)
        torch.set_grad_enabled(True)
        if fails:
            raise KeyError("the user's own")

    def state():
        torch_states = torch.get_rng_state(), generator.get_state()
        return frozen([random.getstate(), np.random.get_state(), torch_states, total])

    before = state()
    with torch.no_grad():
        if fails:
            with pytest.raises(KeyError, match="the user's own"):
                will_it_fit(tiny_run, step, 1)
        else:
            will_it_fit(tiny_run, step, 1)
        assert not torch.is_grad_enabled()
    assert state() == before and type(torch.ones(1)) is torch.Tensor


def test_a_real_model_is_refused_and_left_alone():
    model, opt = mlp()
    before = state_of(model, opt)
    with pytest.raises(ValueError, match="must make a new model"):
        will_it_fit(lambda: (model, opt), mlp_step, 1)
    with pytest.raises(ValueError, match="made inside build"):
        will_it_fit(mlp, lambda _, __, size: mlp_step(model, opt, size), 1)
    assert state_of(model, opt) == before and model[0].weight.grad is None


def test_the_report_reads_well_and_is_frozen():
    fit = will_it_fit(lambda: mlp(1024), mlp_step, 1, budget=2**30, keep=2, keep_best=0)
    lines = [" ".join(line.split()) for line in str(fit).splitlines()]
    assert "weights 8.0 MiB" in lines and "Disk 72.1 MiB for 3 checkpoints" in lines
    assert "Budget 1.0 GiB less a reserve of 102.4 MiB: fits" in lines
    assert f"Largest batch {fit.largest_batch:,}" in lines
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.peak = 0
    with pytest.raises(ValueError, match="needs a budget"):
        bool(dataclasses.replace(fit, budget=None))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"build": nn.ReLU()}, TypeError, "build must be a function"),
        ({"build": lambda: mlp()[0]}, TypeError, r"must return \(model, opt\)"),
        ({"build": lambda: mlp()[::-1]}, TypeError, "model must be an nn.Module"),
        ({"build": lambda: (*mlp(), 1)}, TypeError, "extra must be a dict"),
        ({"build": lambda: (nn.LazyLinear(1), None)}, ValueError, "lazy modules"),
        ({"step": None}, TypeError, "step must be a function"),
        ({"step": lambda *_: None}, ValueError, r"never called AdamW.step\(\)"),
        ({"step": lambda m, *_: m[0].bias.unique()}, ValueError, "cannot tell the shape"),
        ({"batch_size": None}, TypeError, "batch_size must be an integer"),
        ({"batch_size": 0}, ValueError, "batch_size must be from 1"),
        ({"samples": [1]}, ValueError, "samples must be a function"),
        ({"samples": lambda _: []}, ValueError, "no batches"),
        ({"samples": torch.ones}, TypeError, "a list of batches"),
        ({"budget": "24GB"}, TypeError, "budget must be a number"),
        ({"budget": float("nan")}, ValueError, "budget must be at least"),
        ({"reserve": 10}, ValueError, "reserve must be at least 0 and below 1"),
        ({"keep": None}, TypeError, "keep must be an integer"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        will_it_fit(**{"build": mlp, "step": mlp_step, "batch_size": 2, **changes})


def compare_at_full_size():
    small = {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}
    fifty = {"embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3]}
    text = partial(language_step, length=256)
    for name, build, step, size in [
        ("GPT-2", gpt2(**small), text, 2),
        ("GPT-2, activation checkpointing", gpt2(checkpointing=True, **small), text, 2),
        ("ResNet-50", resnet(**fifty), partial(image_step, side=224), 8),
        ("Two-layer GPT-2, autocast", gpt2(), partial(language_step, autocast=True), 8),
    ]:
        fit, peak = will_it_fit(build, step, size), profiled_peak(build, step, size)
        built = build()
        step(*built, 1)
        with tempfile.TemporaryDirectory() as run:
            saved = disk_use(save_flat(*built, run).path)
        del built
        print(f"| {name} | {fit.peak:,} | {peak:,} | {fit.checkpoint:,} | {saved:,} |", flush=True)


if __name__ == "__main__":
    compare_at_full_size()


def test_fused_attention_and_lbfgs_are_reported_as_too_low():
    def encoder():
        return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), None

    def linear():
        model = nn.Linear(8, 1)
        return model, torch.optim.LBFGS(model.parameters(), max_iter=2)

    def step(model, opt, size):
        def closure():
            opt.zero_grad()
            loss = model(torch.ones(size, 8)).sum()
            loss.backward()
            return loss

        opt.step(closure)

    infer = torch.no_grad()(lambda model, _, size: model(torch.ones(size, 5, 8)))
    assert "too low: torch's fused attention" in str(will_it_fit(encoder, infer, 2))
    assert "too low: LBFGS" in str(will_it_fit(linear, step, 2))
