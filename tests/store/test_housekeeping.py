"""What is left to do once a checkpoint is durable never stops training, or leaves false damage."""

import errno
import fcntl
import os
import signal
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

from mmweights import CheckpointError, CheckpointWarning, load_flat, open_flat, save, save_flat
from mmweights.cli.main import main
from mmweights.store import fs
from tests.mounts import as_user, mounted, wait_until
from tests.state.resuming import mapped_from
from tests.store.scenarios import contents, get, leftovers, put, state
from tests.support import python, steps_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mounts, and other users")


def test_a_checkpoint_that_cannot_be_retired_is_named_once_and_tried_again(run, monkeypatch):
    def as_on_wsl(source, target, rename=fs.rename):
        if source.name == "step-00000001":
            raise PermissionError(errno.EACCES, "Permission denied")
        rename(source, target)

    put(run, 1)
    with mock.patch.object(fs, "rename", as_on_wsl):
        with pytest.warns(CheckpointWarning, match="step-00000001: Permission denied"):
            put(run, 2, keep=1)
        put(run, 3, keep=1)
        assert contents(run) == {1: 1, 3: 3}
        assert main(["prune", str(run), "--keep", "1"]) == 1
    put(run, 4, keep=1)
    assert contents(run) == {4: 4}


@pytest.mark.once
@pytest.mark.parametrize("mode", [0o755, 0o700])
def test_what_another_user_left_stays_and_does_not_stop_the_run(mode):
    with tempfile.TemporaryDirectory() as folder:
        (run := Path(folder)).chmod(0o777)
        (run / "lost+found").mkdir(0o700)
        state(0)  # Its first call imports files that the other user may be unable to read.
        with as_user(), pytest.raises(CheckpointError, match="no mmweights checkpoint"):
            get(run)
        put(run, 1).path.chmod(mode)
        (run / ".spare").mkdir(mode)
        with as_user(), warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            for step in (2, 3, 4):
                put(run, step, keep=1)
        assert contents(run) == {1: 1, 4: 4}
        assert len(heard) == (mode == 0o755)  # One that cannot be read is never due.


@pytest.mark.once
def test_a_later_step_that_may_not_be_read_is_not_taken_for_damaged():
    with tempfile.TemporaryDirectory() as folder:
        (run := Path(folder)).chmod(0o777)
        for file in put(run, 5).path.glob("*.bin"):
            file.chmod(0o600)
        with as_user(), pytest.raises(PermissionError, match="step-00000005"):
            put(run, 2)
        assert contents(run) == {5: 5}


@pytest.mark.once
def test_a_run_that_was_baked_into_an_image_goes_on(tmp_path):
    for step in (1, 2, 9):
        put(tmp_path / "lower" / "run", step)
    (tmp_path / "lower/run/step-00000002/notes.txt").write_text("mine")
    with mounted("overlayfs", tmp_path) as point:
        put(point / "run", 3, overwrite=True, keep=1)
        assert contents(point / "run") == {3: 3}
        assert steps_in(point / "run") == [2, 3]
        assert not list(point.glob("run/step-00000002/*.bin"))


def test_weights_that_are_in_use_keep_their_values_and_leave_no_damage(run):
    put(run, 1, size=9000)
    weight, weights = open_flat(run)["weight"], open_flat(run)
    for step in (2, 3):
        put(run, step, size=9000, keep=1)
    assert (weights["weight"] == 1).all()
    del weights
    put(run, 4, size=9000, keep=1)
    assert (weight == 1).all()
    wait_until(lambda: not list(run.glob("*/.fuse_hidden*")))
    put(run, 5, size=9000, keep=1)
    assert (steps_in(run), leftovers(run)) == ([5], [])


@pytest.mark.parametrize("sidecar", ["._{}", "{}:Zone.Identifier", "{}.sha256"])
def test_sidecars_outlive_their_checkpoint_and_are_not_taken_for_one(run, sidecar):
    dropped = put(run, 8).path
    theirs = [dropped / sidecar.format(name) for name in os.listdir(dropped)]
    for path in theirs:
        path.write_text("mine")
    put(run, 2, overwrite=True)
    assert (put(run, None, value=3).step, contents(run)) == (3, {2: 2, 3: 3})
    put(run, 8)
    assert get(run) == (8, 8)
    assert all(path.exists() for path in theirs) and not (dropped / ".retired").exists()


