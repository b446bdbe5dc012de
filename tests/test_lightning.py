import dataclasses
import enum
import functools
import json
import os
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader

import mmweights
from mmweights import CheckpointError, CheckpointWarning
from mmweights.cli.main import main
from mmweights.lightning import FlatCheckpointIO, load_from_checkpoint
from mmweights.state import wrappers
from mmweights.store import fs
from tests.support import flip, frozen, state_of, tiny_run

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

SCORES = [0.5, 0.2, 0.4, 0.1, 0.9, 0.8]


class Net(L.LightningModule):
    def __init__(self, width=4, seed=0, anything=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 3))

    def training_step(self, batch, index):
        self.log("score", SCORES[self.current_epoch], on_step=False, on_epoch=True)
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters())
        return [opt], [torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)]

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 24).view(8, 3).sin(), batch_size=4)


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(epochs, resume=None, model=None, plugin=FlatCheckpointIO, more=(), folder="run", **options):
    options = {"monitor": "score", "save_top_k": 2, "save_last": True, **options}
    trainer = L.Trainer(
        plugins=plugin and plugin(),
        callbacks=[callbacks.ModelCheckpoint(folder, "{epoch}", **options), *more],
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model or Net(seed=1 if resume else 0), ckpt_path=resume)
    return trainer


def final_state(trainer):
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    return trainer.global_step, state_of(trainer.lightning_module, *trainer.optimizers, scheduler)


def uninterrupted(epochs, **options):
    return final_state(fit(epochs, plugin=None, folder="stock", **options))


