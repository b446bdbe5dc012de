"""Reading, forking and thinning a run that several ranks have saved."""

import pytest
import torch

from mmweights import Checkpointer, CheckpointError, load_flat, open_flat
from mmweights.cli.main import main
from tests.ranks.launch import launch
from tests.ranks.runs import build, local, whole
from tests.support import train


def _train(rank, kind, root, has_own_disk):
    model, opt = build(kind)
    average, _ = build(kind, seed=1, steps=1)  # Its statistics differ between the ranks.
    options = {"extra": {"ema": average}, "info": {"rank": rank}, "mirror": root / "mirror"}
    run = root / (f"disk{rank}" if has_own_disk else "disk0")
    with Checkpointer(model, opt, run, every=1, keep_optimizer=1, **options) as loop:
        for step in (1, 2, 3):
            train(model, opt)
            saved = loop.after_step(step)
    return saved.bytes, whole(model, opt), whole(average, opt)[0]


@pytest.mark.parametrize(("kind", "has_own_disk"), [("ddp", False), ("fsdp", True)])
def test_one_process_reads_what_ranks_have_saved_and_thinned(tmp_path, kind, has_own_disk):
    first, second = launch(2, _train, kind, tmp_path, has_own_disk)
    size, final, average = first
    mirror = tmp_path / "mirror"
    assert size == second[0] == sum(file.stat().st_size for file in mirror.glob("*3/*.bin"))
    assert {file.parent.name for file in tmp_path.glob("*/step*/optimizer*")} == {"step-00000003"}
    assert main(["verify", str(mirror)]) == 0

    model, opt = build("plain", seed=2)
    load_flat(model, None, mirror, step=1, key="ema")
    assert whole(model, opt)[0] == average
    load_flat(model, None, mirror)
    assert whole(model, opt)[0] == final[0]
    opened = open_flat(mirror, step=1)
    assert opened.info == {"rank": 0}
    assert opened.extra["ema"]["block.0.weight"].shape == (10, 8)


def _fork(rank, root):
    def train_to(last, path, seed, **options):
        model, opt = build("fsdp", seed)
        with Checkpointer(model, opt, path, every=1, **options) as loop:
            for step in range(loop.step + 1, last + 1):
                train(model, opt)
                loop.after_step(step)
        return local(model, opt)

    expected = train_to(4, root / "run", 0)
    assert train_to(4, root / "fork", 1, start_from=root / "run" / "step-00000002") == expected
    with pytest.raises(CheckpointError, match="does not exist"):
        train_to(1, root / "other", 1, start_from=root / "absent")

    model, opt = build("fsdp", seed=2)
    with Checkpointer(model, opt, root / "tuned", start_from=root / "weights.pt") as loop:
        return loop.step, whole(model, opt)[0]


def test_ranks_fork_a_run_and_start_from_weights(tmp_path):
    model, opt = build("plain", seed=3)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert launch(2, _fork, tmp_path) == [(0, whole(model, opt)[0])] * 2