@pytest.mark.once
def test_a_lock_that_holds_on_one_host_only_does_not_cost_another_its_draft(tmp_path):
    def elsewhere(*_):
        with mock.patch("socket.gethostname", return_value="another-host"):
            put(there / "run", 1, again=(there / "run" / "step-00000001").exists())

    with mounted("FUSE", tmp_path, "a") as here, mounted("FUSE", tmp_path, "b") as there:
        put(here / "run", 2, progress=elsewhere)
    assert contents(tmp_path / "server" / "run") == {1: 1, 2: 2}


def test_a_lock_file_that_nfs_calls_stale_is_opened_again(run, monkeypatch):
    stale = OSError(errno.ESTALE, "Stale file handle")
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=[stale, None]))
    put(run, 1)
    assert (contents(run), fcntl.flock.call_count) == ({1: 1}, 2)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOSYS], ids=["gcsfuse", "Mountpoint"])
def test_a_mount_that_cannot_rename_a_directory_is_refused_before_any_data(run, monkeypatch, code):
    def rename(source, target, real=fs.rename):
        if source.is_dir() and os.listdir(source):
            raise OSError(code, os.strerror(code))
        real(source, target)

    monkeypatch.setattr(fs, "rename", rename)
    with pytest.raises(CheckpointError, match=r"cannot rename a directory.*local disk"):
        put(run, 1, progress=lambda *_: pytest.fail("data was written"))
    assert os.listdir(run) == []


@pytest.mark.once
@pytest.mark.parametrize("lacking", ["blocks", "inodes"])
def test_a_full_disk_does_not_block_what_makes_room(tmp_path, lacking):
    def fill():
        with suppress(OSError):
            for _ in range(5000):
                with tempfile.NamedTemporaryFile(dir=disk, delete=False, buffering=0) as file:
                    while lacking == "blocks":
                        file.write(bytes(4096))

    with mounted("small ext4", tmp_path) as disk:
        for step in (1, 2, 3):
            put(disk / "run", step, size=30_000, keep=2)
        assert (disk / "run" / ".spare").exists()
        fill()
        save([torch.ones(4)] if lacking == "blocks" else [], disk / "final")
        fill()
        assert main(["prune", str(disk / "run"), "--keep", "1"]) == 0
        assert steps_in(disk / "run") == [3]


@pytest.mark.parametrize("call", ["sync_file", "sync_directory"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_save_under_a_name_that_never_comes_again_leaves_nothing(tmp_path, call):
    save([torch.ones(4)], tmp_path / "first")
    if not (pid := os.fork()):
        setattr(fs, call, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        save([torch.zeros(4)], tmp_path / "first")
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    save([], tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]
    assert len(os.listdir(tmp_path / "first")) == 2


def test_a_failed_background_save_is_heard_though_another_thread_has_saved_since(run):
    inside, go_on = threading.Event(), threading.Event()

    class Held:
        load_state_dict = print

        def state_dict(self):
            inside.set()
            return go_on.wait()

    options = {"extra": {"held": Held()}, "blocking": False}
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(save_flat, *state(1), run, **options)
        inside.wait()
        with mock.patch.object(fs, "sync_file", side_effect=OSError(errno.EIO, "I/O error")):
            put(run, 1, blocking=False)._job.join()
        go_on.set()
        with pytest.raises(OSError, match="I/O error"):
            other.result()
    put(run, 2)
    assert steps_in(run) == [1, 2]  # The call that heard of it did its own save too.


@pytest.mark.once
def test_nothing_is_mapped_on_fuse(tmp_path):
    with mounted("FUSE", tmp_path) as point:
        put(point / "run", 1, size=9000)
        model, weight = state(0, 9000)[0], open_flat(point / "run")["weight"]
        load_flat(model, None, point / "run", assign=True)
        assert torch.equal(model.weight, weight) and not mapped_from(point)


@pytest.mark.once
def test_a_script_that_ends_with_weights_open_ends_quietly(run):
    put(run, 1)
    assert python("-c", f"import mmweights; w = mmweights.open_flat({str(run)!r})").stderr == ""
