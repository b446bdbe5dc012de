"""Save to a mirror and look at what it holds, whether it is a directory or a bucket."""

import os

from torch import nn

from mmweights import checkpoints, load_flat, save_flat
from mmweights.arguments import to_location
from mmweights.mirror import remote
from mmweights.mirror.remote import Mirror
from mmweights.run import background
from mmweights.store import directory


def backend_of(mirror):
    """Return the object that reads and writes the files of this mirror."""
    return Mirror.at(to_location(mirror)).backend


def keys(mirror):
    """Return the paths of all files in this mirror, relative to it and sorted."""
    return sorted(backend_of(mirror).items(""))


def restart():
    """Forget all that this process knows of runs and mirrors, and their unreported failures."""
    for work in background._by_process.get(os.getpid(), {}).values():
        work.join_uploads()
    background._by_process.get(os.getpid(), {}).clear()
    directory._known.clear()
    remote._mirrors.clear()


def state(value):
    model = nn.Linear(40, 40)
    model.weight.requires_grad_(False).fill_(7)
    model.bias.data.fill_(value)
    return model


def put(run, mirror, step, value=None, **options):
    return save_flat(
        state(step if value is None else value), None, run, step=step, mirror=mirror, **options
    )


def newest(run, mirror, **options):
    loaded = load_flat(model := state(-1), None, run, mirror=mirror, **options)
    return loaded.step, model.bias[0].item()


def steps(mirror):
    return [checkpoint.step for checkpoint in checkpoints(mirror)]
