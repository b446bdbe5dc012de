"""A mirror ends up holding what the run keeps, whatever has gone wrong before."""

import errno
import os
import shutil
from unittest import mock

import pytest
import torch

from mmweights import Checkpointer, CheckpointError, CheckpointWarning, save_flat
from mmweights.errors import MirrorError
from mmweights.mirror import folder
from mmweights.mirror.remote import Mirror
from mmweights.store import fs
from tests.forks import call_in_fork
from tests.mirror.places import backend_of, keys, newest, put, state, steps
from tests.support import flip, steps_in


def leave_unsent(run):
    for step, metric in ((10, 0.5), (11, 0.1), (12, 0.7), (13, 0.9)):
        put(run, None, step, keep=1, keep_every=10, metric=metric)


def test_the_first_save_after_a_restart_sends_the_best_and_the_milestones(run, mirror):
    leave_unsent(run)
    put(run, mirror, 14, keep=1).wait()
    assert steps(mirror) == steps_in(run) == [10, 11, 14]


def test_a_checkpointer_sends_them_with_no_save(run, mirror):
    leave_unsent(run)
    with Checkpointer(state(0), None, run, mirror=mirror):
        pass
    assert steps(mirror) == steps_in(run) == [10, 11, 13]


def test_a_checkpoint_that_has_rotted_on_the_disk_is_not_sent(run, tmp_path):
    leave_unsent(run)
    flip(next(run.glob("step-00000010/model-*-0.bin")))
    with pytest.warns(CheckpointWarning, match="step-00000010 is damaged"):
        put(run, tmp_path / "mirror", 14, keep=1).wait()
    put(run, tmp_path / "mirror", 15, keep=1).wait()
    assert steps(tmp_path / "mirror") == [11, 15]


def test_the_mirror_keeps_its_own_best_beside_that_of_a_new_disk(run, mirror):
    put(run, mirror, 1, keep=1, metric=0.1).wait()
    shutil.rmtree(run)
    for step, metric in ((2, 0.5), (3, 0.7), (4, 0.9)):
        put(run, mirror, step, keep=1, metric=metric).wait()
    assert steps(mirror) == [1, 2, 4]


def test_a_step_that_was_overwritten_during_an_outage_is_not_the_best(run, tmp_path):
    put(run, mirror := tmp_path / "mirror", 5, metric=0.1).wait()
    with mock.patch.object(folder.Folder, "send", side_effect=MirrorError("down")):
        for step, metric in ((5, 0.9), (6, 0.5), (7, 0.7)):
            with pytest.raises(CheckpointError, match="down"):
                put(run, mirror, step, keep=1, metric=metric, overwrite=step == 5).wait()
    assert newest(run, mirror, step="best") == (6, 6)
    put(run, mirror, 8, keep=1).wait()
    assert steps(mirror) == [6, 8]


def test_another_models_checkpoints_are_never_retired(run, tmp_path):
    put(tmp_path / "theirs", mirror := tmp_path / "mirror", 1).wait()
    model = torch.nn.Linear(2, 2)
    save_flat(model, None, run, step=5)
    for step in (6, 7):
        save_flat(model, None, run, step=step, keep=1, mirror=mirror).wait()
    assert steps(mirror) == [1, 7]


def test_a_run_may_change_its_mode_while_the_mirror_is_behind(run, tmp_path, request):
    put(run, mirror := tmp_path / "mirror", 1, metric=0.1).wait()
    gate = request.getfixturevalue("gate")
    put(run, mirror, 2, metric=0.2, mode="max", overwrite=True)
    saved = put(run, mirror, 3, metric=0.3, mode="max")
    gate.opened.set()
    saved.wait()
    assert newest(mirror, None, step="best") == (3, 3)


def test_a_run_and_a_mirror_that_were_both_deleted_start_afresh(run, tmp_path):
    put(run, mirror := tmp_path / "mirror", 3).wait()
    shutil.rmtree(run), shutil.rmtree(mirror)
    save_flat(torch.nn.Linear(2, 2), None, run, keep=1, mirror=mirror).wait()
    assert steps(mirror) == [1]


def test_a_listing_that_answers_late_does_not_undo_what_is_known_since(run, tmp_path, monkeypatch):
    put(run, mirror := tmp_path / "mirror", 1).wait()

    def top(backend, real=folder.Folder.top):
        listed = real(backend)
        monkeypatch.undo()
        put(run, mirror, 2).wait()
        return listed

    monkeypatch.setattr(folder.Folder, "top", top)
    assert len(Mirror.at(mirror).scan()) == 1
    assert [checkpoint.step for checkpoint in Mirror.at(mirror).seen()] == [2, 1]


def test_an_upload_that_is_tried_again_sends_only_the_files_that_had_not_arrived(run, mirror, spy):
    sent = []

    def fail_the_second(key, _):
        sent.append(key)
        if len(sent) == 2:
            raise MirrorError("down")

    spy("send", fail_the_second)
    saved = put(run, mirror, 1)
    with pytest.raises(CheckpointError, match="down"):
        saved.wait()
    saved.wait()
    assert (sent[2:], newest(mirror, None)) == ([sent[1]], (1, 1))


@pytest.mark.parametrize("harmed", ["s0.bin", "-0.bin", "manifest.msgpack"])
@pytest.mark.parametrize("harm", ["cut short", "deleted"])
def test_a_faulty_file_is_sent_again_and_is_not_passed_on(run, mirror, harmed, harm):
    put(run, mirror, 1).wait()
    key = next(key for key in keys(mirror) if key.endswith(harmed))
    if harm == "cut short":
        backend_of(mirror).write(key, b"short")
    else:
        backend_of(mirror).delete(key)
    put(run, mirror, 2).wait()
    assert [newest(mirror, None, step=step) for step in (1, 2)] == [(1, 1), (2, 2)]


