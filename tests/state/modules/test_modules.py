import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations, parametrize, prune

from mmweights import CheckpointError, load_flat, save_flat
from tests.state.resuming import assert_exact, mapped_from, refused
from tests.support import frozen, state_of, tiny_model

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*quantiz:UserWarning"
)
WIDE = 80  # A square weight of this size is lent as a mapping.


def linear(rows=WIDE):
    return nn.Linear(WIDE, rows)


def step(model, opt, extra=None):
    opt.zero_grad()
    model(torch.randn(5, WIDE)).square().mean().backward()
    opt.step()


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDE, WIDE)
        self.notes = {"calls": 0, "trace": torch.zeros(5000)}

    def forward(self, x):
        self.notes["calls"] += 1
        self.notes["trace"] += 1
        return super().forward(x) / self.notes["calls"]

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes.update(state)


class Late(nn.Linear):
    def __init__(self):
        super().__init__(WIDE, WIDE)
        self.register_buffer("unset", None)
        self.register_buffer("empty", torch.empty(0))

    def forward(self, x):
        if self.unset is None:
            self.unset, self.empty = x.mean(0).detach(), x.std(0).detach()
        return super().forward(x - self.unset) * self.empty


class Graph(nn.Linear):
    def __init__(self):
        super().__init__(WIDE, WIDE)
        self.register_buffer("coo", torch.randn(5, 5).relu().to_sparse())
        self.register_buffer("csr", (torch.eye(5) * torch.rand(5)).to_sparse_csr())

    def forward(self, x):
        return super().forward(self.coo @ (self.csr @ x))


class Transposed(nn.Linear):
    """Stores its weight in another form, under another name."""

    def __init__(self):
        super().__init__(WIDE, WIDE)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[prefix + "kernel"], state[prefix + "bias"] = self.weight.T.detach(), self.bias.data

    def _load_from_state_dict(self, state, prefix, *args):
        state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, *args)


def observed():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), linear())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def observer():
    from torch.ao.quantization import PerChannelMinMaxObserver

    return nn.Sequential(linear(), PerChannelMinMaxObserver(ch_axis=1))


LAYERS = {
    "parametrize": lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "old weight_norm": lambda: nn.utils.weight_norm(linear()),
    "old spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.5),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(WIDE), nn.LazyBatchNorm1d()),
    "scripted": lambda: torch.jit.script(linear()),
    "observer": observer,
    "fake quantization": observed,
    "extra state": Counting,
    "late buffers": Late,
    "sparse": Graph,
    "own format": Transposed,
}


def build(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(linear(), LAYERS[kind](), linear(3))
    return model, torch.optim.Adam(model.parameters()), {}


@pytest.mark.parametrize("warm", [0, 1], ids=["fresh", "warm"])
@pytest.mark.parametrize("kind", LAYERS)
def test_modules_with_state_of_their_own_continue_bit_for_bit(run, kind, warm):
    model, opt, _ = assert_exact(run, lambda seed: build(kind, seed), step, warm=warm)
    assert list(map(id, model.parameters())) == list(map(id, opt.param_groups[0]["params"]))


def clone(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def fingerprint(model):
    tensors = [*model.parameters(), *model.buffers()]
    # Of a copy, since a tensor that NumPy has seen can no longer be resized.
    values = {k: is_lazy(v) or frozen(clone(v)) for k, v in model.state_dict().items()}
    return values, [(id(t), type(t), t.is_meta) for t in tensors]


@pytest.mark.parametrize("hook", [None, "pre", "post", "reading"])
@pytest.mark.parametrize("fault", ["missing", "unexpected", "size"])
@pytest.mark.parametrize(
    "kind", ["lazy", "fake quantization", "extra state", "late buffers", "sparse", "own format"]
)
def test_a_refused_load_changes_nothing(run, kind, fault, hook):
    model, opt, _ = build(kind, 0)
    step(model, opt)
    save_flat(model, None, run)
    model = build(kind, 1)[0]
    if fault == "missing":
        model.append(linear())
    else:
        model[2] = linear(1) if fault == "size" else nn.Identity()
    if hook == "pre":
        model.register_load_state_dict_pre_hook(lambda *args: None)
    elif hook == "post":
        model.register_load_state_dict_post_hook(lambda *args: None)
    elif hook == "reading":
        model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "sum", m[0].weight.sum()))
    before = fingerprint(model)
    with pytest.raises(CheckpointError, match=r"nothing was changed\):\n  [23]\.weight"):
        load_flat(model, None, run)
    assert fingerprint(model) == before
    assert not hasattr(model, "sum")


def test_a_refusal_says_so_when_hooks_touched_too_much_to_undo(run):
    save_flat(nn.Linear(2100, 2100), None, run)
    model = nn.Linear(2100, 2100, bias=False)
    model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "sum", m.weight.sum()))
    with pytest.raises(CheckpointError, match="partial"):
        load_flat(model, None, run)


def test_a_hook_that_raises_makes_the_load_partial(run):
    model = linear()
    save_flat(model, None, run)
    model.register_load_state_dict_post_hook(lambda *args: 1 / 0)
    with pytest.raises(CheckpointError, match=r"partial.*ZeroDivisionError"):
        load_flat(model, None, run)
    assert mapped_from(run) == []


def test_a_post_hook_runs_once_sees_the_new_values_and_may_forgive(run):
    model = nn.Linear(WIDE, WIDE, bias=False)
    save_flat(model, None, run)
    other, seen = linear(), []

    def hook(module, keys):
        seen.append(frozen(module.weight))
        keys.missing_keys.remove("bias")

    other.register_load_state_dict_post_hook(hook)
    load_flat(other, None, run)
    assert seen == [frozen(model.weight)]


