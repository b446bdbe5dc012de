import copy
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

from mmweights import CheckpointWarning, load_flat, save_flat
from tests.state.resuming import assert_exact, refused
from tests.support import frozen, state_of, tiny_model, tiny_run, train

SETTINGS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"amsgrad": True},
    "Adamax": {},
    "AdamW": {},
    "ASGD": {"t0": 1},
    "LBFGS": {"max_iter": 2, "history_size": 3, "line_search_fn": "strong_wolfe"},
    "Muon": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "SparseAdam": {},
}
MATRIX = [
    *((name, None) for name in SETTINGS),
    *((name, "foreach") for name in SETTINGS if name not in ("LBFGS", "Muon", "SparseAdam")),
    *((name, "fused") for name in ("Adagrad", "Adam", "AdamW", "SGD")),
]


def step(model, opt, extra=None):
    first = next(model.parameters())
    embeds = isinstance(model[0], nn.Embedding)
    batch = torch.randint(6, (5,)) if embeds else torch.randn(5, first.shape[1]).to(first)

    def closure():
        opt.zero_grad()
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        return loss

    return opt.step(closure)


def layers(*names):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))


def test_the_matrix_has_every_optimizer_of_torch():
    found = {n for n, c in vars(optim).items() if isinstance(c, type)} - {"Optimizer"}
    assert found <= set(SETTINGS)