def test_a_checkpoint_that_lacks_a_file_does_not_count_among_those_kept(run, mirror):
    for step in (1, 2):
        put(run, mirror, step, keep=2).wait()
    shutil.rmtree(run)
    backend_of(mirror).delete(
        next(key for key in keys(mirror) if key.startswith("step-00000002/mo"))
    )
    put(run, mirror, 3, keep=2).wait()
    assert steps(mirror) == [1, 2, 3]


@pytest.mark.parametrize("killed_step", [2, 9])
def test_a_killed_uploads_files_go_before_the_next_needs_their_room(run, mirror, spy, killed_step):
    put(run, mirror, 1).wait()
    for name in (".retired", "model-0123abcd-0.bin"):
        backend_of(mirror).write(f"step-{killed_step:08}/{name}", b"")
    folders = set()
    spy("send", lambda *_: folders.update(int(key[5:13]) for key in keys(mirror)))
    put(run, mirror, 3).wait()
    assert folders == {1, 3}


def test_those_of_the_same_step_go_once_there_is_a_later_one(run, mirror):
    for name in (".retired", "model-0123abcd-0.bin"):
        backend_of(mirror).write(f"step-00000001/{name}", b"")
    for step in (1, 2):
        put(run, mirror, step).wait()
    assert keys(mirror) == sorted(str(path.relative_to(run)) for path in run.glob("step-*/*"))


def _other_writer(run, mirror, step, safetensors):
    put(run, mirror, step, value=70, keep=1, safetensors=safetensors).wait()


@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize("their_step", [2, 3])
@pytest.mark.filterwarnings("ignore:Skipped a damaged")
def test_a_writer_that_dies_after_a_late_manifest_leaves_a_mirror_that_loads(
    run, tmp_path, monkeypatch, safetensors, their_step
):
    mirror = tmp_path / "mirror"
    put(run, mirror, 1, keep=1).wait()

    def write_late(backend, key, data, real=folder.Folder.write):
        if not key.endswith("manifest.msgpack"):
            return real(backend, key, data)
        call_in_fork(_other_writer, tmp_path / "theirs", mirror, their_step, safetensors)
        real(backend, key, data)
        raise MirrorError("killed")

    monkeypatch.setattr(folder.Folder, "write", write_late)
    with pytest.raises(CheckpointError, match="killed"):
        put(run, mirror, 2, keep=1, safetensors=safetensors).wait()
    assert newest(mirror, None) in [(2, 2), (their_step, 70)]


def test_wait_raises_if_the_disk_is_lost_before_the_upload(run, tmp_path, gate):
    saved = put(run, tmp_path / "mirror", 1)
    assert gate.reached.wait(60)
    shutil.rmtree(run)
    gate.opened.set()
    with pytest.raises(CheckpointError, match="step 1 was not sent"):
        saved.wait()


def test_wait_raises_while_an_earlier_best_is_missing(run, tmp_path, spy):
    def refuse_the_best(key, _):
        if key.startswith("step-00000011"):
            raise MirrorError("refused")

    leave_unsent(run)
    spy("send", refuse_the_best)
    with pytest.raises(CheckpointError, match="refused"):
        put(run, tmp_path / "mirror", 14, keep=1).wait()
    assert steps(tmp_path / "mirror") == [14]


@pytest.mark.parametrize("keep", [None, 2])
def test_a_save_asks_no_more_of_a_long_mirror_than_of_a_short_one(tmp_path, spy, quick, keep):
    calls = []
    for method in ("top", "items", "read"):
        spy(method, lambda *_: calls.append(1))

    def cost(count):
        run, mirror = tmp_path / f"run{count}", tmp_path / f"mirror{count}"
        for step in range(1, count + 1):
            put(run, None, step, keep_every=1)
        shutil.copytree(run, mirror)
        put(run, mirror, count + 1, keep=keep).wait()
        calls.clear()
        put(run, mirror, count + 2, keep=keep).wait()
        return len(calls)

    assert cost(100) == cost(20)


@pytest.mark.parametrize("safetensors", [False, True])
def test_damage_in_the_mirror_does_not_hide_the_disks_copy(run, mirror, safetensors):
    model = state(2)
    for _ in range(2):  # With aliases, the second goes to a folder of another name.
        save_flat(model, None, run, step=2, mirror=mirror, safetensors=safetensors).wait()
    for key in keys(mirror):
        if not key.endswith("manifest.msgpack"):
            backend_of(mirror).delete(key)
    assert newest(run, mirror) == newest(run, mirror, step=2) == (2, 2)


def test_a_damaged_later_save_of_a_step_in_the_mirror_does_not_hide_the_disks(run, tmp_path):
    put(run, None, 2)
    flip(next(put(tmp_path / "mirror", None, 2, value=9).path.glob("model-*")))
    with pytest.warns(CheckpointWarning, match="Skipped a damaged"):
        assert newest(run, tmp_path / "mirror", step=2) == (2, 2)


def test_a_mount_that_can_neither_rename_nor_delete_will_do(run, tmp_path, monkeypatch):
    def refusing(real, code):
        def call(path, *more):
            if "mount" in path.parts and path.exists():
                raise OSError(code, os.strerror(code))
            real(path, *more)

        return call

    for name, code in (("rename", errno.ENOSYS), ("link", errno.EPERM), ("unlink", errno.EPERM)):
        monkeypatch.setattr(fs, name, refusing(getattr(fs, name), code))
    with pytest.warns(CheckpointWarning, match="--allow-delete"):
        for step in (1, 2):
            put(run, tmp_path / "mount", step).wait()
    assert newest(tmp_path / "mount", None) == (2, 2)
