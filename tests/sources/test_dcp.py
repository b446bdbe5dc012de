"""Folders that torch.distributed.checkpoint (DCP) writes in the test."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from mmweights import CheckpointError, load, load_flat, open_flat
from mmweights.cli.main import main
from tests.ranks.launch import launch
from tests.ranks.runs import build, local, whole
from tests.support import flip, frozen, state_of, tiny_model, tiny_run, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WRITERS = {
    "usual": {},
    "a file for each item": {"single_file_per_rank": False},
    "threads": {"thread_count": 3},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    "zstd": {"_extensions": [ZStandard()]},
}
NESTINGS = {
    "side by side": lambda model, opt: {"model": model, "optimizer": opt, "step": 3},
    "in an app": lambda model, opt: {"app": {"model": model, "optim": opt}},
    "weights at the top": lambda model, opt: {**model, "optimizer": opt, "loop": {"step": 3}},
}


def untied(weights):
    """DCP's writers of safetensors refuse tensors that share memory."""
    return {name: tensor.clone() for name, tensor in weights.items()}


def write(model, opt, folder, how="usual"):
    options = StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
    weights, moments = get_state_dict(model, opt, options=options)
    nest = NESTINGS.get(how, NESTINGS["side by side"])
    state = nest(untied(weights) if how == "safetensors" else weights, moments)
    writer = dcp.FileSystemWriter(folder, **WRITERS.get(how, {}))
    if how == "async":
        dcp.async_save(state, storage_writer=writer).result()
    else:
        dcp.save(state, storage_writer=writer, use_collectives=how != "no collectives")


def _write(rank, kind, root, ways):
    model, opt = build(kind, steps=3)
    for how in ways:
        write(model, opt, root / how, how)
    return whole(model, opt)


def _read(rank, kind, root, ways):
    found = []
    for how in ways:
        model, opt = build(kind, seed=1)
        assert load_flat(model, opt, root / how).step == 3, how
        found.append(whole(model, opt))
    return found


