"""A mirror in a directory, and in a bucket on a real S3 server."""

import errno
import json
import logging
import re
import shutil
import traceback
from unittest import mock

import pytest
import torch
from torch import nn

from mmweights import (
    CheckpointError,
    CheckpointWarning,
    load,
    load_flat,
    open_flat,
    save_flat,
)
from mmweights.cli.main import main
from mmweights.mirror import remote
from mmweights.mirror.backend import TransientError
from mmweights.store import fs
from tests.mirror.places import backend_of, keys, newest, put, state, steps
from tests.support import flip, python, state_of, steps_in, tiny_run


def test_a_run_resumes_from_its_mirror_after_its_disk_is_lost(run, mirror):
    assert load_flat(*tiny_run(), run, mirror=mirror, missing_ok=True).step == 0
    save_flat(*(first := tiny_run(steps=2)), run, mirror=mirror, blocking=False).wait()
    shutil.rmtree(run)
    loaded = load_flat(*(second := tiny_run(1)), run, mirror=mirror, missing_ok=True)
    assert (loaded.step, str(loaded.path)) == (1, f"{mirror}/step-00000001")
    assert state_of(*second) == state_of(*first)
    (saved := save_flat(*second, run, mirror=mirror)).wait()
    assert (saved.step, steps(mirror)) == (2, [1, 2])
    assert load_flat(*tiny_run(), mirror).step == load(f"{mirror}/step-00000002")["step"] == 2
    assert torch.equal(open_flat(mirror)["1.bias"], first[0][1].bias)


def test_a_load_by_path_leaves_the_mirrors_later_steps_protected(run, mirror, tmp_path):
    (first := put(run, mirror, 1)).wait()
    put(tmp_path / "elsewhere", mirror, 3).wait()
    assert newest(run, mirror) == (3, 3)
    assert newest(first.path, mirror) == (1, 1)
    with pytest.raises(CheckpointError, match="already holds step 3"):
        put(run, mirror, 2).wait()
    assert steps(mirror) == [1, 3]


def test_it_keeps_to_the_same_retention_and_deletes_only_ours(run, mirror):
    put(run, mirror, 1).wait()
    backend_of(mirror).write("step-00000001/notes.txt", b"mine")
    for step, metric in enumerate([0.1, 0.5, 0.6, 0.7, 0.8, 0.9], 2):
        put(run, mirror, step, keep=2, keep_every=4, metric=metric).wait()
    assert steps(mirror) == steps_in(run) == [2, 4, 6, 7]
    local = [str(p.relative_to(run)) for p in run.glob("step-*/*")]
    assert keys(mirror) == sorted([*local, "step-00000001/notes.txt"])
    assert newest(run / "new", mirror, step="best") == (2, 2)


def test_saves_do_not_wait_for_a_slow_mirror_which_skips_to_the_newest(run, mirror, gate, spy):
    written = []
    spy("write", lambda key, _: written.append(key))
    put(run, mirror, 1, keep=1)
    assert gate.reached.wait(60)
    for step in range(2, 8):
        saved = put(run, mirror, step, keep=1, metric=abs(step - 3))
    assert steps_in(run) == [1, 3, 7]
    gate.opened.set()
    saved.wait()
    assert [int(key[5:13]) for key in written if "manifest" in key] == [1, 7, 3]
    assert steps(mirror) == steps_in(run) == [3, 7]


@pytest.mark.parametrize(("keep", "left"), [(1, [3]), (None, [1, 2, 3])])
def test_what_was_spared_for_its_upload_follows_the_latest_save(run, tmp_path, gate, keep, left):
    saved = put(run, tmp_path / "mirror", 1, keep=1)
    assert gate.reached.wait(60)
    put(run, None, 2, keep=1)
    put(run, None, 3, keep=keep)
    assert steps_in(run)[0] == 1
    gate.opened.set()
    saved.wait()
    assert steps_in(run) == left


