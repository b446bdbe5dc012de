"""Folders that Accelerate's `save_state` and a stock Trainer write in the test."""

import json
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from mmweights import CheckpointError, CheckpointWarning, load, load_flat, open_flat
from mmweights.cli.main import main
from tests.ranks.launch import launch
from tests.support import flip, frozen, state_of, tiny_run, train
from tests.transformers.jobs import digest, model_of, trainer_of


@pytest.fixture(autouse=True)
def new_accelerator():
    """Accelerate keeps its settings in the process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def loop_objects(seed):
    model, opt = tiny_run(seed)
    return model, opt, torch.optim.lr_scheduler.StepLR(opt, 2)


def go_on(model, opt, sched, steps):
    """Train, and return a number from each of the other global generators."""
    for _ in range(steps):
        train(model, opt)
        sched.step()
    return random.random(), np.random.rand()


def save_state(folder, safe=True):
    """Write step 3, and return how the run stands three steps later."""
    accelerator = Accelerator(cpu=True)
    objects = loop_objects(0)
    prepared = accelerator.prepare(*objects)
    go_on(*prepared, 3)
    accelerator.save_state(folder, safe_serialization=safe)
    return go_on(*prepared, 3), state_of(*objects)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])
@pytest.mark.parametrize("converted", [False, True], ids=["as it is", "as a run"])
def test_a_plain_loop_goes_on_from_accelerates_folder(tmp_path, safe, converted):
    expected = save_state(tmp_path / "state", safe)
    source = tmp_path / ("run" if converted else "state")
    if converted:
        assert main(["convert", str(tmp_path / "state"), str(source)]) == 0
    model, opt, sched = loop_objects(1)
    assert load_flat(model, opt, source, extra={"any_name": sched}).step == 3
    assert (go_on(model, opt, sched, 3), state_of(model, opt, sched)) == expected
    assert model[4].weight is model[0].weight


def test_prepared_objects_go_on_from_accelerates_folder(tmp_path):
    expected = save_state(tmp_path)
    objects = loop_objects(1)
    model, opt, sched = Accelerator(cpu=True).prepare(*objects)
    load_flat(model, opt, tmp_path, extra={"sched": sched})
    assert (go_on(model, opt, sched, 3), state_of(*objects)) == expected


def test_further_objects_come_back_in_their_order(tmp_path):
    accelerator = Accelerator(cpu=True)
    first, second = loop_objects(0), loop_objects(1)
    accelerator.prepare(*first, *second)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    counter = torch.nn.BatchNorm1d(2)
    counter.num_batches_tracked += 7
    accelerator.register_for_checkpointing(counter)
    go_on(*first, 2)
    go_on(*second, 3)
    accelerator.save_state(tmp_path / "step_40")

    new = loop_objects(2), loop_objects(3)
    models, opts, scheds = map(list, zip(*new))
    scaler, new_counter = torch.amp.GradScaler("cpu"), torch.nn.BatchNorm1d(2)
    extra = {"a": scheds[0], "b": scheds[1], "amp": scaler, "custom_checkpoint_0": new_counter}
    assert load_flat(models, opts, tmp_path / "step_40", extra=extra).step == 40
    assert state_of(*new[0], *new[1], new_counter) == state_of(*first, *second, counter)
    assert scaler.get_scale() == 4.0


def _on_two_ranks(rank, folder):
    def prepared(seed):
        model, opt, sched = loop_objects(seed)
        return torch.nn.parallel.DistributedDataParallel(model), opt, sched

    from accelerate.checkpointing import save_accelerator_state

    model, opt, sched = prepared(0)
    torch.manual_seed(rank)
    go_on(model, opt, sched, 2)
    weights = [model.module.state_dict()]
    if rank == 0:
        folder.mkdir()
    torch.distributed.barrier()
    Accelerator(cpu=True)
    save_accelerator_state(folder, weights, [opt], [sched], [], rank, 2, safe_serialization=False)
    torch.distributed.barrier()
    expected = go_on(model, opt, sched, 2), state_of(opt)
    model, opt, sched = prepared(1)
    load_flat(model, opt, folder, extra={"sched": sched})
    return (go_on(model, opt, sched, 2), state_of(opt)) == expected


def test_each_rank_gets_its_own_generators_back(tmp_path):
    assert launch(2, _on_two_ranks, tmp_path / "state") == [True, True]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "scheduler.bin"])
def test_a_missing_file_is_named_and_nothing_changes(tmp_path, name):
    save_state(tmp_path)
    (tmp_path / name).unlink()
    model, opt, sched = loop_objects(1)
    before = state_of(model, opt, sched)
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        load_flat(model, opt, tmp_path, extra={"sched": sched})
    assert state_of(model, opt, sched) == before


def test_what_does_not_come_back_is_said(tmp_path, capsys):
    save_state(tmp_path / "state")
    words = "state for 'scheduler', which was not passed"
    with pytest.raises(CheckpointError, match=words):
        load_flat(*tiny_run(), tmp_path / "state")
    with pytest.warns(CheckpointWarning, match=words):
        load_flat(*tiny_run(), tmp_path / "state", strict=False)
    assert main(["convert", str(tmp_path / "state"), str(tmp_path / "model.safetensors")]) == 0
    assert "holds only weights: the optimizer" in capsys.readouterr().out
    (tmp_path / "state" / "random_states_0.pkl").unlink()
    model, opt, sched = loop_objects(1)
    with pytest.warns(CheckpointWarning, match="random_states_0.pkl is missing"):
        load_flat(model, opt, tmp_path / "state", extra={"sched": sched})


def test_a_flipped_bit_in_the_optimizer_stops_a_resume_but_not_a_load_of_weights(tmp_path):
    save_state(tmp_path)
    moment = load(tmp_path)["optimizer"]["state"][0]["exp_avg"]
    file = tmp_path / "optimizer.bin"
    flip(file, file.read_bytes().index(moment.numpy().tobytes()))
    model, opt, sched = loop_objects(1)
    before = state_of(model, opt, sched)
    with pytest.raises(CheckpointError, match=r"optimizer\.bin.*checksum"):
        load_flat(model, opt, tmp_path, extra={"sched": sched})
    assert state_of(model, opt, sched) == before
    assert main(["verify", str(tmp_path)]) == 3
    load_flat(model, None, tmp_path)
    assert state_of(model) != before[:1]


@pytest.mark.parametrize("lora", [False, True])
def test_a_stock_trainers_folder_comes_back_whole(run, tmp_path, lora, capsys):
    stock = trainer_of(run, ours=False, lora=lora, max_steps=6)
    stock.train()
    generator = torch.get_rng_state()
    assert main(["convert", str(run / "checkpoint-6"), str(tmp_path / "ours")]) == 0
    assert "step 6" in capsys.readouterr().out

    for source in (run / "checkpoint-6", run, tmp_path / "ours"):
        new = trainer_of(tmp_path / "new", ours=False, lora=lora, max_steps=6)
        new.create_optimizer_and_scheduler(6)
        loaded = load_flat(new.model, new.optimizer, source, extra={"sched": new.lr_scheduler})
        assert loaded.step == 6
        assert digest(new.model) == digest(stock.model)
        objects = [(each.optimizer, each.lr_scheduler) for each in (new, stock)]
        assert state_of(*objects[0]) == state_of(*objects[1])
        assert torch.equal(torch.get_rng_state(), generator)


def test_every_reader_and_command_takes_a_stock_trainers_folder(run, capsys):
    trainer_of(run, ours=False, max_steps=6).train()
    folder = run / "checkpoint-3"
    whole = load(folder)
    assert (whole["step"], set(whole["extra"])) == (3, {"scheduler"})
    assert frozen(dict(open_flat(run, step=3))) == frozen(dict(whole["model"]))
    assert load_flat(model_of("tied", False), None, run, step=3).step == 3
    capsys.readouterr()
    assert main(["inspect", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3
    assert main(["verify", str(run)]) == 0
    assert capsys.readouterr().out.count("intact") == 2
    assert main(["diff", str(folder), str(run / "checkpoint-6")]) == 0
    assert "80 changed, 0 unchanged from step 3 to step 6" in capsys.readouterr().out


def test_a_final_model_at_the_top_does_not_hide_the_steps(run, tmp_path, capsys):
    stock = trainer_of(run, ours=False, max_steps=6)
    stock.train()
    stock.save_model()
    third = frozen(dict(open_flat(run / "checkpoint-3")))
    assert load_flat(stock.model, None, run).path == run / "model.safetensors"
    assert load_flat(stock.model, stock.optimizer, run, extra={"s": stock.lr_scheduler}).step == 6
    assert frozen(dict(open_flat(run, step=3))) == frozen(dict(load(run, step=3)["model"])) == third
    assert main(["convert", str(run), str(tmp_path / "out"), "--pretrained", "--step=3"]) == 0
    assert frozen(dict(open_flat(tmp_path / "out"))) == third
    assert open_flat(run, step=3).extra["scheduler"]["last_epoch"] == 3
    for step, message in ((5, "no step 5; it has 6, 3"), ("best", "no best step")):
        with pytest.raises(CheckpointError, match=message):
            open_flat(run, step=step)
    (run / "checkpoint-3" / "scheduler.pt").unlink()
    assert main(["verify", str(run / "checkpoint-3")]) == 0
    assert "scheduler.pt is missing" in capsys.readouterr().out
