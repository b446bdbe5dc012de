"""Going back past damaged checkpoints."""

import pytest
import torch

from mmweights import CheckpointWarning, load_flat, save_flat
from mmweights.mirror.folder import Folder
from mmweights.store import fs
from tests.support import flip

COUNT = 40


@pytest.mark.parametrize("place", ["run", "mirror"])
@pytest.mark.parametrize("harm", ["data", "manifest", "no manifest"])
def test_each_damaged_checkpoint_costs_a_few_calls(tmp_path, monkeypatch, place, harm):
    model = torch.nn.Linear(2, 2)
    for step in range(1, COUNT + 1):
        path = save_flat(model, None, tmp_path / place, step=step).path
        if step == 1:
            continue
        if harm == "no manifest" and place == "run":
            (path / "manifest.msgpack").unlink()
        else:
            flip(next(path.glob("model-*" if harm == "data" else "manifest*")), 10)
    calls = []
    for owner, name in ((fs, "list_directory"), (fs, "open_file"), (Folder, "read")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: calls.append(1) or real(*args))
    mirror = tmp_path / "mirror" if place == "mirror" else None
    with pytest.warns(CheckpointWarning, match="Skipped a damaged"):
        assert load_flat(model, None, tmp_path / "run", mirror=mirror).step == 1
    assert len(calls) < 15 * COUNT