def test_a_save_that_has_not_arrived_retires_nothing_there(run, tmp_path, spy, request):
    put(run, mirror := tmp_path / "mirror", 1, keep=2).wait()
    gate, seen = request.getfixturevalue("gate"), []
    put(run, mirror, 2, keep=2)
    assert gate.reached.wait(60)
    spy("send", lambda key, _: key.startswith("step-00000003") and seen.append(steps(mirror)))
    saved = put(run, mirror, 3, keep=1)
    gate.opened.set()
    saved.wait()
    assert (seen, steps(mirror)) == ([[1, 2]], [3])


def test_frozen_weights_are_sent_once(run, mirror, spy):
    sent = []
    spy("send", lambda key, file: sent.append(file.stat().st_size))
    for step in (1, 2, 3):
        put(run, mirror, step, keep=1).wait()
        shutil.rmtree(run) if step == 2 else None
    assert sorted(sent) == [160, 160, 160, 6400]
    assert open_flat(mirror)["weight"].eq(7).all()


def test_a_new_run_does_not_eat_an_old_one(run, mirror, tmp_path):
    put(run, mirror, 10).wait()
    before = keys(mirror)
    remote._mirrors.clear()  # As in a new process.
    with pytest.raises(CheckpointError, match="already holds step 10"):
        put(tmp_path / "new", mirror, 1)
    with pytest.raises(CheckpointError, match="different model"):
        save_flat(*tiny_run(), tmp_path / "new", step=10, mirror=mirror)
    with mock.patch.object(remote.Mirror, "if_answered", return_value=None):
        remote._mirrors.clear()
        saved = put(tmp_path / "new", mirror, 1)
    with pytest.raises(CheckpointError, match="already holds step 10"):
        saved.wait()
    with pytest.raises(CheckpointError, match="already holds step 10"):
        put(tmp_path / "new", mirror, 11, keep=1).wait()
    assert keys(mirror) == before


def test_a_roll_back_is_not_undone_even_before_the_mirror_has_caught_up(run, mirror, request):
    for step in (1, 2, 3, 4):
        put(run, mirror, step, keep=None).wait()
    gate = request.getfixturevalue("gate")
    put(run, mirror, 2, value=20, overwrite=True, keep=1)
    assert gate.reached.wait(60)
    assert newest(run, mirror) == (2, 20)
    saved = put(run, mirror, 3, value=30, keep=1)
    assert newest(run, mirror) == (3, 30)
    gate.opened.set()
    saved.wait()
    assert (steps(mirror), newest(run / "new", mirror)) == ([3], (3, 30))


def test_what_a_killed_roll_back_left_is_not_in_the_way(run, tmp_path):
    for step in (1, 9):
        put(run, None, step)
    shutil.copytree(run, tmp_path / "before")
    put(run, None, 2, overwrite=True)
    shutil.copytree(tmp_path / "before" / "step-00000009", run / "step-00000009")
    assert newest(run, tmp_path / "mirror") == newest(run, None) == (2, 2)
    assert put(run, None, None, value=3).step == 3


def test_a_load_takes_the_newest_intact_checkpoint_of_both_places(run, mirror):
    for step in (1, 2):
        put(run, mirror, step, share=False).wait()
    put(run, None, 3, share=False)
    assert newest(run, mirror) == (3, 3)
    for step in (2, 3):
        flip(next(run.glob(f"step-*{step}/model-*")))
    with pytest.warns(CheckpointWarning, match="wrong checksum"):
        assert newest(run, mirror) == (2, 2)
    shutil.rmtree(run)
    key = next(key for key in keys(mirror) if key.startswith("step-00000002/model"))
    backend_of(mirror).write(key, bytes(backend_of(mirror).items("")[key].size))
    with pytest.warns(CheckpointWarning, match="wrong checksum"):
        assert newest(run, mirror) == (1, 1)
        load_flat(model := state(5), None, run, mirror=mirror)
    save_flat(model, None, run, step=1, mirror=mirror).wait()  # The damaged step is not in its way.
    put(run, mirror, 2, value=6).wait()
    assert newest(run / "new", mirror) == (2, 6)