@pytest.mark.parametrize(
    "double",
    [
        lambda t: t * 2,
        lambda t: t.mul_(2),
        lambda t: (t[:40].mul_(2), t[40:].mul_(2), t)[-1],
        lambda t: (t.data.mul_(2), t.sum(), t)[-1],
        lambda t: (t.numpy().__imul__(2), t.sum(), t)[-1],
    ],
    ids=["new", "in place", "views", "data", "numpy"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_pre_hook_does_to_a_value_is_loaded(run, double, mode):
    model = linear()
    save_flat(model, None, run)
    other = linear()
    other.register_load_state_dict_pre_hook(lambda _, s, *a: s.update(weight=double(s["weight"])))
    for _ in range(2):  # The file is not written through.
        with mode():
            load_flat(other, None, run)
        assert frozen(other.weight) == frozen(model.weight * 2)


def test_a_tensor_that_a_hook_keeps_is_moved_out_of_the_file(run):
    model = linear()
    save_flat(model, None, run)
    other, kept = linear(), []
    other.register_load_state_dict_pre_hook(lambda _, state, *a: kept.append(state["weight"][1:]))
    load_flat(other, None, run)
    assert mapped_from(run) == []
    assert frozen(kept[0]) == frozen(model.weight[1:])


def test_a_module_is_told_the_version_that_was_saved(run):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *args):
            self.found = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *args)

    model = nn.Sequential(Versioned(2, 2), Versioned(2, 2))
    model[1]._version = 7
    save_flat(model, None, run)
    model[0]._version = model[1]._version = 8
    load_flat(model, None, run)
    assert [layer.found for layer in model] == [1, 7]


class Silent(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)
        self.finished = True


class Rigid(nn.Sequential):
    def load_state_dict(self, state):
        return super().load_state_dict(state)


@pytest.mark.parametrize("kind", [Silent, Rigid])
def test_an_override_of_load_state_dict_cannot_hide_a_missing_weight(run, kind):
    save_flat(kind(linear()), None, run)
    model = kind(linear(), linear())
    with refused(r"1\.weight: not in the checkpoint", model):
        load_flat(model, None, run)


def test_an_override_runs_to_its_end_when_a_size_is_left_out(run):
    model = Silent(linear(), linear())
    save_flat(model, None, run)
    other = Silent(linear(), linear(3))
    assert load_flat(other, None, run, strict=False).missing == ["1.weight", "1.bias"]
    assert other.finished
    assert state_of(other[0]) == state_of(model[0])


def test_a_lazy_module_that_never_ran_is_saved_as_such(run):
    save_flat(nn.LazyLinear(3), None, run)
    model = nn.LazyLinear(3)
    load_flat(model, None, run)
    assert is_lazy(model.weight)


@pytest.mark.parametrize("kind", ["dynamic", "static", "embedding"])
def test_quantized_modules_give_the_same_output(run, kind):
    from torch.ao import quantization

    def make(seed):
        torch.manual_seed(seed)
        if kind == "dynamic":
            return quantization.quantize_dynamic(nn.Sequential(linear()))
        if kind == "embedding":
            config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
            return quantization.quantize_dynamic(nn.Sequential(nn.Embedding(9, 8)), config)
        model = observed()
        model(torch.randn(5, WIDE))
        return quantization.convert(model.eval())

    model, other = make(0), make(1)
    save_flat(model, None, run)
    load_flat(other, None, run)
    batch = torch.arange(9) if kind == "embedding" else torch.randn(5, WIDE)
    assert frozen(other(batch)) == frozen(model(batch))
    assert mapped_from(run) == []


def test_a_subclass_that_holds_its_own_values_is_loaded_in_place(run):
    class Tagged(torch.Tensor):
        pass

    model = tiny_model()
    model[1].register_buffer("scale", torch.ones(2).as_subclass(Tagged))
    save_flat(model, None, run)
    scale = model[1].scale.zero_()
    load_flat(model, None, run)
    assert model[1].scale is scale
    assert (type(scale), scale.tolist()) == (Tagged, [1, 1])
    with pytest.raises(CheckpointError, match=r"extra\.scale.*Tagged.*add_safe_globals"):
        save_flat(model, None, run, extra={"scale": scale})


def test_a_subclass_of_parameter_keeps_its_class(run):
    class Marked(nn.Parameter):
        pass

    model, other = linear(), linear()
    model.weight, other.weight = Marked(model.weight.data), Marked(other.weight.data)
    save_flat(model, None, run)
    load_flat(other, None, run)
    assert type(other.weight) is Marked
    assert state_of(other) == state_of(model)


def test_a_pending_backward_pass_notices_the_load(run):
    model = linear()
    save_flat(model, None, run)
    loss = model(torch.ones(WIDE, requires_grad=True)).sum()
    load_flat(model, None, run)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_expanded_tensor_takes_only_values_that_it_can_hold(run):
    def holding(tensor):
        model = nn.Module()
        model.register_buffer("mean", tensor)
        return model

    model = holding(torch.zeros(2, 1).expand(2, 3))
    save_flat(holding(torch.tensor([[1.0, 1, 1], [2, 2, 3]])), None, run)
    with refused("mean: .* expanded", model):
        load_flat(model, None, run)
    save_flat(holding(torch.tensor([[1.0, 1, 1], [2, 2, 2]])), None, run)
    load_flat(model, None, run)
    assert (model.mean.tolist(), model.mean.stride()) == ([[1, 1, 1], [2, 2, 2]], (1, 0))