def epoch_of(path):
    return mmweights.load(path)["epoch"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_top_k_and_the_last_stay_as_they_do_without_the_plugin(save_last):
    trainer = fit(6, save_last=save_last)
    fit(6, plugin=None, folder="stock", save_last=save_last)
    names = ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert sorted(os.listdir("run")) == sorted(os.listdir("stock")) == names
    assert epoch_of(trainer.checkpoint_callback.best_model_path) == 3
    assert os.path.islink("run/last.ckpt") == (save_last == "link")
    for name in names:
        ours, theirs = mmweights.load(f"run/{name}"), torch.load(f"stock/{name}")
        del ours["callbacks"], theirs["callbacks"]  # They hold the paths.
        assert frozen(ours) == frozen(theirs)


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("resume", ["last", "run/last.ckpt", Path("run/epoch=1.ckpt")])
def test_a_resumed_fit_is_exact(save_last, resume):
    fit(2, save_last=save_last)
    assert final_state(fit(5, resume, save_last=save_last)) == uninterrupted(5)
    assert [epoch_of(f"run/epoch={n}.ckpt") for n in (1, 3)] == [1, 3]


def test_last_starts_afresh_and_then_finds_the_newest_of_several():
    fit(1, "last", Net())
    fit(2)  # Another run in the same folder, which Lightning gives last-v1.ckpt.
    os.utime("run/last-v1.ckpt", (1, 1))
    os.utime("run/last.ckpt", (0, 0))
    fit(3, "run/last.ckpt")  # Replacing a checkpoint must move its directory's time.
    assert fit(3, "last").ckpt_path == os.path.abspath("run/last.ckpt")


def test_a_run_moves_over_from_lightnings_own_files():
    fit(2, plugin=None)
    assert os.path.isfile("run/last.ckpt")
    assert final_state(fit(4, "last")) == uninterrupted(4)
    assert sorted(os.listdir("run")) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert epoch_of("run/last.ckpt") == 3


def test_a_converted_file_resumes_with_the_plugin_and_back_without_it():
    fit(2, plugin=None)
    assert main(["convert", "run/last.ckpt", "converted"]) == 0
    assert main(["convert", "converted", "back.ckpt"]) == 0
    assert frozen(torch.load("back.ckpt")) == frozen(torch.load("run/last.ckpt"))
    assert final_state(fit(4, "converted", folder="new")) == uninterrupted(4)


def test_saving_over_a_link_leaves_what_it_points_to():
    trainer = fit(2, save_last="link")
    trainer.save_checkpoint("run/last.ckpt", weights_only=True)
    assert "optimizer_states" not in mmweights.load("run/last.ckpt")
    assert "optimizer_states" in mmweights.load("run/epoch=1.ckpt")


def test_removal_spares_a_links_target_and_clears_what_a_crash_left():
    io = FlatCheckpointIO()
    io.save_checkpoint({"epoch": 1}, "a.ckpt")
    os.symlink("a.ckpt", "link.ckpt")
    io.remove_checkpoint("link.ckpt")
    io.remove_checkpoint("absent/b.ckpt")
    assert (os.listdir(), epoch_of("a.ckpt")) == (["a.ckpt"], 1)
    mmweights.save({}, ".removed-0123abcd")
    io.remove_checkpoint("a.ckpt")
    assert os.listdir() == []


def test_loaded_optimizer_state_does_not_point_into_the_checkpoint():
    fit(2)
    trainer = fit(2, "last")
    before = final_state(trainer)
    assert trainer.optimizers[0].state
    for path in Path("run/last.ckpt").glob("*.bin"):
        with open(path, "r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert final_state(trainer) == before


def test_lightnings_callbacks_resume_exactly():
    def more():
        return [
            callbacks.EarlyStopping("score", patience=9),
            callbacks.Timer("00:01:00:00"),
            callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
        ]

    class Stop(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = trainer.current_epoch == 2

    def resumed(plugin, folder):
        options = {"plugin": plugin, "folder": folder, "monitor": None, "save_top_k": 1}
        fit(5, more=[*more(), Stop()], **options)
        trainer = fit(5, "last", more=(kept := more()), **options)
        return final_state(trainer), state_of(kept[0], kept[2])

    assert resumed(FlatCheckpointIO, "run") == resumed(None, "stock")


def test_a_background_wrapper_works():
    fit(2, plugin=lambda: AsyncCheckpointIO(FlatCheckpointIO()))
    assert final_state(fit(4, "last")) == uninterrupted(4)


def test_hyperparameters_that_need_pickle_are_left_out_with_a_warning():
    with pytest.warns(CheckpointWarning, match="left out: anything"):
        fit(1, model=Net(anything=nn.ReLU))
    assert mmweights.load("run/last.ckpt")["hyper_parameters"] == {"width": 4, "seed": 0}


def test_a_config_object_is_saved_as_a_dict():
    fit(1, model=Net(anything=AttributeDict(data=[AttributeDict(root=Path("x"))])))
    saved = mmweights.load("run/last.ckpt")["hyper_parameters"]["anything"]
    assert frozen(saved) == frozen({"data": [{"root": Path("x")}]})


def test_state_that_needs_pickle_is_refused_by_its_key_path():
    class Odd(L.Callback):
        def state_dict(self):
            return {"rule": len}

    with pytest.raises(CheckpointError, match=r"callbacks\..*Odd\.rule"):
        fit(1, more=[Odd()])


@pytest.mark.parametrize("options", [[], ["--weights-only"]])
def test_load_from_checkpoint_reads_a_converted_checkpoint(options):
    trainer = fit(2, model=Net(width=7))
    assert main(["convert", "run/last.ckpt", "plain.ckpt", *options]) == 0
    assert ("optimizer_states" in torch.load("plain.ckpt")) == (not options)
    assert state_of(Net.load_from_checkpoint("plain.ckpt")) == state_of(trainer.lightning_module)


def test_the_inner_network_goes_to_a_bare_state_dict():
    trainer = fit(1)
    args = ["convert", "run/last.ckpt", "net.pt", "--model-key=state_dict.net", "--weights-only"]
    assert main(args) == 0
    assert [frozen(torch.load("net.pt"))] == state_of(trainer.lightning_module.net)


def test_a_missing_or_damaged_checkpoint_stops_the_fit():
    with pytest.raises(FileNotFoundError):
        fit(1, "absent.ckpt")
    fit(1)
    flip(next(Path("run/last.ckpt").glob("model-*")))
    with pytest.raises(CheckpointError, match="checksum"):
        fit(2, "last")


def test_removal_leaves_other_peoples_files():
    plugin = FlatCheckpointIO()
    plugin.save_checkpoint({"state_dict": {"w": torch.ones(2)}}, "run/a.ckpt")
    Path("run/a.ckpt/notes.txt").write_text("mine")
    assert list(plugin.load_checkpoint("run/a.ckpt/manifest.msgpack")) == ["state_dict"]
    plugin.remove_checkpoint("run/a.ckpt")
    assert [str(path) for path in Path("run").rglob("*.*")] == [
        "run/a.ckpt",
        "run/a.ckpt/notes.txt",
    ]


def test_a_run_from_save_flat_is_named_as_such():
    mmweights.save_flat(Net(), path="plain")
    with pytest.raises(CheckpointError, match="load_flat"):
        fit(1, resume="plain")


class Configured(L.LightningModule):
    training_step, train_dataloader = Net.training_step, Net.train_dataloader
    configure_optimizers = Net.configure_optimizers

    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg) if cfg.whole else self.save_hyperparameters("cfg")
        self.net = nn.Linear(3, cfg.net.sizes[0])


@pytest.mark.parametrize("whole", [False, True])
def test_load_from_checkpoint_gives_back_a_config_that_is_read_by_attribute(whole):
    from omegaconf import DictConfig, OmegaConf

    model = Configured(
        OmegaConf.create({"net": {"sizes": ["${width}"]}, "width": 3, "whole": whole})
    )
    fit(1, model=model)
    assert main(["convert", "run/last.ckpt", "plain.ckpt"]) == 0
    for loaded in (
        load_from_checkpoint(Configured, "run/last.ckpt"),
        Configured.load_from_checkpoint("plain.ckpt", weights_only=False),
    ):
        assert state_of(loaded) == state_of(model)
        assert isinstance(loaded.hparams if whole else loaded.hparams.cfg, DictConfig)


def test_load_from_checkpoint_takes_overrides_and_stock_files():
    for plugin, folder in ((FlatCheckpointIO, "run"), (None, "stock")):
        model = fit(1, model=Net(5, anything={"a": {"b": 1}}), plugin=plugin, folder=folder).model
        loaded = load_from_checkpoint(Net, f"{folder}/last.ckpt", seed=9)
        assert (state_of(loaded), loaded.hparams.seed) == (state_of(model), 9)
    assert load_from_checkpoint(Net, "run/last.ckpt").hparams.anything.a.b == 1


def test_background_saves_remove_nothing_before_its_successor_is_durable(monkeypatch):
    go_on, sync, plugin = threading.Event(), fs.sync_file, FlatCheckpointIO(blocking=False)
    plugin.save_checkpoint({"epoch": 1}, "run/a.ckpt")
    plugin.teardown()
    monkeypatch.setattr(fs, "sync_file", lambda fd: go_on.wait(60) and sync(fd))
    plugin.save_checkpoint({"epoch": 2}, "run/b.ckpt")
    plugin.remove_checkpoint("run/a.ckpt")
    assert [path.name for path in Path("run").glob("*.ckpt")] == ["a.ckpt"]
    go_on.set()
    plugin.teardown()
    assert os.listdir("run") == ["b.ckpt"]
    background = functools.partial(FlatCheckpointIO, blocking=False)
    fit(3, plugin=background, folder="lit")
    assert final_state(fit(5, "lit/last.ckpt", plugin=background, folder="lit")) == uninterrupted(5)
    assert sorted(os.listdir("lit")) == sorted(os.listdir("stock"))


def test_the_commands_take_its_folder_and_show_steps_and_roles(capsys):
    def output(*args, code=0):
        capsys.readouterr()
        assert main([*args, "--json"]) == code
        return json.loads(capsys.readouterr().out)

    fit(2, save_last="link")
    assert [c["step"] for c in output("ls", "run")["checkpoints"]] == [2, 4]
    shown = output("inspect", "run/last.ckpt")
    assert (shown["step"], set(shown["bytes"])) == (4, {"model", "optimizer", "extra"})
    changes = output("diff", "run/epoch=0.ckpt", "run/epoch=1.ckpt", "--weights")
    assert changes["steps"] == [2, 4]
    assert {c["name"].split(".")[0] for c in changes["changed"]} == {"state_dict"}
    flip(next(Path("run").glob("epoch=0.ckpt/optimizer-*")))
    assert [c["intact"] for c in output("verify", "run", code=3)["checkpoints"]] == [False, True]


def test_a_logger_that_would_upload_nothing_is_refused_before_the_first_step():
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(".")
    logger._log_model = True  # As those of Weights & Biases and MLflow keep it.
    trainer = L.Trainer(plugins=FlatCheckpointIO(), logger=logger, max_epochs=1, accelerator="cpu")
    with pytest.raises(CheckpointError, match="log_model"):
        trainer.fit(Net())
    assert trainer.global_step == 0
    L.Trainer(logger=logger, max_epochs=1, accelerator="cpu").fit(Net())


def test_a_strategy_that_bypasses_the_plugin_is_refused_before_the_first_step(group):
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Sharded(Net):
        def configure_model(self):
            raise AssertionError("the refusal comes before this")

    strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=False)
    trainer = L.Trainer(plugins=FlatCheckpointIO(), strategy=strategy, accelerator="cpu")
    with pytest.raises(CheckpointError, match="ModelParallelStrategy"):
        trainer.fit(Sharded())


def test_load_flat_reads_the_plugins_checkpoint_with_its_optimizer():
    trainer = fit(2)
    model = Net(seed=1)
    (opt,), (sched,) = model.configure_optimizers()
    loaded = mmweights.load_flat(model, opt, "run/last.ckpt", extra={"lr_schedulers": [sched]})
    assert (loaded.step, state_of(model, opt, sched)) == final_state(trainer)


class Size(enum.Enum):
    SMALL = 4
    LARGE = 6


@dataclasses.dataclass
class Shape:
    size: Size


class Built(L.LightningModule):
    training_step, train_dataloader = Net.training_step, Net.train_dataloader
    configure_optimizers = Net.configure_optimizers

    def __init__(self, shape: Shape, activation=nn.ReLU):
        super().__init__()
        self.save_hyperparameters(logger=False)
        width = shape.size.value
        self.net = nn.Sequential(nn.Linear(3, width), activation(), nn.Linear(width, 3))


@pytest.mark.filterwarnings("ignore:These hyperparameters")
def test_load_from_checkpoint_builds_the_trained_model_or_names_the_argument():
    fit(1, model=Built(Shape(Size.LARGE)), folder="default")
    loaded = load_from_checkpoint(Built, "default/last.ckpt")
    assert (loaded.hparams.shape, type(loaded.net[1])) == (Shape(Size.LARGE), nn.ReLU)
    fit(1, model=Built(Shape(Size.SMALL), nn.Tanh))
    with pytest.raises(CheckpointError, match=r"Pass them .*: activation=\.\.\.$"):
        load_from_checkpoint(Built, "run/last.ckpt")
    assert type(load_from_checkpoint(Built, "run/last.ckpt", activation=nn.Tanh).net[1]) is nn.Tanh


@pytest.mark.parametrize("saves_wrapped", [False, True])
@pytest.mark.parametrize("loads_wrapped", [False, True])
def test_fabrics_wrappers_leave_no_trace(saves_wrapped, loads_wrapped):
    fabric = L.Fabric(accelerator="cpu", devices=1)
    saved, loaded = tiny_run(steps=2), tiny_run(seed=1)
    mmweights.save_flat(*(fabric.setup(*saved) if saves_wrapped else saved), "run")
    mmweights.load_flat(*(fabric.setup(*loaded) if loads_wrapped else loaded), "run")
    assert state_of(*loaded) == state_of(*saved)


def test_load_flat_reads_what_fabric_saves_through_the_plugin():
    fabric = L.Fabric(accelerator="cpu", devices=1, plugins=FlatCheckpointIO())
    saved, loaded = tiny_run(steps=2), tiny_run(seed=1)
    model, optimizer = fabric.setup(*saved)
    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "step": 2})
    assert mmweights.load_flat(*loaded, "last.ckpt").step == 2
    assert state_of(*loaded) == state_of(*saved)


def test_a_fabric_run_of_format_2_resumes(monkeypatch):
    """Its writer did not know the wrapper, and so named the optimizer's parameters through it."""
    fabric = L.Fabric(accelerator="cpu", devices=1)
    saved, loaded = tiny_run(steps=2), tiny_run(seed=1)
    with monkeypatch.context() as patch:
        patch.delitem(wrappers._MODULE_WRAPPERS, "lightning.fabric.wrappers._FabricModule")
        path = mmweights.save_flat(*fabric.setup(*saved), "run").path
    assert b"_forward_module.0.weight" in (path / "manifest.msgpack").read_bytes()
    mmweights.load_flat(*fabric.setup(*loaded), "run")
    assert state_of(*loaded) == state_of(*saved)


@pytest.mark.parametrize("name", ["WandbLogger", "MLFlowLogger"])
def test_lightnings_loggers_keep_log_model_where_the_plugin_looks(name):
    from lightning.pytorch import loggers

    assert "_log_model" in getattr(loggers, name).__init__.__code__.co_names


def test_the_import_changes_nothing_in_lightning():
    from lightning.pytorch.loggers import utilities

    assert utilities.Path is Path
