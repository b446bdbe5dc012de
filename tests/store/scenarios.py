"""Each way to change a run, on a state so plain that any mix of two saves shows."""

import errno
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from mmweights import CheckpointError, load, load_flat, save, save_flat
from mmweights.cli.main import main
from mmweights.format import manifest
from mmweights.format.records import MANIFEST
from mmweights.state.hidden.lineage import Lineage
from mmweights.state.live import Live
from mmweights.store import fs, listing, rollbacks, spare
from mmweights.store.checkpoint import directory_name

FROZEN = torch.arange(1024.0)  # Large enough for a file of its own, which saves then share.


def state(value, size=20):
    """A model and an optimizer in which every trained number is `value`."""
    model = nn.Module()
    model.weight = nn.Parameter(torch.full((size,), float(value)))
    model.frozen = nn.Parameter(FROZEN.clone(), requires_grad=False)
    opt = torch.optim.SGD([model.weight], lr=0.1, momentum=0.9)
    opt.state[model.weight]["momentum_buffer"] = torch.full((size,), float(value))
    return model, opt


def adopt(model, checkpoint):
    """Make a model the owner of a checkpoint, as a load would, with no call that tests watch."""
    data = (checkpoint / MANIFEST).read_bytes()
    Lineage(Live.gather(model, None, None).models.values()).add(manifest.decode_header(data, "").id)


def put(run, step, value=None, size=20, again=False, **options):
    """With `again`, the model that saves is one that has had this step before."""
    value = step if value is None else value
    model, opt = state(value, size)
    if again:
        adopt(model, run / directory_name(step))
    return save_flat(model, opt, run, step=step, extra={"value": value}, **options)


def get(path, size=20, **options):
    """The step and the value of a checkpoint, all of which must come from one save."""
    model, opt = state(-1, size)
    model.frozen.data.zero_()
    loaded = load_flat(model, opt, path, rng=False, **options)
    value = loaded.extra["value"]
    assert (model.weight == value).all()
    assert (opt.state[model.weight]["momentum_buffer"] == value).all()
    assert torch.equal(model.frozen, FROZEN)
    return loaded.step, value


def get_weights(path, **options):
    """As `get`, with no optimizer."""
    model, _ = state(-1)
    model.frozen.data.zero_()
    loaded = load_flat(model, None, path, **options)
    assert (model.weight == loaded.extra["value"]).all()
    assert torch.equal(model.frozen, FROZEN)
    return loaded.step, loaded.extra["value"]


def put_tree(run, value):
    """Negative values make a checkpoint with no data file."""
    save({"value": value, "data": torch.full((9,), value) if value > 0 else None}, run / "tree")


def contents(run):
    """The value at each step of a run; what save() wrote counts as step 0. All must load."""
    found = dict(get(checkpoint.path) for checkpoint in listing.scan(run))
    if (run / "tree").exists():
        tree = load(run / "tree")
        assert tree["value"] < 0 or (tree["data"] == tree["value"]).all()
        found[0] = tree["value"]
    return found


def with_optimizers(run, scan=listing.scan):
    """As `contents`, with each optimizer that has not been dropped under minus its step."""
    found = {}
    for checkpoint in scan(run):
        found.update([get_weights(checkpoint.location)])
        if not checkpoint.is_thinned:
            step, value = get(checkpoint.location)
            found[-step] = value
    return found


def leftovers(run):
    """What is in a run besides its checkpoints, its marks, the spare, and the tests' files."""
    hidden = [path.name for path in run.glob(".*")]
    found = [name for name in hidden if name != spare.NAME and not rollbacks.marked([name])]
    for directory in (*run.glob("step-*"), *run.glob("tree")):
        ids = {path.name.split("-")[1] for path in directory.glob("*.bin")}
        found += [f"strays in {directory.name}"] * (len(ids) > 1)
    for checkpoint in listing.scan(run):
        if checkpoint.is_thinned:
            found += [path.name for path in checkpoint.path.glob("optimizer-*")]
    return found


