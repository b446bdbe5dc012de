"""Real processes that are killed, that compete for a run, and that fork."""

import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch

from mmweights import CheckpointError, open_flat
from mmweights.store import fs
from mmweights.store.commit import Packed
from mmweights.store.draft import StepDraft
from mmweights.store.lock import Lock
from mmweights.store.request import SaveRequest
from tests.forks import run_in_fork
from tests.store.calls import intercepted
from tests.store.scenarios import FROZEN, contents, get, leftovers, put, state
from tests.support import ROOT, steps_in

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


@pytest.fixture
def fork():
    children = []
    state(0)  # The first optimizer imports much of torch: once here, not in each child.

    def start(work, *args):
        children.append(multiprocessing.get_context("fork").Process(target=work, args=args))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


def succeeds(child):
    child.join(60)
    return child.exitcode == 0


def test_kills_at_random_moments_lose_nothing(tmp_path):
    done = run_in_fork(ROOT / "tools" / "soak.py", "--kills", 35, "--directory", tmp_path)
    assert done.stdout.startswith("nothing lost") and "SIGKILL" in done.stdout


def test_two_writers_lose_no_checkpoint(run, fork):
    def write(first):
        for value in range(first, first + 15):
            put(run, None, value, keep=None)

    assert all(map(succeeds, [fork(write, 100), fork(write, 200)]))
    assert sorted(contents(run).values()) == [*range(100, 115), *range(200, 215)]
    assert not leftovers(run)


@pytest.mark.parametrize("locks", [True, False])
def test_two_writers_of_one_step_never_mix(run, fork, monkeypatch, locks):
    put(run, 1)
    if not locks:
        monkeypatch.setattr(fs, "lock", lambda fd: False)

    def write(first):
        for value in range(first, first + 15):
            put(run, 1, value, overwrite=True)
            get(run)

    assert all(map(succeeds, [fork(write, 100), fork(write, 200)]))
    assert contents(run) in ({1: 114}, {1: 214})


def test_a_reader_always_gets_a_whole_checkpoint_while_a_trainer_rotates(run, fork):
    put(run, 0)

    def train():
        for value in range(1, 60):
            put(run, value // 2, value, again=value % 2, keep=1)

    trainer = fork(train)
    seen = [get(run, missing_ok=True)]
    while trainer.is_alive():
        seen.append(get(run, missing_ok=True))
    assert succeeds(trainer)
    assert seen == sorted(seen) and all(step == value // 2 for step, value in seen)


@pytest.mark.parametrize("steps", [(2, 3, 4), (1, 1)], ids=["rotation", "same step"])
@pytest.mark.usefixtures("quick")
def test_a_reader_survives_saves_between_any_two_of_its_calls(tmp_path, steps):
    def read_with_saves_at(moment, run):
        put(run, 1, keep=1)
        calls = []

        def interleave(name, site, real, *args):
            calls.append(name)
            if len(calls) == moment:
                for step in steps:
                    put(run, step, value=9, again=step == 1, keep=1)
            return real(*args)

        with intercepted(interleave):
            assert get(run, missing_ok=True) in ((1, 1), (steps[-1], 9))
        return len(calls) >= moment

    moment = 1
    while read_with_saves_at(moment, tmp_path / str(moment)):
        moment += 1
    assert moment > 20


def test_a_dead_writers_lock_does_not_block_even_if_its_worker_lives_on(run, fork):
    reading, writing = os.pipe()

    def fork_a_worker_and_die(done, total):
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)  # Until the test ends.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    put(run, 1)
    try:
        writer = fork(lambda: put(run, 2, progress=fork_a_worker_and_die))
        writer.join()
        assert writer.exitcode == -signal.SIGKILL and leftovers(run)
        assert succeeds(fork(put, run, 3))
    finally:
        os.close(reading)
        os.close(writing)
    assert contents(run) == {1: 1, 3: 3}
    assert not leftovers(run)


@pytest.mark.usefixtures("only_where_files_are_reused")
def test_a_killed_writers_spare_is_given_back_by_the_next_writer(run, fork):
    fork(lambda: (put(run, 1), put(run, 2, keep=1), os._exit(0))).join()
    assert (run / ".spare").exists()
    assert succeeds(fork(lambda: put(run, 3, keep=None)))
    assert not list(run.glob(".*"))


def test_data_loader_workers_forked_during_a_save_do_no_harm(run, monkeypatch):
    go_on, sync = threading.Event(), fs.sync_file
    monkeypatch.setattr(fs, "sync_file", lambda fd: go_on.wait() and sync(fd))
    try:
        saved = put(run, 1, blocking=False)
        batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
        assert next(batches) == 0
    finally:
        go_on.set()
    saved.wait()
    put(run, 2, keep=1)
    assert [int(batch) for batch in batches] == [1, 2, 3]
    assert contents(run) == {2: 2}


def test_a_forked_worker_can_read_weights_that_its_parent_opened(run, fork):
    put(run, 1)
    weights = open_flat(run)
    assert succeeds(fork(lambda: sys.exit(not torch.equal(weights["frozen"], FROZEN))))


def test_a_save_from_a_signal_handler_during_a_save_raises_instead_of_hanging(run):
    put(run, 1)
    with pytest.raises(CheckpointError, match="signal handler"):
        put(run, 2, progress=lambda *_: put(run, 3))
    put(run, 4)
    assert steps_in(run) == [1, 4]


def test_a_lock_file_that_another_user_left_does_not_block(run):
    def not_ours(name, site, real, *args):
        if name == "open_file" and args[0].name == ".lock" and args[1:]:
            raise PermissionError
        return real(*args)

    run.mkdir()
    (run / ".lock").touch()
    with intercepted(not_ours):
        put(run, 1)
    assert not leftovers(run)


def test_a_lock_that_nobody_refers_to_is_free(run, fork):
    run.mkdir()
    Lock(run / ".lock")
    assert succeeds(fork(put, run, 1))


def test_a_background_thread_cannot_commit_a_draft_that_ctrl_c_removed(run):
    with StepDraft(run) as draft:
        found = draft.lock_and_scan()
        draft.begin(SaveRequest(), draft.new_header(SaveRequest(), found, []), found)
    with pytest.raises(CheckpointError, match="interrupted"):
        draft.publish(Packed(b""))
    assert not list(run.iterdir())
