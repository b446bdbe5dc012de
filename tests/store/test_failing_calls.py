"""Fail each filesystem call of a save, a prune and a load in turn.

Each call meets one fault, by rotation, and each line that makes calls meets them all.
With MMWEIGHTS_EXHAUSTIVE=1, each call meets them all.
"""

import errno
import gc
import itertools
import os
import shutil

import pytest

from mmweights import CheckpointError, CheckpointWarning, load, load_flat, open_flat
from mmweights.store.directory import KnownDirectory
from mmweights.store.room import give_back_spares
from tests.store.calls import intercepted
from tests.store.scenarios import SCENARIOS, contents, get, leftovers, put, state
from tests.support import state_of

pytestmark = [pytest.mark.usefixtures("quick"), pytest.mark.once]
FAULTS = list(itertools.product(("EIO", "ENOSPC", "interrupt"), ("once", "persistently")))
EXHAUSTIVE = bool(os.environ.get("MMWEIGHTS_EXHAUSTIVE"))


class Fault:
    def __init__(self, at=None, kind=None, lasting=None):
        self.at, self.kind, self.lasting = at, kind, lasting
        self.calls, self.struck = [], []

    def __call__(self, name, site, real, *args):
        self.calls.append((name, site))
        due = len(self.calls) - 1 == self.at or (self.struck and self.lasting == "persistently")
        if not due:
            return real(*args)
        if name.startswith("map_") and self.kind != "interrupt":
            self.struck.append(name)
            return None  # How these two report any error.
        if name == "close":
            real(*args)  # The kernel frees the descriptor whatever it reports.
            if self.struck:
                return None
        if name == "write_some" and len(args[1]) > 1:
            real(args[0], args[1][: len(args[1]) // 2], args[2])
        self.struck.append(name)
        if self.kind == "interrupt":
            raise KeyboardInterrupt
        raise OSError(getattr(errno, self.kind), "injected")

    def during(self, action, *args):
        """Return whether the action succeeded. If not, it must have raised this fault."""
        try:
            with intercepted(self):
                action(*args)
        except KeyboardInterrupt:
            assert self.kind == "interrupt"
        except OSError as error:
            assert error.errno == getattr(errno, self.kind)
        except CheckpointWarning as warning:  # The suite makes it an error.
            assert "Could not tidy up" in str(warning) and "injected" in str(warning)
        except CheckpointError as error:
            assert "prune" in str(error)
        else:
            assert self.kind != "interrupt" or not self.struck, "Ctrl-C was swallowed"
            assert not any(name.startswith("sync") for name in self.struck), "a sync failed unheard"
            return True
        assert self.struck
        return False


def faults_for(calls, covered):
    for at, call in enumerate(calls):
        everything = EXHAUSTIVE or call not in covered
        covered.add(call)
        for fault in FAULTS if everything else [FAULTS[at % len(FAULTS)]]:
            yield Fault(at, *fault)


@pytest.fixture(scope="module")
def covered():
    return set()


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_failed_call_loses_nothing_and_the_next_save_works(tmp_path, covered, name):
    scenario, template, work = SCENARIOS[name], tmp_path / "template", tmp_path / "work"
    work.mkdir()
    scenario.prepare(work / "run")
    shutil.copytree(work, template, symlinks=True)
    run = work / "run"

    def attempt(fault):
        give_back_spares()
        KnownDirectory.at(run).warnings.clear()
        KnownDirectory.at(run).thinned_ids.clear()
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(template, work, symlinks=True)
        return fault.during(scenario.act, run)

    dry = Fault()
    assert attempt(dry)
    if name in ("reuse and share", "background", "overlap", "plain"):
        assert {"link", "resize"} <= {call for call, _ in dry.calls}
    gc.collect()
    before = descriptors()
    for fault in faults_for(dry.calls, covered):
        try:
            succeeded = attempt(fault)
            found = scenario.read(run)
            # Retention keeps an extra checkpoint rather than trust one that it could not read.
            scenario.check(found, finished=succeeded and not fault.struck)
            assert not succeeded or scenario.new.items() <= found.items()
            ((step, value),) = scenario.go_on(run).items()
            assert (get(run)[1] if step else load(run / "tree")["value"]) == value
            assert not leftovers(run)
            assert descriptors() <= before
            if name == "retire around notes":
                assert (run / "step-00000001" / "notes.txt").read_text() == "mine"
        except BaseException as error:
            where = f"{fault.kind} {fault.lasting} at call {fault.at}, {dry.calls[fault.at]}"
            raise AssertionError(where) from error


LOADS = {
    "mapped": lambda model, opt, run: load_flat(model, opt, run, rng=False),
    "plain": lambda model, opt, run: load_flat(model, opt, run, rng=False, io="plain"),
    "assign": lambda model, opt, run: load_flat(model, opt, run, rng=False, assign=True),
    "open_flat": lambda model, opt, run: dict(open_flat(run)),
    "load": lambda model, opt, run: load(run),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In __del__.
@pytest.mark.parametrize("name", LOADS)
def test_a_failed_read_raises_and_is_not_taken_for_damage(run, name):
    put(run, 1)
    put(run, 2)
    dry = Fault()
    assert dry.during(LOADS[name], *state(0), run)
    gc.collect()
    before = descriptors()
    for at, fault in itertools.product(range(len(dry.calls)), FAULTS):
        model, opt = state(0)
        if name == "open_flat" and dry.calls[at][0] == "close" and fault[0] == "interrupt":
            continue  # Python drops what a finalizer raises.
        if Fault(at, *fault).during(LOADS[name], model, opt, run):
            expected = 0 if name in ("open_flat", "load") else 2
            assert state_of(model, opt) == state_of(*state(expected))
    gc.collect()
    assert descriptors() <= before
    assert contents(run) == {1: 1, 2: 2}


@pytest.mark.parametrize("name", SCENARIOS)
def test_short_reads_and_writes_are_continued(run, name):
    def halved(call, site, real, *args):
        if call in ("read_some", "write_some"):
            return real(args[0], args[1][: (len(args[1]) + 1) // 2], args[2])
        return None if call.startswith("map_") else real(*args)

    scenario = SCENARIOS[name]
    with intercepted(halved):
        scenario.prepare(run)
        scenario.act(run)
        assert scenario.read(run) == scenario.new


def test_a_write_that_makes_no_progress_is_a_full_disk(run):
    put(run, 1)
    with (
        intercepted(lambda call, site, real, *args: 0 if call == "write_some" else real(*args)),
        pytest.raises(OSError, match="No space"),
    ):
        put(run, 2, keep=1)
    assert contents(run) == {1: 1}
