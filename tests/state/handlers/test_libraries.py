"""Other people's optimizers, tensors, metrics and configs, each with the real library."""

import functools

import numpy as np
import pytest
import pytorch_optimizer as po
import torch
from torch import nn

from mmweights import CheckpointError, load, load_flat, save, save_flat
from mmweights.store.manifests import read_manifest
from mmweights.tensors.layout import tensors_in
from tests.state.resuming import assert_exact, refused
from tests.support import frozen, state_of


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 8))


def step(model, opt, extra):
    batch = torch.randn(16, 8)

    def closure():
        opt.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    loss = closure()
    opt.step(closure) if isinstance(opt, po.SAM) else opt.step()
    for scheduler in extra.values():
        scheduler.step()
    return loss


def weights_after(model, opt, steps=7):
    torch.manual_seed(9)
    return [frozen(step(model, opt, {})) for _ in range(steps)], state_of(model)


def strides_in(opt):
    def inside_a_projector(value):
        return vars(value) if type(value).__name__ == "GaLoreProjector" else ()

    tensors = tensors_in(opt.state_dict(), inside_a_projector)
    return sorted((tensor.shape, tensor.stride()) for tensor in tensors)


class Pair:
    """Written by hand, with no base class and no param_groups."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.count = 0
        self.matrices = torch.optim.SGD([p for p in parameters if p.ndim > 1], 0.1, momentum=0.9)
        self.rest = torch.optim.AdamW([p for p in parameters if p.ndim < 2])

    def zero_grad(self):
        self.matrices.zero_grad(), self.rest.zero_grad()

    def step(self):
        self.count += 1
        self.matrices.step(), self.count % 2 and self.rest.step()

    def state_dict(self):
        return {"both": [self.matrices.state_dict(), self.rest.state_dict()], "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.matrices.load_state_dict(state["both"][0])
        self.rest.load_state_dict(state["both"][1])


def schedule_free(parameters):
    import schedulefree

    opt = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.01, momentum=0.5))
    opt.train()
    return opt


def low_bit(name, parameters):
    import torchao.optim

    return getattr(torchao.optim, name)(parameters)


def galore(parameters):
    from galore_torch import GaLoreAdamW

    group = {"rank": 2, "update_proj_gap": 5, "scale": 1, "proj_type": "std"}
    matrices = [p for p in parameters if p.ndim > 1]
    return GaLoreAdamW([{"params": matrices, **group}], no_deprecation_warning=True)


def from_a_config(parameters):
    from omegaconf import OmegaConf

    return torch.optim.RAdam(parameters, betas=OmegaConf.create([0.9, 0.99]))


OPTIMIZERS = {
    "SOAP": po.SOAP,
    "Shampoo": po.Shampoo,
    "Lookahead": lambda p: po.Lookahead(torch.optim.AdamW(p)),
    "schedule-free": schedule_free,
    "by hand": Pair,
    "SAM": lambda p: po.SAM(p, torch.optim.AdamW),
    "GaLore": galore,
    "OmegaConf": from_a_config,
    **{n: functools.partial(low_bit, n) for n in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
}


@pytest.fixture(autouse=True)
def eager_and_allowed():
    from galore_torch.galore_projector import GaLoreProjector

    with (
        torch.compiler.set_stance("force_eager"),
        torch.serialization.safe_globals([GaLoreProjector]),
    ):
        yield


@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_resumes_bit_for_bit(run, name, warm):
    models = net(0), net(1)
    first, second = ((model, OPTIMIZERS[name](model.parameters())) for model in models)
    weights_after(*first), weights_after(*second, warm)
    save_flat(*first, run)
    load_flat(*second, run)
    assert weights_after(*second) == weights_after(*first)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "SAM"])
def test_its_state_loads_from_a_torch_save_file_and_from_our_export(run, tmp_path, name):
    def build(seed):
        model = net(seed)
        return model, OPTIMIZERS[name](model.parameters())

    first = build(0)
    weights_after(*first)
    torch.save({"model": first[0].state_dict(), "opt": first[1].state_dict()}, tmp_path / "old.pt")
    save_flat(*first, run)
    torch.save(load(run), tmp_path / "exported.pt")
    from_run = build(1)
    load_flat(*from_run, run)
    expected = weights_after(*first)
    for file in ("old.pt", "exported.pt"):
        second = build(1)
        load_flat(*second, tmp_path / file)
        assert strides_in(second[1]) == strides_in(from_run[1])  # Only some CPUs show it in values.
        assert weights_after(*second) == expected


@pytest.mark.parametrize("name", ["Lookahead", "by hand", "SAM"])
def test_an_optimizer_inside_another_is_matched_by_name(run, name):
    model = net(0)
    first = model, OPTIMIZERS[name](model.parameters())
    model = net(1)
    second = model, OPTIMIZERS[name]([*model.parameters()][::-1])
    weights_after(*first)
    save_flat(*first, run)
    load_flat(*second, run)
    torch.testing.assert_close(*(_trained(*pair) for pair in (first, second)))


def _trained(model, opt):
    weights_after(model, opt)  # SAM adds up the norms in the parameters' order, so not bitwise.
    return model.state_dict()


def test_another_wrapper_is_refused(run):
    model = net(0)
    save_flat(model, Pair(model.parameters()), run)
    for other in (OPTIMIZERS["Lookahead"], torch.optim.AdamW):
        with refused("saved Pair", model):
            load_flat(model, other(model.parameters()), run)


def test_low_bit_state_is_loaded_in_place(run):
    model = net(0)
    opt = low_bit("AdamW8bit", model.parameters())
    weights_after(model, opt)
    save_flat(model, opt, run)
    codes = opt.state[model[2].weight]["exp_avg"].codes
    saved = codes.clone()
    weights_after(model, opt)
    load_flat(model, opt, run)
    assert opt.state[model[2].weight]["exp_avg"].codes.data_ptr() == codes.data_ptr()
    assert torch.equal(codes, saved)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_quantized_weights_are_loaded_in_place(run, tmp_path, config):
    from torchao import quantization

    def build(seed):
        model = net(seed)
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    model = build(0)
    save_flat(model, None, run)
    torch.save(model.state_dict(), tmp_path / "old.pt")
    batch = torch.randn(2, 8)
    for source in (run, tmp_path / "old.pt"):
        other = build(1)
        address = other[2].weight.qdata.data_ptr()
        load_flat(other, None, source)
        assert other[2].weight.qdata.data_ptr() == address
        assert frozen(other(batch)) == frozen(model(batch))
        empty = net(1).to("meta")
        load_flat(empty, None, source, assign=True)
        assert frozen(empty(batch)) == frozen(model(batch))


@pytest.mark.parametrize("double", [False, True])
def test_a_4_bit_model_of_bitsandbytes_loads_its_own_checkpoint(run, double):
    import bitsandbytes as bnb

    def build(seed):
        torch.manual_seed(seed)
        layer = bnb.nn.Linear4bit(64, 64, compress_statistics=double, quant_type="nf4")
        return nn.Sequential(nn.Linear(8, 64), layer.to("cpu"))

    model = build(0)
    save_flat(model, None, run)
    other = build(1)
    loaded, batch = load_flat(other, None, run), torch.randn(2, 8)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert frozen(other(batch)) == frozen(model(batch))


@pytest.mark.parametrize("where", ["model", "extra"])
def test_a_metric_keeps_what_it_has_gathered(run, where):
    from torchmetrics import CatMetric, MeanMetric, MetricCollection

    def build():
        metrics = MetricCollection({"mean": MeanMetric(), "all": CatMetric()})
        model = nn.ModuleDict({"net": net(0), **({"m": metrics} if where == "model" else {})})
        extra = {"m": metrics} if where == "extra" else {}
        return metrics, (model, torch.optim.SGD(model.parameters()), run), extra

    (first, args, extra), (second, other_args, other_extra) = build(), build()
    first.update(torch.tensor([1.0, 2.0]))
    save_flat(*args, extra=extra)
    second.update(torch.tensor([50.0]))
    load_flat(*other_args, extra=other_extra)
    second.update(torch.tensor([6.0]))
    assert {k: v.tolist() for k, v in second.compute().items()} == {"mean": 3, "all": [1, 2, 6]}


def test_a_running_metric_goes_on_in_its_window(run):
    from torchmetrics.aggregation import RunningMean

    first, second = RunningMean(window=3), RunningMean(window=3)
    first.update(1.0), first.update(2.0)
    model = net(0)
    save_flat(model, None, run, extra={"m": first})
    load_flat(model, None, run, extra={"m": second})
    second.update(6.0)
    assert second.compute() == 3


def test_a_saved_metric_that_has_no_place_is_named(run):
    from torchmetrics import MeanMetric, MetricTracker

    tracker = MetricTracker(MeanMetric(), maximize=True)
    tracker.increment()
    model = net(0)
    save_flat(model, None, run, extra={"m": tracker})
    with pytest.warns(UserWarning, match=r"no such metric: extra\.m\.1"):
        load_flat(model, None, run, extra={"m": MetricTracker(MeanMetric(), maximize=True)})


def configs(data):
    import easydict
    import ml_collections
    import omegaconf
    import pydantic
    import yacs.config

    net = pydantic.create_model("Net", sizes=list[int])
    model = pydantic.create_model("Config", lr=float, net=net)
    makers = omegaconf.OmegaConf.create, easydict.EasyDict, yacs.config.CfgNode
    return [make(data) for make in (*makers, ml_collections.ConfigDict, model.model_validate)]


def test_configs_are_stored_as_their_data(run):
    data = {"lr": 0.1, "net": {"sizes": [1, 2]}}
    saved = save_flat(net(0), None, run, extra={"configs": configs(data)})
    assert frozen(load_flat(net(0), None, run).extra) == frozen({"configs": [data] * 5})
    assert read_manifest(saved.path / "manifest.msgpack").version == 1


class Curve(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, opt, config):
        self.curve, self.config = lambda rate, epoch: rate**epoch, config
        super().__init__(opt)

    def get_lr(self):
        return [lr * self.curve(self.config.lr, self.last_epoch) for lr in self.base_lrs]

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}


@pytest.mark.parametrize("kind", range(5))
def test_a_scheduler_keeps_its_function_and_the_type_of_its_config(run, kind):
    def build(seed):
        model = net(seed)
        opt = torch.optim.AdamW(model.parameters())
        config = configs({"lr": 0.9 - seed / 2, "net": {"sizes": [1]}})[kind]
        return model, opt, {"sched": Curve(opt, config)}

    first, second = build(0), build(1)
    step(*first)
    save_flat(*first[:2], run, extra=first[2])
    curve = second[2]["sched"].curve
    load_flat(*second[:2], run, extra=second[2])
    assert second[2]["sched"].curve is curve
    step(*first), step(*second)
    assert first[1].param_groups[0]["lr"] == second[1].param_groups[0]["lr"]


class Projector:
    def __init__(self):
        self.matrix = torch.eye(2)


def test_a_class_round_trips_once_it_is_allowed(tmp_path):
    how = r"add_safe_globals\(\[Projector\]\)"
    with pytest.raises(CheckpointError, match=how):
        save(Projector(), tmp_path / "tree")
    with torch.serialization.safe_globals([Projector]):
        save(Projector(), tmp_path / "tree")
        assert torch.equal(load(tmp_path / "tree").matrix, torch.eye(2))
    with pytest.raises(CheckpointError, match=how):
        load(tmp_path / "tree")


def test_an_average_from_torch_ema_resumes(run):
    from torch_ema import ExponentialMovingAverage

    def build(seed):
        model = net(seed)
        opt = torch.optim.AdamW(model.parameters())
        return model, opt, {"ema": ExponentialMovingAverage(model.parameters(), 0.9)}

    assert_exact(run, build, lambda m, o, extra: (step(m, o, {}), extra["ema"].update()))


def test_tensors_and_arrays_passed_in_extra_are_filled_in_place(run):
    def build(fill):
        queue, counts = torch.full((3,), fill), np.full(2, fill)
        return {"queue": nn.Parameter(queue), "deep": [{"counts": counts}], "other": queue + 1}

    save_flat(
        net(0), None, run, extra={**build(1.0), "best": net(5).state_dict(), "fixed": np.ones(1)}
    )
    model, fixed = net(1), np.zeros(1)
    fixed.flags.writeable = False
    given = {**build(0.0), "other": torch.zeros(2), "best": model.state_dict(), "fixed": fixed}
    found = load_flat(model, None, run, extra=given).extra
    assert (given["queue"].tolist(), given["deep"][0]["counts"].tolist()) == ([1, 1, 1], [1, 1])
    assert (given["other"].tolist(), found["other"].tolist()) == ([0, 0], [2, 2, 2])
    assert found["queue"].data_ptr() != given["queue"].data_ptr()
    assert state_of(model) == state_of(net(0))


def test_a_replay_buffer_and_an_array_of_objects_round_trip(run):
    rng = np.random.default_rng(0)
    buffer = [(rng.random(4, "f4"), n, rng.random((2, 2)), np.float32(n)) for n in range(1500)]
    saved = save_flat(net(0), None, run, extra={"buffer": buffer})
    manifest = read_manifest(saved.path / "manifest.msgpack")
    assert (len(manifest.tensors), manifest.version) == (1000, 1)
    found = load_flat(net(0), None, run).extra["buffer"]
    assert frozen(found) == frozen(buffer)
    assert found[-1][0].flags.writeable
    save(np.array([[None, "a"], [{"b": 1}, [2, 3]]], object), run / "objects")
    assert load(run / "objects").tolist() == [[None, "a"], [{"b": 1}, [2, 3]]]