WAYS = [*WRITERS, *NESTINGS, "flattened", "async", "no collectives"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder for each way of writing from four ranks, and the state that they all hold."""
    root = tmp_path_factory.mktemp("dcp")
    return root, launch(4, _write, "fsdp", root, WAYS)[0]


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0] / "usual", tmp_path / "dcp")


@pytest.mark.parametrize("how", WAYS)
def test_four_ranks_resume_in_one_plain_process(written, how):
    root, expected = written
    assert _read(0, "plain", root, [how]) == [expected]


@pytest.mark.parametrize(("world", "kind"), [(3, "fsdp"), (2, "tp"), (2, "ddp")])
def test_four_ranks_resume_on_other_ranks(written, world, kind):
    root, expected = written
    assert launch(world, _read, kind, root, WAYS) == [[expected] * len(WAYS)] * world


@pytest.mark.parametrize("kind", ["fsdp+tp", "hsdp", "ddp"])
def test_other_kinds_of_parallelism_resume_in_one_plain_process(tmp_path, kind):
    expected = launch(4, _write, kind, tmp_path, ["usual"])[0]
    assert _read(0, "plain", tmp_path, ["usual"]) == [expected]


def _go_on(rank, folder):
    ends = []
    for resumes in (False, True):
        model, opt = build("fsdp", seed=int(resumes), steps=0 if resumes else 3)
        if resumes:
            load_flat(model, opt, folder)
        else:
            write(model, opt, folder)
        torch.manual_seed(rank)
        train(model, opt, 3)
        parameters = {name for name, _ in model.named_parameters()}
        weights, moments = local(model, opt)
        ends.append([{name: weights[1][name] for name in parameters}, moments])
    return ends


def test_training_goes_on_bit_for_bit(tmp_path):
    for straight, resumed in launch(2, _go_on, tmp_path):
        assert resumed == straight


def test_a_scheduler_a_scaler_and_a_generator_come_back_by_their_keys(tmp_path):
    def objects(opt):
        return {
            "sched": torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5]),
            "scaler": torch.amp.GradScaler("cpu"),
        }

    def go_on(model, opt, sched, steps):
        for _ in range(steps):
            train(model, opt)
            sched.step()

    model, opt = tiny_run()
    saved = objects(opt) | {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}
    go_on(model, opt, saved["sched"], 3)
    weights, moments = get_state_dict(model, opt)
    state = {"model": weights, "optimizer": moments, "rng": torch.get_rng_state(), **saved}
    dcp.save(state, checkpoint_id=tmp_path / "step-3")
    go_on(model, opt, saved["sched"], 4)

    twin, twins_opt = tiny_run(seed=1)
    restored = objects(twins_opt)
    loaded = load_flat(twin, twins_opt, tmp_path / "step-3", extra=restored)
    torch.set_rng_state(loaded.extra["rng"])
    go_on(twin, twins_opt, restored["sched"], 4)
    assert loaded.step == 3
    assert state_of(twin, twins_opt) == state_of(model, opt)
    assert restored["scaler"].get_scale() == 8.0


def test_an_optimizer_that_numbers_its_parameters_comes_back(tmp_path):
    model, opt = tiny_run(steps=2)
    dcp.save({"model": model, "optimizer": opt}, checkpoint_id=tmp_path)
    twin = tiny_run(seed=1)
    assert load_flat(*twin, tmp_path).step == 2
    assert state_of(*twin) == state_of(model, opt)


def _write_for_hugging_face(rank, folder):
    model, opt = build("fsdp", steps=1)
    weights, _ = get_state_dict(model, opt)
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(untied(weights), storage_writer=writer)
    return whole(model, opt)[0]


def test_the_shards_of_the_writer_for_hugging_face_are_put_together(tmp_path):
    expected = launch(3, _write_for_hugging_face, tmp_path)[0]
    model, opt = build("plain", seed=1)
    load_flat(model, None, tmp_path)
    assert whole(model, opt)[0] == expected
    sorted(tmp_path.glob("shard-*"))[1].unlink()
    with pytest.raises(CheckpointError, match="Is a file missing"):
        load_flat(model, None, tmp_path)


def test_every_reader_and_command_takes_the_folder(written, folder, tmp_path, capsys):
    model, opt = build("plain", seed=1)
    load_flat(model, opt, folder)
    weights = frozen(dict(model.state_dict()))
    assert frozen(dict(open_flat(folder))) == weights
    tree = load(folder)
    assert (tree["step"], frozen(tree["model"])) == (3, weights)
    assert tree["optimizer"]["state"]["gate.weight"]["exp_avg"].shape == (1, 8)

    assert main(["inspect", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3
    assert main(["verify", str(folder)]) == 0
    assert main(["diff", str(folder), str(written[0] / "zstd")]) == 0
    assert "0 added, 0 removed, 0 changed" in capsys.readouterr().out

    for target in ("run", "all.pt"):
        assert main(["convert", str(folder), str(tmp_path / target)]) == 0
        assert _read(0, "plain", tmp_path, [target]) == [written[1]]
    capsys.readouterr()
    assert main(["convert", str(folder), str(tmp_path / "model.safetensors")]) == 0
    assert "holds only weights: the optimizer" in capsys.readouterr().out
    assert frozen(load_file(tmp_path / "model.safetensors")) == weights


def refused(folder, message):
    """Check that a load raises, and that it has changed nothing."""
    model, opt = build("plain", seed=1, steps=1)
    before = state_of(model, opt)
    with pytest.raises(CheckpointError, match=message):
        load_flat(model, opt, folder)
    assert state_of(model, opt) == before


@pytest.mark.parametrize("name", ["__2_0.distcp", ".metadata"])
def test_a_missing_file_is_named(folder, name, capsys):
    (folder / name).unlink()
    refused(folder, f"{name} is missing")
    assert main(["verify", str(folder)]) == 3
    assert name in capsys.readouterr().out


def test_the_missing_metadata_of_one_rank_is_named(written, tmp_path):
    folder = shutil.copytree(written[0] / "no collectives", tmp_path / "dcp")
    (folder / "__1.metadata").unlink()
    refused(folder, "__1.metadata is missing")


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
def test_a_file_that_is_cut_short_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    refused(folder, name)


@pytest.mark.parametrize("role", ["model", "optimizer"])
def test_a_flipped_bit_is_found_before_anything_changes(folder, tmp_path, role):
    tree = load(folder)
    weight = "block.0.weight"
    tensor = tree[role][weight] if role == "model" else tree[role]["state"][weight]["exp_avg"]
    file = folder / "__0_0.distcp"
    flip(file, file.read_bytes().index(tensor[0].numpy().tobytes()))
    refused(folder, "__0_0.distcp.*checksum")
    assert main(["verify", str(folder)]) == 3
    assert main(["convert", str(folder), str(tmp_path / "out.pt")]) != 0
    assert not (tmp_path / "out.pt").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_is_run(folder, tmp_path):
    model, _ = tiny_run(steps=1)
    state = {"model": model, "note": Touches(tmp_path / "ran")}
    dcp.save(state, checkpoint_id=tmp_path / "with a value")
    with pytest.warns(UserWarning, match="placeholders"):
        load_flat(model, None, tmp_path / "with a value")
    (folder / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    refused(folder, ".metadata")
    assert not (tmp_path / "ran").exists()


def test_metadata_cannot_name_a_file_outside_its_folder(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for info in metadata.storage_data.values():
        info.relative_path = f"../{folder.name}/{info.relative_path}"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(folder, "inside the folder")


def test_missing_ok_does_not_start_afresh_in_the_folder(folder):
    with pytest.raises(CheckpointError, match="one checkpoint of another trainer"):
        load_flat(*build("plain"), folder, missing_ok=True)


def _refuse_together(rank, folder):
    model, opt = build("fsdp", seed=1, steps=1)
    before = local(model, opt)
    with pytest.raises(CheckpointError, match="checksum"):
        load_flat(model, opt, folder)
    dist.barrier()
    return local(model, opt) == before


def test_damage_to_one_ranks_part_stops_every_rank(folder):
    last_row = load(folder)["model"]["block.0.weight"][-1]
    file = folder / "__3_0.distcp"
    flip(file, file.read_bytes().index(last_row.numpy().tobytes()))
    assert launch(2, _refuse_together, folder) == [True, True]


def two_optimizers(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if p.ndim < 2]
    return [torch.optim.SGD(matrices, lr=0.1, momentum=0.9), torch.optim.AdamW(others)]


def equal_and_empty_groups(model):
    first, *others = model.parameters()
    return [torch.optim.AdamW([{"params": others}, {"params": []}, {"params": [first]}])]


def close_tensor_rates(model):
    first, *others = model.parameters()
    rates = torch.tensor(0.01), torch.tensor(0.01001)
    groups = [{"params": [first], "lr": rates[0]}, {"params": others, "lr": rates[1]}]
    return [torch.optim.AdamW(groups)]


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "optimizers_of", [two_optimizers, equal_and_empty_groups, close_tensor_rates]
)
def test_the_live_optimizers_say_what_belongs_together(tmp_path, optimizers_of, flatten):
    def go_on(model, optimizers):
        torch.manual_seed(5)
        for _ in range(2):
            model(torch.randint(11, (6,))).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return state_of(model)

    model, twin = tiny_model(0), tiny_model(1)
    optimizers, twins = optimizers_of(model), optimizers_of(twin)
    go_on(model, optimizers)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, moments = get_state_dict(model, optimizers, options=options)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
    load_flat(twin, twins, tmp_path)
    assert go_on(twin, twins) == go_on(model, optimizers)


class Counts:
    def __init__(self, count):
        self.state = {"seen": {"1": count}, "empty": {}, "parts": [{"a": count}, {}]}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_object_gets_its_keys_and_its_empty_dicts_back(tmp_path):
    dcp.save({"model": tiny_model(), "counts": Counts(5)}, checkpoint_id=tmp_path)
    counts = Counts(0)
    load_flat(tiny_model(), None, tmp_path, extra={"counts": counts})
    assert counts.state == Counts(5).state


@pytest.mark.parametrize("target", [None, "run", "all.pt"])
def test_an_app_keeps_its_step_and_its_scheduler_through_convert(tmp_path, target):
    model, opt = tiny_run(steps=3)
    weights, moments = get_state_dict(model, opt)
    sched = torch.optim.lr_scheduler.StepLR(opt, 7)
    app = {"model": weights, "optim": moments, "sched": sched.state_dict(), "epoch": 1}
    source = tmp_path / "step-300"
    dcp.save({"app": app}, checkpoint_id=source)
    if target:
        assert main(["convert", str(source), str(tmp_path / target)]) == 0
        source = tmp_path / target
    twin, twins_opt = tiny_run(seed=1)
    new = torch.optim.lr_scheduler.StepLR(twins_opt, 2)
    assert load_flat(twin, twins_opt, source, extra={"sched": new}).step == 300
    assert new.step_size == 7


def test_the_error_for_a_folder_of_such_folders_names_them(folder):
    folder.rename(folder.with_name("step-3"))
    with pytest.raises(CheckpointError, match="a folder in it: step-3"):
        load_flat(tiny_model(), None, folder.parent)


def test_a_resume_that_would_leave_out_the_scheduler_is_refused(run):
    def build_with_scheduler(steps):
        model, opt = tiny_run(steps=steps)
        return model, opt, torch.optim.lr_scheduler.StepLR(opt, 2)

    model, opt, sched = build_with_scheduler(steps=1)
    sched.last_epoch = 7
    weights, moments = get_state_dict(model, opt)
    app = {"model": weights, "optim": moments, "sched": sched.state_dict()}
    dcp.save({"app": app}, checkpoint_id=run)
    model, opt, sched = build_with_scheduler(steps=0)
    before = state_of(model, opt)
    for extra in ({}, {"scheduler": sched}):
        with pytest.raises(CheckpointError, match=r"holds state for 'app\.sched'"):
            load_flat(model, opt, run, extra=extra)
    assert state_of(model, opt) == before
    load_flat(model, None, run)
    load_flat(model, opt, run, extra={"sched": sched})
    assert sched.last_epoch == 7
