"""A save writes over the retired checkpoint's files, but only those that nobody else can see."""

import mmap
import os
import subprocess
import sys

import pytest
import torch

from mmweights import load_flat, open_flat, save_flat
from mmweights.cli.main import main
from mmweights.format.records import WINDOW
from mmweights.store import fs
from tests.support import python, state_of, tiny_run, train

pytestmark = pytest.mark.usefixtures("only_where_files_are_reused")


def rotate(run, model, opt, times):
    for _ in range(times):
        train(model, opt)
        saved = save_flat(model, opt, run, keep=1)
    return next(saved.path.glob("model-*"))


def test_the_retired_files_are_written_over(run):
    model, opt = tiny_run()
    # A path descriptor pins the inode's number, without counting as a reader.
    pin = os.open(rotate(run, model, opt, 1), os.O_PATH)
    assert os.path.samestat(rotate(run, model, opt, 2).stat(), os.fstat(pin))
    os.close(pin)
    other = tiny_run(seed=1)
    load_flat(*other, run)
    assert state_of(*other) == state_of(model, opt)


def test_a_window_that_left_the_cache_is_written_without_being_read(run, monkeypatch):
    model = torch.nn.Linear(2048, 1024, bias=False)  # Two windows.
    for _ in range(2):
        save_flat(model, None, run, keep=1)
    with open(next(run.glob(".spare/model-*"))) as file:
        file.buffer.read()
        os.posix_fadvise(file.fileno(), WINDOW, 0, os.POSIX_FADV_DONTNEED)
        if subprocess.check_output(["stat", "-fc%T", run], text=True).strip() == "tmpfs":
            pytest.skip("tmpfs has nothing but the cache")
    written, write = [], fs.write
    monkeypatch.setattr(fs, "write", lambda *a: (written.append((len(a[1]), a[2])), write(*a)))
    model.weight.data.add_(1)
    save_flat(model, None, run, keep=1)
    assert written[:-1] == [(WINDOW, WINDOW)]  # The last is the manifest.
    assert torch.equal(open_flat(run)["weight"], model.weight)


def test_a_reused_file_takes_a_new_size_and_layout(run):
    model, _ = tiny_run()
    for size in 300, 7, 1000, 65, 3, 129:
        model.register_buffer("varies", model[0].weight.new_full((size,), -1.1))
        save_flat(model, path=run, keep=1)
        assert main(["verify", str(run)]) == 0


@pytest.mark.parametrize("holder", ["open", "mapped", "linked", "another program"])
def test_a_file_in_use_is_left_alone(run, tmp_path, holder):
    model, opt = tiny_run()
    file = rotate(run, model, opt, 1)
    expected = file.read_bytes()
    with open(file, "rb") as opened:
        if holder == "open":
            held = os.fdopen(os.dup(opened.fileno()), "rb")
        elif holder == "mapped":
            held = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        elif holder == "linked":
            os.link(file, tmp_path / "backup")
        else:
            code = f"import os; input(); os.write(1, os.read({opened.fileno()}, 1 << 20))"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen(
                [sys.executable, "-c", code], pass_fds=[opened.fileno()], **pipes
            )
    rotate(run, model, opt, 3)
    if holder == "linked":
        assert (tmp_path / "backup").read_bytes() == expected
    elif holder == "another program":
        assert child.communicate(b"\n")[0] == expected
    else:
        with held:
            assert held.read() == expected


def test_two_runs_that_take_turns_both_reuse_their_files(tmp_path):
    model, opt = tiny_run()
    pins = {name: os.open(rotate(tmp_path / name, model, opt, 1), os.O_PATH) for name in "ab"}
    for _ in range(2):
        files = {name: rotate(tmp_path / name, model, opt, 1) for name in "ab"}
    for name, pin in pins.items():
        assert os.path.samestat(files[name].stat(), os.fstat(pin))
        os.close(pin)


def test_only_a_few_of_many_runs_keep_a_spare(tmp_path):
    for name in [*"abcdefgh"] * 2:
        rotate(tmp_path / name, *tiny_run(), 1)
    assert sorted(path.parent.name for path in tmp_path.glob("*/.spare")) == [*"efgh"]


def test_a_run_that_is_no_longer_saved_to_gives_its_spare_back(tmp_path):
    model, opt = tiny_run()
    for name in "abc":
        rotate(tmp_path / name, model, opt, 3)
    assert [path.parent.name for path in tmp_path.glob("*/.spare")] == ["c"]
    assert len(os.listdir(tmp_path / "c/.spare")) == 2


def test_no_spare_is_kept_when_the_disk_is_short(run, monkeypatch):
    rotate(run, *tiny_run(), 2)
    monkeypatch.setattr(fs, "free_space", lambda path: 1000)
    rotate(run, *tiny_run(), 1)
    assert os.listdir(run) == ["step-00000003"]


@pytest.mark.once
def test_the_spare_is_given_back_at_exit_also_by_a_worker_process(tmp_path):
    script = """
import multiprocessing, os, sys, torch
from mmweights import save_flat
def work(run):
    for _ in range(3):
        save_flat(torch.nn.Linear(2, 2), path=run, keep=1)
    assert os.path.isdir(run + "/.spare")
work(sys.argv[1] + "/parent")
child = multiprocessing.get_context("fork").Process(target=work, args=[sys.argv[1] + "/child"])
child.start(), child.join()
assert child.exitcode == 0 and os.path.isdir(sys.argv[1] + "/parent/.spare")
"""
    python("-c", script, tmp_path)
    assert os.listdir(tmp_path / "parent") == os.listdir(tmp_path / "child") == ["step-00000003"]
