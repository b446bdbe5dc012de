import json
import math
import os
import pty
import subprocess
import sys

import pytest
import torch

from mmweights import save, save_flat
from mmweights.cli.main import main
from tests.support import ROOT, flip, python, steps_in, tiny_run, train


@pytest.fixture
def cli(capsys):
    def call(*args, code=0):
        assert main([str(arg) for arg in args]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in args else out + err

    return call


@pytest.fixture
def trained(run):
    model, opt = tiny_run()
    for step, metric in [(1, 0.5), (2, 0.9), (3, 0.7), (4, math.nan)]:
        train(model, opt)
        save_flat(model, opt, run, step=step, metric=metric, keep=None, extra={"vocab": "abc"})
    return model


def test_inspect_shows_step_sizes_settings_tensors_and_ties(cli, run, trained):
    words = [line.split() for line in cli("inspect", run).splitlines()]
    assert ["step", "4"] in words
    assert ["optimizer", "AdamW"] in words
    assert ["tie", "0.weight", "=", "4.weight"] in words
    assert any(line[:3] == ["group", "0", "lr=0.01"] for line in words)
    file = next((run / "step-00000004").glob("model-*")).name
    assert ["1.weight", "float32", "[8,", "8]", file, "384"] in words


def test_inspect_json_points_at_the_real_bytes(cli, run, trained):
    result = cli("inspect", run, "--json", "--filter", "1.w*")
    (tensor,) = result["tensors"]
    data = (run / "step-00000004" / tensor["file"]).read_bytes()
    assert (
        data[tensor["offset"] :][: tensor["bytes"]] == trained[1].weight.detach().numpy().tobytes()
    )
    assert result["bytes"]["model"] == len(data)
    assert result["metric"] == "nan"
    assert cli("inspect", run, "--json", "--step", "best")["step"] == 1


def test_a_filter_finds_a_tied_tensor_by_its_other_name(cli, run, trained):
    assert [
        t["name"] for t in cli("inspect", run, "--json", "--filter", "4.weight")["tensors"]
    ] == ["0.weight"]


def test_control_characters_are_shown_escaped(cli, tmp_path):
    save({"a\x1b[2J\n\udc80": torch.ones(1)}, tmp_path / "t")
    assert "a\\x1b[2J\\n\\udc80" in cli("inspect", tmp_path / "t")


def test_stats_find_where_a_run_blew_up(cli, tmp_path):
    values = torch.tensor([1.0, -3.0, math.nan, math.inf, 5.0, -math.inf])
    big = torch.arange(700_000).to(torch.int32)
    save({"w": values.bfloat16(), "big": big, "empty": torch.empty(0)}, tmp_path / "t")
    stats = {
        t["name"]: t["stats"]
        for t in cli("inspect", tmp_path / "t", "--stats", "--json")["tensors"]
    }
    assert stats["w"] == {"min": -3, "max": 5, "mean": 1, "nan": 1, "inf": 2}
    assert stats["big"] == {"min": 0, "max": 699_999, "mean": 349_999.5, "nan": 0, "inf": 0}
    assert stats["empty"]["mean"] is None
    assert "mean" in cli("inspect", tmp_path / "t", "--stats")


@pytest.mark.parametrize("command", [["inspect"], ["ls"], ["verify"], ["prune", "--keep", "9"]])
def test_commands_that_read_no_values_import_no_torch(run, trained, command):
    imported = python("-X", "importtime", "-m", "mmweights", *command, run).stderr
    modules = {line.split("|")[-1].strip() for line in imported.splitlines()}
    assert "msgpack" in modules
    assert "torch" not in modules


def test_the_script_in_tools_inspects(run, trained, tmp_path):
    done = python(ROOT / "tools" / "inspect_manifest.py", run, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["step"] == 4


def test_ls_marks_newest_best_and_damaged(cli, run, trained):
    next((run / "step-00000004").glob("optimizer-*")).unlink()
    rows = cli("ls", run, "--json")["checkpoints"]
    marks = {r["step"]: [m for m in ("newest", "best", "damaged") if r[m]] for r in rows}
    assert marks == {1: ["best"], 2: [], 3: ["newest"], 4: ["damaged"]}
    assert cli("ls", run).splitlines()[1].endswith("best")


def test_ls_counts_shared_files_once(cli, run):
    model = torch.nn.Linear(512, 512).requires_grad_(False)
    for _ in range(2):
        save_flat(model, path=run)
    first, second = cli("ls", run, "--json")["checkpoints"]
    assert min(first["bytes"], second["bytes"], first["disk_bytes"]) > 1 << 20
    assert second["disk_bytes"] < 1 << 16


def test_verify_names_just_the_damaged_tensors(cli, run, trained):
    assert cli("verify", run).count(": intact") == 4
    flip(next((run / "step-00000002").glob("model-*")), 384)
    results = cli("verify", run, "--json", code=3)["checkpoints"]
    assert [r["damaged_tensors"] for r in results] == [[], ["1.weight"], [], []]
    assert "1.weight" in cli("verify", run / "step-00000002", code=3)


def test_verify_checks_the_padding_too(cli, run, trained):
    flip(next((run / "step-00000002").glob("model-*")), 383)
    assert "DAMAGED" in cli("verify", run, code=3)


def test_diff_measures_the_change(cli, tmp_path):
    same = torch.tensor([math.nan, 1.0])
    a = {
        "same": same,
        "moved": torch.tensor([3.0, 4.0]),
        "gone": torch.ones(1),
        "grown": torch.ones(1),
    }
    b = {
        "same": same,
        "moved": torch.tensor([3.0, 4.5]),
        "new": torch.ones(1),
        "grown": torch.ones(2),
    }
    save(a, tmp_path / "a")
    save(b, tmp_path / "b")
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert (result["added"], result["removed"], result["unchanged"]) == (["new"], ["gone"], 1)
    moved, grown = result["changed"]
    assert (moved["elements"], moved["max_abs"], moved["relative"]) == (1, 0.5, pytest.approx(0.1))
    assert grown["shape"] == [[1], [2]]
    assert "[1] to [2]" in cli("diff", tmp_path / "a", tmp_path / "b", "--exit-code", code=3)
    assert "0 changed" in cli("diff", tmp_path / "a", tmp_path / "a", "--exit-code")


def test_diff_can_leave_out_the_optimizer(cli, run, trained):
    both = run / "step-00000001", run / "step-00000002"
    for flags, expected in ([], True), (["--weights"], False):
        names = [c["name"] for c in cli("diff", *both, "--json", *flags)["changed"]]
        assert "4.weight" in names
        assert ("optimizer.1.weight.exp_avg" in names) == expected


def test_prune_keeps_the_newest_and_the_best(cli, run, trained):
    assert cli("prune", run, "--keep", 1, "--dry-run").count("would remove") == 2
    assert steps_in(run) == [1, 2, 3, 4]
    cli("prune", run, "--keep", 1)
    assert sorted(os.listdir(run)) == ["step-00000001", "step-00000004"]


def test_prune_does_not_count_a_damaged_checkpoint(cli, run, trained):
    flip(next((run / "step-00000004").glob("model-*")))
    cli("prune", run, "--keep", 1, "--keep-best", 0)
    assert steps_in(run) == [3, 4]


@pytest.mark.parametrize(
    "command", [["inspect"], ["ls"], ["verify"], ["diff", "."], ["prune", "--keep", "1"]]
)
def test_a_wrong_path_is_one_line_and_exit_code_1(cli, tmp_path, command):
    assert cli(*command, tmp_path / "typo", code=1).startswith("mmweights: error: there is no")
    assert not (tmp_path / "typo").exists()


def test_a_closed_pipe_is_quiet(run, trained):
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "mmweights", "inspect", run]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_is_drawn_on_a_terminal_only(cli, run, trained, monkeypatch):
    import tqdm

    totals = []
    monkeypatch.setattr(tqdm.tqdm, "update", lambda bar, count: totals.append(bar.total))
    cli("verify", run)
    assert not totals
    leader, follower = pty.openpty()
    with open(leader), open(follower, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        cli("verify", run)
    assert totals[0] == next(run.glob("*1/model-*")).stat().st_size
