"""Milestones, runs that diverge, and rolling back."""

import json
import re

import pytest
import torch

from mmweights import CheckpointError, CheckpointWarning, checkpoints, load_flat, save_flat
from mmweights.cli.main import main
from tests.support import steps_in, tiny_run

pytestmark = pytest.mark.once


def test_milestones_are_never_retired(run):
    for _ in range(7):
        save_flat(*tiny_run(), run, keep=1, keep_every=3)
    save_flat(*tiny_run(), run, keep=1, metric=0.5)
    assert main(["prune", str(run), "--keep=1"]) == 0
    found = checkpoints(run)
    assert [(c.step, c.metric) for c in found] == [(3, None), (6, None), (8, 0.5)]
    assert found[0].path == run / "step-00000003"
    assert found[0].time < found[1].time
    assert checkpoints(run / "absent") == []


def test_a_run_that_diverges_keeps_its_last_finite_step_and_can_go_back(run, capsys):
    model, opt = tiny_run()
    for _ in range(2):
        save_flat(model, opt, run, keep=None, extra={"epoch": 4})
    model[1].weight.data[3, 5] = torch.nan
    for _ in range(3):
        with pytest.warns(CheckpointWarning, match="NaN or infinity"):
            save_flat(model, opt, run, keep=2)
    assert steps_in(run) == [2, 4, 5]
    with pytest.raises(CheckpointError, match=r"NaN or infinity\. The last finite step is 2"):
        load_flat(model, opt, run)
    for command in ("ls", "verify"):
        assert main([command, str(run)]) == 0
        assert capsys.readouterr().out.count("not finite") == 2
    assert main(["prune", str(run), "--after=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kept"] == [str(run / "step-00000002")]
    assert load_flat(model, opt, run).step == 2
    assert main(["inspect", str(run)]) == 0
    assert re.search(r"\n  epoch +4\n", capsys.readouterr().out)