@dataclass(frozen=True)
class Scenario:
    prepare: Callable[[Path], object]
    act: Callable[[Path], object]
    old: dict
    new: dict
    read: Callable[[Path], dict] = contents

    def check(self, found, finished):
        """The run is the old or the new one, except that it may be part-way through retiring."""
        if finished or found == self.old:
            assert found == (self.new if finished else self.old)
            return
        assert self.new.items() <= found.items() <= self.new.items() | self.old.items()
        newest = max(found)
        assert newest == max(self.new) or newest == max(self.old)

    def go_on(self, run):
        """The next save, and what it adds."""
        if 0 in self.new:
            put_tree(run, 99)
            return {0: 99}
        put(run, 99, keep_optimizer=1 if self.read is with_optimizers else None)
        return {99: 99}


def steps(*numbers, **options):
    return lambda run: [put(run, step, **options) for step in numbers]


def overlapped(run, step):
    put(run, step, keep=1, blocking=False, overlap=True).wait()


def with_notes(run):
    (put(run, 1).path / "notes.txt").write_text("mine")


def with_link(run):
    put(run, 1)
    elsewhere = shutil.move(put(run, 3).path, run.parent / "elsewhere")
    os.symlink(Path("..") / elsewhere.name, run / "step-00000003")


def in_an_image(run):
    """As on overlayfs, where a directory of a lower layer cannot be renamed."""

    def rename(source, target, real=fs.rename):
        if source.name == "step-00000001":
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        real(source, target)

    with mock.patch.object(fs, "rename", rename):
        put(run, 2, keep=1)


def prune(run, option="--keep=1"):
    status = main(["prune", str(run), option])
    if status == 130:
        raise KeyboardInterrupt
    if status:
        raise CheckpointError("prune reported a failure")


# From the third save on, with keep=1, a save links the frozen file and writes over spare files.
SCENARIOS = {
    "first": Scenario(steps(), steps(1), {}, {1: 1}),
    "reuse and share": Scenario(steps(1, 2, keep=1), steps(3, keep=1), {2: 2}, {3: 3}),
    "background": Scenario(
        steps(1, 2, keep=1), lambda run: put(run, 3, keep=1, blocking=False).wait(), {2: 2}, {3: 3}
    ),
    "overlap": Scenario(
        lambda run: [overlapped(run, step) for step in (1, 2)],
        lambda run: overlapped(run, 3),
        {2: 2},
        {3: 3},
    ),
    "plain": Scenario(steps(1, 2, keep=1), steps(3, keep=1, io="plain"), {2: 2}, {3: 3}),
    "same step": Scenario(steps(1), steps(1, value=7, again=True, keep=1), {1: 1}, {1: 7}),
    "overwrite": Scenario(steps(2, 3), steps(1, overwrite=True), {2: 2, 3: 3}, {1: 1}),
    "overwrite a link": Scenario(with_link, steps(2, overwrite=True), {1: 1, 3: 3}, {1: 1, 2: 2}),
    "retire around notes": Scenario(with_notes, steps(2, keep=1), {1: 1}, {2: 2}),
    "retire in place": Scenario(steps(1), in_an_image, {1: 1}, {2: 2}),
    "prune": Scenario(steps(1, 2), prune, {1: 1, 2: 2}, {2: 2}),
    "prune a step": Scenario(steps(1, 2), lambda run: prune(run, "--step=1"), {1: 1, 2: 2}, {2: 2}),
    "thin": Scenario(
        steps(1, 2, keep_optimizer=1),
        steps(3, keep_optimizer=1),
        {1: 1, 2: 2, -2: 2},
        {1: 1, 2: 2, 3: 3, -3: 3},
        with_optimizers,
    ),
    "thin by prune": Scenario(
        steps(1, 2),
        lambda run: prune(run, "--keep-optimizer=1"),
        {1: 1, -1: 1, 2: 2, -2: 2},
        {1: 1, 2: 2, -2: 2},
        with_optimizers,
    ),
    "first tree": Scenario(steps(), lambda run: put_tree(run, 1), {}, {0: 1}),
    "tree": Scenario(lambda run: put_tree(run, 1), lambda run: put_tree(run, 2), {0: 1}, {0: 2}),
    "tree of no tensors": Scenario(
        lambda run: put_tree(run, -1), lambda run: put_tree(run, -2), {0: -1}, {0: -2}
    ),
}