def test_a_load_fetches_only_what_it_needs(run, bucket, spy):
    save_flat(*tiny_run(steps=1), run, mirror=bucket).wait()
    fetched = []
    spy("read", lambda key, start, stop: fetched.append((key.split("/")[1][:5], stop - start)))
    load_flat(*tiny_run(), run, mirror=bucket)
    assert [name for name, _ in fetched] == []
    load_flat(nn.ModuleDict({"1": nn.Linear(8, 8)}), None, bucket, strict=False)
    assert [pair for pair in fetched if pair[0] != "manif"] == [("model", 8 * 8 * 4 + 8 * 4)]


def test_a_passing_failure_is_retried(run, mirror, spy):
    failures = [TransientError("busy")]

    def fail(*_):
        if failures:
            raise failures.pop()

    spy("send", fail)
    put(run, mirror, 1).wait()
    assert (steps(mirror), failures) == ([1], [])


def test_a_lasting_failure_is_raised_and_costs_no_checkpoint(run, mirror, spy, impatient):
    broken = [True]

    def fail(*_):
        if broken:
            raise TransientError("down")

    spy("send", fail)
    with pytest.raises(CheckpointError, match="down"):
        put(run, mirror, 1).wait()
    put(run, mirror, 2)._ticket._queue.join()
    broken.clear()
    with pytest.raises(CheckpointError, match="down"):
        put(run, mirror, 3)
    put(run, mirror, 4, keep=None).wait()
    assert steps(mirror) == steps_in(run) == [1, 2, 3, 4]


def test_a_failure_that_has_been_made_good_is_not_raised(run, tmp_path, gate, spy, impatient):
    failures = [TransientError("down")]

    def fail(*_):
        if gate.reached.is_set() and failures:
            raise failures.pop()

    spy("write", fail)
    put(run, mirror := tmp_path / "mirror", 1)
    assert gate.reached.wait(60)
    saved = put(run, mirror, 2)
    gate.opened.set()
    saved.wait()
    assert (steps(mirror), failures) == ([1, 2], [])


def test_the_advice_after_nan_rolls_the_mirror_back_too(run, tmp_path):
    with pytest.warns(CheckpointWarning, match="--after STEP --mirror .*second"):
        put(run, tmp_path / "second", 1).wait()
        put(run, tmp_path / "second", 2, value=float("nan")).wait()
    with pytest.raises(CheckpointError, match=r"--after 1 --mirror .*second"):
        newest(run, tmp_path / "second")


def test_an_upload_that_never_ended_is_no_checkpoint_and_is_cleared(run, mirror):
    for name in (".retired", "model-0123abcd-0.bin"):
        backend_of(mirror).write(f"step-00000005/{name}", b"")
    assert load_flat(state(0), None, mirror, missing_ok=True).step == 0
    put(run, mirror, 6).wait()
    assert {key[:13] for key in keys(mirror)} == {"step-00000006"}


def test_a_directory_that_can_neither_rename_nor_link_will_do(run, tmp_path, monkeypatch):
    def refusing(real):
        def call(source, target):
            if "mount" in target.parts:
                raise OSError(errno.ENOSYS, "Function not implemented")
            real(source, target)

        return call

    monkeypatch.setattr(fs, "rename", refusing(fs.rename))
    monkeypatch.setattr(fs, "link", refusing(fs.link))
    for step in (1, 2):
        put(run, tmp_path / "mount", step).wait()
    assert newest(tmp_path / "mount", None) == (2, 2)


@pytest.mark.parametrize("fault", ["no server", "no bucket", "wrong key"])
def test_a_mirror_that_fails_is_an_error_with_no_secret_in_it(
    run, bucket, monkeypatch, impatient, caplog, fault
):
    caplog.set_level(logging.DEBUG, "mmweights")
    if fault == "no server":
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://dummy-user:dummy-password@127.0.0.1:9")
    if fault == "wrong key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-wrong")
    bucket = "s3://absent/job" if fault == "no bucket" else bucket
    for call in (lambda: newest(run, bucket, missing_ok=True), lambda: put(run, bucket, 1).wait()):
        with pytest.raises(CheckpointError, match=bucket) as caught:
            call()
        assert "dummy-" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert steps_in(run) == [1]