@pytest.mark.parametrize("warm", [0, 2], ids=["fresh", "warm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("name", "option"), MATRIX)
def test_every_optimizer_continues_bit_for_bit(run, name, option, dtype, warm):
    if not hasattr(optim, name):
        pytest.skip(f"this torch has no {name}")
    # From 16 elements on, torch 2.13's fused SGD gives another result on each bf16 run.
    side = 3 if (name, option, dtype) == ("SGD", "fused", torch.bfloat16) else 4

    def build(seed):
        torch.manual_seed(seed)
        if name == "SparseAdam":
            model = nn.Sequential(nn.Embedding(6, 4, sparse=True))
        else:
            model = nn.Sequential(*(nn.Linear(side, side, bias=name != "Muon") for _ in range(2)))
        groups = [{"params": list(layer.to(dtype).parameters())} for layer in model]
        groups[-1]["lr"] = 0.02 + seed / 100
        given = model.parameters() if name == "LBFGS" else groups
        options = {**SETTINGS[name], **({option: True} if option else {})}
        return model, getattr(optim, name)(given, lr=0.01, **options), {}

    assert_exact(run, build, step, warm=warm)


def test_a_checkpoint_from_before_the_first_step_is_exact(run):
    assert_exact(run, lambda seed: (*tiny_run(seed), {}), lambda m, o, _: train(m, o), 0, warm=2)


def test_a_warm_optimizer_keeps_its_tensors(run):
    save_flat(*tiny_run(0, 2), run)
    model, opt = tiny_run(1, 1)
    before = [t.data_ptr() for own in opt.state.values() for t in own.values()]
    load_flat(model, opt, run)
    assert [t.data_ptr() for own in opt.state.values() for t in own.values()] == before


def test_moments_follow_their_names_when_layers_are_declared_in_another_order(run):
    model, other = layers("a", "b"), layers("b", "a")
    opt, fresh = optim.Adam(model.parameters()), optim.Adam(other.parameters())
    step(model, opt)
    save_flat(model, opt, run)
    load_flat(other, fresh, run)
    for name, parameter in model.named_parameters():
        assert frozen(fresh.state[other.get_parameter(name)]) == frozen(opt.state[parameter])


def test_lbfgs_refuses_another_order_as_its_history_is_flat(run):
    model, other = layers("a", "b"), layers("b", "a")
    opt, fresh = optim.LBFGS(model.parameters(), max_iter=2), optim.LBFGS(other.parameters())
    step(model, opt)
    save_flat(model, opt, run)
    with refused("same order", other, fresh):
        load_flat(other, fresh, run)


@pytest.mark.parametrize("warm", [False, True])
def test_a_branch_with_no_gradient_has_no_state_after_loading(run, warm):
    model, other = layers("a", "b"), layers("a", "b")
    opt, fresh = optim.Adam(model.parameters()), optim.Adam(other.parameters())
    step(model[:1], opt)
    save_flat(model, opt, run)
    if warm:
        step(other, fresh)
    load_flat(other, fresh, run)
    assert other.b.weight not in fresh.state
    assert state_of(fresh) == state_of(opt)


class Mixed(optim.Optimizer):
    """Keeps what third-party optimizers keep, all of which torch's own load would spoil."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "schedule": ("linear", 3)})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            own = self.state[p]
            if not own:
                own.update(master=p.float(), codes=torch.zeros_like(p, dtype=torch.uint8))
                own.update(count=torch.tensor(2**40), mode="sign", array=np.zeros(2))
                own.update(factors=[torch.ones(3), None], nested={"sum": torch.zeros(2)})
            own["master"] -= 1e-3 * p.grad.float()
            for counter in (own["codes"], own["count"], own["array"], own["nested"]["sum"]):
                counter += 101
            own["factors"][0] *= 1.001
            p.copy_(own["master"])
        return loss


class Wrapping(optim.Optimizer):
    """Passes everything on, and like most such wrappers never calls Optimizer.__init__."""

    state = property(lambda self: self._base.state)
    param_groups = property(lambda self: self._base.param_groups)

    def __init__(self, params):
        self._base = Mixed(params)
        self.step, self.zero_grad = self._base.step, self._base.zero_grad
        self.state_dict, self.load_state_dict = self._base.state_dict, self._base.load_state_dict


@pytest.mark.parametrize("warm", [0, 1])
@pytest.mark.parametrize("kind", [Mixed, Wrapping])
def test_state_of_any_dtype_or_type_survives_beside_bf16_weights(run, kind, warm):
    def build(seed):
        torch.manual_seed(seed)
        model = layers("a").bfloat16()
        return model, kind(model.parameters()), {}

    assert_exact(run, build, step, warm=warm)


def test_sparse_momentum_is_exact(run):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(6, 4, sparse=True))
        return model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9), {}

    assert_exact(run, build, step, warm=1)


def convolution(seed, layout):
    torch.manual_seed(seed)
    model = nn.Conv2d(3, 4, 3).to(memory_format=layout)
    return model, optim.AdamW(model.parameters(), fused=True), {}


def convolve(model, opt, extra):
    opt.zero_grad()
    model(torch.randn(2, 3, 5, 5)).square().mean().backward()
    opt.step()


def test_fused_adamw_with_channels_last_weights_is_exact(run):
    assert_exact(run, partial(convolution, layout=torch.channels_last), convolve)


@pytest.mark.parametrize("order", [1, -1])
def test_moments_take_the_strides_of_the_live_parameter(run, order):
    saved, live = [torch.channels_last, torch.contiguous_format][::order]
    model, opt, _ = convolution(0, saved)
    convolve(model, opt, {})
    save_flat(model, opt, run)
    other, fresh, _ = convolution(1, live)
    load_flat(other, fresh, run)
    assert other.weight.is_contiguous(memory_format=live)
    assert fresh.state[other.weight]["exp_avg"].stride() == other.weight.stride()
    assert state_of(other, fresh) == state_of(model, opt)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.SGD(m.parameters()), "saved Adam, given SGD"),
        (lambda m: optim.Adam(m.parameters()), "saved 2 parameter groups, given 1"),
        (
            lambda m: optim.Adam([{"params": layer.parameters()} for layer in (m.b, m.a)]),
            "b.weight: saved in group 1, given in group 0",
        ),
        (
            lambda m: optim.Adam([{"params": [layer.weight]} for layer in m]),
            "optimizer.a.bias: saved, but there is nothing",
        ),
    ],
)
def test_another_optimizer_is_refused_with_the_difference(run, make, message):
    model, other = layers("a", "b"), layers("a", "b")
    opt, wrong = optim.Adam([{"params": layer.parameters()} for layer in model]), make(other)
    step(model, opt)
    step(other, wrong)
    save_flat(model, opt, run)
    with refused(message, other, wrong):
        load_flat(other, wrong, run)


def test_a_tensor_outside_the_model_is_restored_with_its_state(run):
    def build(seed):
        model, temperature = tiny_model(seed), torch.tensor(1.0 + seed, requires_grad=True)
        return model, optim.Adam([temperature, *model.parameters()], lr=0.1), {}

    def scaled(model, opt, extra):
        temperature = opt.param_groups[0]["params"][0]
        opt.zero_grad()
        (model(torch.randint(11, (6,))) / temperature).square().mean().backward()
        opt.step()
        return temperature

    assert_exact(run, build, scaled)


@pytest.mark.parametrize("form", [list, lambda pair: dict(zip("gd", pair))], ids=["list", "dict"])
def test_several_models_and_optimizers_are_restored_together(run, form):
    (g, g_opt), (d, d_opt) = tiny_run(0, 2), tiny_run(1, 3)
    save_flat(form([g, d]), form([g_opt, d_opt]), run)
    (g2, g_opt2), (d2, d_opt2) = tiny_run(2), tiny_run(3)
    load_flat(form([g2, d2]), form([g_opt2, d_opt2]), run)
    assert state_of(g2, d2, g_opt2, d_opt2) == state_of(g, d, g_opt, d_opt)


def test_a_tensor_learning_rate_stays_the_same_object(run):
    model = layers("a")
    save_flat(model, optim.Adam(model.parameters(), lr=torch.tensor(0.5)), run)
    lr = torch.tensor(0.1)
    opt = optim.Adam(model.parameters(), lr=lr)
    load_flat(model, opt, run)
    assert opt.param_groups[0]["lr"] is lr
    assert lr == 0.5


def test_hooks_and_migrations_see_the_real_state(run):
    seen = []

    class Migrating(optim.Adam):
        def __setstate__(self, fields):
            super().__setstate__(fields)
            seen.append(frozen(next(iter(self.state.values()))))

    model = layers("a").bfloat16()
    opt, fresh = Migrating(model.parameters()), Migrating(model.parameters())
    step(model, opt)
    opt.state[model.a.weight]["master"] = model.a.weight.detach().float()
    save_flat(model, opt, run)
    fresh.register_load_state_dict_pre_hook(lambda _, s: seen.append(frozen(s["state"][0])))
    fresh.register_load_state_dict_post_hook(lambda o: seen.append(frozen(o.state[model.a.weight])))
    load_flat(model, fresh, run)
    assert seen == [frozen(opt.state[model.a.weight])] * 3
    assert state_of(copy.deepcopy(fresh)) == state_of(opt)


def test_moments_follow_their_weights_into_another_precision(run):
    model, other = layers("a"), layers("a").double()
    opt, fresh = optim.NAdam(model.parameters()), optim.NAdam(other.parameters())
    step(model, opt)
    save_flat(model, opt, run)
    with pytest.warns(CheckpointWarning, match="not exact"):
        load_flat(other, fresh, run)
    own = fresh.state[other.a.weight]
    assert frozen(own["exp_avg"]) == frozen(opt.state[model.a.weight]["exp_avg"].double())
    assert own["step"].dtype == own["mu_product"].dtype == torch.float32


@pytest.mark.parametrize("hooked", [False, True])
def test_a_resized_head_starts_with_no_moments(run, hooked):
    model, other = layers("a", "b"), layers("a", "b")
    other.b = nn.Linear(4, 2)
    if hooked:
        other.register_load_state_dict_pre_hook(lambda *args: None)
    opt, fresh = optim.Adam(model.parameters()), optim.Adam(other.parameters())
    step(model, opt)
    save_flat(model, opt, run)
    assert load_flat(other, fresh, run, strict=False).missing == ["b.weight", "b.bias"]
    assert set(fresh.state) == set(other.a.parameters())
    step(other, fresh)


def test_a_tensor_that_all_parameters_share_stays_shared(run):
    model = nn.Linear(2, 2)
    opt, count = optim.SGD(model.parameters()), torch.tensor(3.0)
    for parameter in model.parameters():
        opt.state[parameter]["count"] = count
    save_flat(model, opt, run)
    opt = optim.SGD(model.parameters())
    load_flat(model, opt, run)
    assert opt.state[model.weight]["count"] is opt.state[model.bias]["count"]
    assert opt.state[model.bias]["count"] == 3


def test_groups_that_share_a_tensor_lr_get_their_own_saved_ones(run):
    def build():
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        return optim.Adam(groups, lr=torch.tensor(0.25))

    model = nn.Linear(2, 2)
    opt = build()
    opt.param_groups[1]["lr"] = torch.tensor(0.5)
    save_flat(model, opt, run)
    opt = build()
    load_flat(model, opt, run)
    assert [group["lr"] for group in opt.param_groups] == [0.25, 0.5]


def test_named_parameters_outside_the_model_follow_their_names(run):
    def build(**values):
        outside = {name: nn.Parameter(torch.tensor(value)) for name, value in values.items()}
        return optim.Adam([*model.named_parameters(), *outside.items()]), outside

    model = nn.Linear(2, 2)
    save_flat(model, build(scale=1.0, shift=-10.0)[0], run)
    opt, outside = build(shift=0.0, scale=0.0)
    load_flat(model, opt, run)
    assert outside == {"scale": 1, "shift": -10}


def test_dropping_a_name_drops_its_optimizer_state(run):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    opt = optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    opt.step()
    save_flat(model, opt, run)
    body = nn.Sequential(nn.Linear(2, 2))
    new = optim.Adam(body.parameters())
    assert load_flat(body, new, run, rename={"1.": None}).step == 1
    assert frozen(new.state[body[0].weight]) == frozen(opt.state[model[0].weight])
