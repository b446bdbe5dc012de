"""The demo as a user meets it: real processes, a real Ctrl-C, and files that it cannot use."""

import os
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from mmweights import open_flat
from tests.forks import run_in_fork
from tests.support import ROOT, python

DEMO = ROOT / "tools" / "demo.py"
TEXT = "Déjà vu at the café.\nThe same line, and then the same line again.\nThe end."

demo = runpy.run_path(str(DEMO))


def run_demo(directory, *args):
    return run_in_fork(DEMO, *args, cwd=directory, check=False)


def sample_in(output):
    return output.split("Sample from ")[1].split("\n", 1)[1]


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_ctrl_c_and_a_rerun_end_as_an_uninterrupted_run_does(tmp_path):
    command = [sys.executable, DEMO, "--steps", "1000000", "--save-every", "10"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if line.startswith("step"))
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
        stopped = int(re.search(r"Stopped at step (\d+)", process.stdout.read())[1])

    steps = stopped + 30  # Far enough for the scheduler to lower the learning rate.
    resumed = run_demo(tmp_path, "--steps", steps)
    assert f"at step {stopped}." in resumed.stdout, resumed.stderr
    straight = run_demo(tmp_path, "--steps", steps, "--run", "straight")

    found, expected = open_flat(tmp_path / "demo-run"), open_flat(tmp_path / "straight")
    assert torch.equal(found["head.weight"], expected["embed.weight"])
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    assert sample_in(resumed.stdout) == sample_in(straight.stdout)


@pytest.fixture
def trained(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    demo["train"](tmp_path / "a.txt", tmp_path / "demo-run", 2, 1)
    return tmp_path / "demo-run"


def test_sampling_needs_only_the_checkpoint(trained, tmp_path):
    (tmp_path / "a.txt").unlink()
    done = run_demo(tmp_path, "--sample", "--prompt", "The same", "--length", 50)
    assert sample_in(done.stdout).strip().startswith("The same"), done.stderr
    with pytest.raises(demo["DemoError"], match=r"not in the training text: \['Z'\]"):
        demo["sample"](trained, "Zed", 5)


@pytest.mark.parametrize("other", [TEXT[::-1], TEXT + "XYZ"], ids=["same letters", "more letters"])
def test_a_different_text_is_refused(trained, tmp_path, other):
    (tmp_path / "b.txt").write_text(other, "utf-8")
    with pytest.raises(demo["DemoError"], match=r"(?s)different text.*a\.txt.*--run"):
        demo["train"](tmp_path / "b.txt", trained, 4, 1)


def test_an_error_is_one_line_and_leaves_no_run(tmp_path):
    done = python(DEMO, "absent.txt", cwd=tmp_path, check=False, timeout=120)
    assert done.returncode == 1
    assert done.stderr == "error: cannot read absent.txt: No such file or directory\n"
    assert not list(tmp_path.iterdir())


def test_sampling_before_training_says_so(tmp_path):
    with pytest.raises(demo["DemoError"], match="no checkpoint yet"):
        demo["sample"](tmp_path / "demo-run", "", 5)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    assert demo["read_text"](tmp_path / "a.txt") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"hello", "too short: it has 5 characters"),
        (bytes(range(256)) * 4, "not UTF-8: line 2 has the byte 0x80"),
        (bytes(1000), "zero bytes"),
        (TEXT.encode("latin-1"), "not UTF-8: line 1 has the byte 0xe9. Save it as UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8: line 1 has the byte 0xff"),
        ("Plain letters".encode("utf-16-le"), "UTF-16 do. Save it as UTF-8"),
    ],
    ids=["empty", "blank", "short", "binary", "zeros", "Latin-1", "UTF-16", "UTF-16 with no mark"],
)
def test_unusable_files_are_refused_with_the_reason(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(demo["DemoError"], match=message):
        demo["read_text"](tmp_path / "a.txt")