@pytest.mark.parametrize(
    "url", ["s3://id:hush@bucket/a", "az://c/a?sig=hush", "https://id:hush@x/a"]
)
def test_credentials_in_a_url_are_refused_and_not_shown(run, url):
    for call in (lambda: put(run, url, 1), lambda: put(url, None, 1), lambda: newest(url, None)):
        with pytest.raises(ValueError, match=r"URL|BUCKET") as caught:
            call()
        assert "hush" not in str(caught.value)


def test_a_run_is_not_its_own_mirror(run):
    with pytest.raises(ValueError, match="another directory"):
        put(run, run / ".", 1)


def test_a_normal_exit_waits_for_the_copy_and_reports_its_failure(run, mirror, tmp_path):
    script = "import sys, torch, mmweights\n"
    script += "model, (_, run, mirror) = torch.nn.Linear(999, 999), sys.argv\n"
    script += "mmweights.save_flat(model, None, run, mirror=mirror, blocking=False)"
    python("-c", script, run, mirror)
    assert steps(mirror) == [1]
    (file := tmp_path / "file").touch()
    done = python("-c", script, run, file / "mirror", check=False)
    assert (done.returncode, steps_in(run)) == (1, [1, 2])
    assert "not a directory" in done.stderr


def test_the_commands_take_a_mirror(run, mirror, tmp_path, capsys):
    def output(*args, code=0):
        assert main([*map(str, args), "--json"]) == code
        return json.loads(capsys.readouterr().out or "0")

    for step in range(1, 6):
        put(run, mirror, step, keep=None).wait()
    assert [c["bytes"] > 6400 for c in output("ls", mirror)["checkpoints"]] == [True] * 5
    assert output("inspect", mirror, "--step=2", "--stats")["tensors"][1]["stats"]["max"] == 2
    assert [c["intact"] for c in output("verify", mirror)["checkpoints"]] == [True] * 5
    assert output("diff", run, mirror)["changed"] == []
    output("convert", mirror, tmp_path / "out.safetensors")
    assert open_flat(tmp_path / "out.safetensors")["bias"][0] == 5
    assert len(output("prune", run, "--mirror", mirror, "--after=3", "--dry-run")["removed"]) == 4
    output("prune", run, "--mirror", mirror, "--after=0", code=1)
    assert steps(mirror) == steps_in(run) == [1, 2, 3, 4, 5]
    output("prune", run, "--mirror", mirror, "--after=3")
    assert steps(mirror) == steps_in(run) == [1, 2, 3]
    output("prune", mirror, "--keep=1")
    assert (steps(mirror), steps_in(run)) == ([3], [1, 2, 3])
    key = next(key for key in keys(mirror) if key.endswith("-0.bin"))
    backend_of(mirror).write(key, bytes(160))
    assert output("verify", mirror, code=3)["checkpoints"][0]["damaged_tensors"] == ["bias"]


def test_pruning_says_when_the_mirror_is_empty(run, tmp_path, capsys):
    put(run, None, 1)
    assert main(["prune", str(run), "--after=1", "--mirror", str(tmp_path / "typo")]) == 0
    assert re.search("no mmweights checkpoint in .*typo", capsys.readouterr().err)


def test_each_event_logs_one_line(run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mmweights")
    for step in (1, 2):
        put(run, tmp_path / "mirror", step, keep=1).wait()
    newest(run, None)
    events = [
        re.fullmatch(r"(\w+ step \d): [\d.]+ \w*B in [\d.]+ s, \S+", m)[1] for m in caplog.messages
    ]
    assert events == [
        *("Saved step 1", "Mirrored step 1", "Saved step 2", "Retired step 1"),
        *("Mirrored step 2", "Retired step 1", "Loaded step 2"),
    ]
