"""keep_optimizer, prune --keep-optimizer and prune --step, on one disk."""

import json
import os
import shutil

import pytest
import torch
from torch import nn

from mmweights import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    checkpoints,
    load,
    load_flat,
    open_flat,
    save_flat,
)
from mmweights.cli.main import main
from mmweights.run import places
from mmweights.store import spare
from mmweights.store.room import give_back_spares
from tests.format import released
from tests.store.scenarios import get, get_weights, put
from tests.support import flip, frozen, state_of, steps_in, tiny_run, train


def resumable(run):
    return sorted({int(path.parent.name.split("-")[1]) for path in run.glob("step-*/optimizer-*")})


def bytes_in(run):
    """The sizes of a run's files. One that several checkpoints share counts once."""
    files = [path.stat() for path in run.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values())


def pruned(capsys, run, *options):
    capsys.readouterr()
    assert main(["prune", str(run), *options, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_ten_adamw_checkpoints_take_two_fifths_of_the_space(tmp_path):
    model = nn.Linear(512, 512)
    opt = torch.optim.AdamW(model.parameters())
    for step in range(1, 11):
        model(torch.ones(512)).sum().backward()
        opt.step()
        save_flat(model, opt, tmp_path / "all", step=step)
        save_flat(model, opt, tmp_path / "thin", step=step, keep_optimizer=1)
    give_back_spares()
    assert bytes_in(tmp_path / "thin") <= 0.42 * bytes_in(tmp_path / "all")
    assert resumable(tmp_path / "thin") == [10]
    assert main(["verify", str(tmp_path / "thin")]) == 0


@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize("timing", [{}, {"blocking": False, "overlap": True}])
def test_a_thinned_step_keeps_all_but_its_optimizer(run, safetensors, timing):
    model, opt = tiny_run(steps=1)
    extra = {
        "ema": torch.optim.swa_utils.AveragedModel(model),
        "sched": torch.optim.lr_scheduler.StepLR(opt, 2),
        "seen": torch.arange(5),
    }
    options = {"extra": extra, "info": {"lr": 0.01}, "keep_every": 1, "keep_optimizer": 2}
    options |= {"safetensors": safetensors, **timing}
    save_flat(model, opt, run, step=1, metric=0.5, **options).wait()
    before, listed = load(run), checkpoints(run)
    for step in (2, 3):
        train(model, opt)
        save_flat(model, opt, run, step=step, **options).wait()
    del before["optimizer"]
    assert frozen(load(run, step=1)) == frozen(before)
    assert (checkpoints(run)[:1], resumable(run)) == (listed, [2, 3])
    assert main(["verify", str(run)]) == 0
    assert load_flat(tiny_run()[0], None, run, step="best").step == 1


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("where", ["opt", "extra", "an object"])
def test_asking_a_thinned_step_for_its_optimizer_is_an_error(run, where, strict):
    class Agent:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def state_dict(self):
            return {"games": 3}

        def load_state_dict(self, state):
            assert state == {"games": 3}

    def arguments(model, opt):
        if where == "opt":
            return {"model": model, "opt": opt, "path": run}
        held = opt if where == "extra" else Agent(opt)
        return {"model": model, "path": run, "extra": {"held": held}}

    saved = tiny_run(steps=1)
    for step in (1, 2):
        save_flat(**arguments(*saved), step=step, keep_optimizer=1)
    assert resumable(run) == [2]
    new = tiny_run(seed=1)
    before = state_of(*new)
    with pytest.raises(CheckpointError, match="keep_optimizer has dropped"):
        load_flat(**arguments(*new), step=1, strict=strict)
    assert state_of(*new) == before
    load_flat(**arguments(*new))
    assert state_of(*new) == state_of(*saved)


def test_a_resume_that_falls_back_to_a_thinned_step_names_the_damage(run):
    for step in (1, 2):
        put(run, step, keep_optimizer=1)
    flip(next(run.glob("*2/optimizer-*")))
    with pytest.raises(CheckpointError, match=r"(?s)has dropped.*00002/optimizer.* is damaged"):
        get(run)


def test_the_last_finite_checkpoint_keeps_its_optimizer(run):
    for step in (1, 2):
        put(run, step, keep_optimizer=1)
    with pytest.warns(CheckpointWarning, match="NaN"):
        for step in (3, 4):
            put(run, step, float("nan"), keep_optimizer=1)
    assert resumable(run) == [2, 4]
    assert main(["prune", str(run), "--after=2"]) == 0
    assert get(run) == (2, 2)


def test_a_damaged_step_and_one_of_weights_alone_do_not_count(run, capsys):
    for step in (1, 2, 3):
        put(run, step)
    flip(next(run.glob("*3/optimizer-*")))
    save_flat(nn.Linear(1, 1), None, run, step=4)
    pruned(capsys, run, "--keep-optimizer=1")
    assert resumable(run) == [2, 3]


def test_it_goes_with_keep_and_with_a_long_run(run):
    for step in range(1, 31):
        put(run, step, keep=25, keep_optimizer=20)
    assert (steps_in(run), resumable(run)) == ([*range(6, 31)], [*range(11, 31)])


def test_the_next_save_writes_over_the_files_that_were_dropped(run):
    for step in (1, 2, 3):
        put(run, step, keep=2, keep_optimizer=1)
    if not (run / spare.NAME).exists():
        pytest.skip("this filesystem does not allow reuse")
    inodes = {path.stat().st_ino for path in (run / spare.NAME).glob("[mo]*-0.bin")}
    new = put(run, 4, keep=2, keep_optimizer=1).path
    assert {path.stat().st_ino for path in new.glob("[mo]*-0.bin")} == inodes
    assert len(inodes) == 2


def test_a_reader_of_the_weights_is_not_disturbed(run):
    put(run, 1)
    opened = open_flat(run)
    for step in (2, 3, 4):
        put(run, step, keep_optimizer=1)
    assert (opened["weight"] == 1).all()


def test_another_model_does_not_thin_a_run(run):
    put(run, 1)
    with pytest.raises(CheckpointError, match="other parameters"):
        save_flat(*tiny_run(steps=1), run, keep_optimizer=1)
    assert resumable(run) == [1]


def test_a_manifest_keeps_its_permissions(run):
    manifest = put(run, 1).path / "manifest.msgpack"
    manifest.chmod(0o640)
    put(run, 2, keep_optimizer=1)
    assert (resumable(run), manifest.stat().st_mode & 0o777) == ([2], 0o640)


def test_a_checkpointer_thins_and_resumes(run):
    for last in (3, 5):
        model, opt = tiny_run()
        with Checkpointer(model, opt, run, every=1, keep_optimizer=1) as loop:
            for step in range(loop.step + 1, last + 1):
                train(model, opt)
                loop.after_step(step)
    assert (steps_in(run), resumable(run)) == ([1, 2, 3, 4, 5], [5])
    assert state_of(model, opt) == state_of(*tiny_run(steps=5))


@pytest.mark.parametrize(
    "options", [["--keep-optimizer=1"], ["--keep=2", "--keep-optimizer=1"], ["--step", "1", "3"]]
)
def test_a_dry_run_gives_the_bytes_that_would_be_freed(run, capsys, options):
    for step in (1, 2, 3, 4):
        put(run, step, size=100_000)
    before = bytes_in(run)
    planned = pruned(capsys, run, *options, "--dry-run")
    assert bytes_in(run) == before
    assert pruned(capsys, run, *options) == planned | {"dry_run": False}
    # A thinned manifest is a little shorter too.
    assert planned["freed_bytes"] == pytest.approx(before - bytes_in(run), abs=1000)
    assert planned["freed_bytes"] > 1_000_000


def test_the_commands_show_what_was_thinned(run, capsys):
    for step in (1, 2):
        put(run, step)
    assert main(["prune", str(run), "--keep-optimizer=1", "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"would remove the optimizer of {run}/step-00000001"
    assert lines[-1] == "would free 80 B"
    assert len(pruned(capsys, run, "--keep-optimizer=1")["thinned"]) == 1
    assert pruned(capsys, run, "--keep-optimizer=1")["thinned"] == []
    assert main(["ls", str(run)]) == main(["inspect", str(run), "--step=1"]) == 0
    assert capsys.readouterr().out.count("dropped") == 2
    assert get_weights(run, step=1) == (1, 1)


def test_named_steps_are_dropped_even_if_they_are_milestones(run, capsys):
    for step in (1, 2, 3, 4):
        put(run, step, keep_every=2, metric=step)
    pruned(capsys, run, "--step", "1", "2", "--step", "4")
    assert steps_in(run) == [3]


@pytest.mark.parametrize(
    ("steps", "message"), [(["1", "7"], "no step 7"), (["1", "2"], "no intact checkpoint")]
)
def test_a_wrong_step_or_the_last_one_left_drops_nothing(run, capsys, steps, message):
    for step in (1, 2):
        put(run, step)
    assert main(["prune", str(run), "--step", *steps]) == 1
    assert message in capsys.readouterr().err
    assert steps_in(run) == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--keep-optimizer=0"],
        ["--keep-optimizer=1", "--step=1"],
        ["--keep-optimizer=1", "--keep-best=1"],
        ["--keep=1", "--step=1"],
    ],
)
def test_options_that_do_not_go_together_are_refused(run, options):
    for step in (1, 2):
        put(run, step)
    with pytest.raises(SystemExit, match="2"):
        main(["prune", str(run), *options])
    assert resumable(run) == [1, 2]


@pytest.mark.parametrize("version", ["V1", "V2", "V3"])
def test_a_released_checkpoint_can_be_thinned(run, capsys, version):
    sources = [path.parent for path in getattr(released, version).rglob("step-*/manifest.msgpack")]
    for number, source in enumerate(sources):
        copy = shutil.copytree(source, run / str(number) / source.name)
        before = frozen(dict(open_flat(copy)))
        put(copy.parent, 1000)
        pruned(capsys, copy.parent, "--keep-optimizer=1")
        assert not [name for name in os.listdir(copy) if name.startswith("optimizer")]
        assert main(["verify", str(copy)]) == 0
        assert frozen(dict(open_flat(copy))) == before
    assert sources


@pytest.mark.parametrize("read", [lambda run: get(run)[0], lambda run: load(run)["step"]])
def test_a_reader_looks_again_if_the_newest_is_thinned_as_it_is_opened(run, monkeypatch, read):
    put(run, 1, keep_optimizer=1).wait()
    real = places.open_checkpoint

    def save_and_open(*args):
        monkeypatch.setattr(places, "open_checkpoint", real)
        put(run, 2, keep_optimizer=1).wait()
        return real(*args)

    monkeypatch.setattr(places, "open_checkpoint", save_and_open)
    assert read(run) == 2
