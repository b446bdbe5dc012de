"""Whatever befalls a run and its mirror, the mirror has what a `wait()` that returned promised."""

import itertools
import os
import shutil
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mmweights import CheckpointError, checkpoints
from mmweights.cli.main import main
from mmweights.errors import MirrorError
from mmweights.mirror.folder import Folder
from tests.mirror.places import restart
from tests.store.scenarios import get, put
from tests.support import flip

pytestmark = pytest.mark.usefixtures("quick")
EXAMPLES = int(os.environ.get("MMWEIGHTS_EXAMPLES", 40))
METRICS = st.sampled_from([None, 1.0, 2.0, 3.0, 4.0])
FAULTS = st.one_of(st.none(), st.tuples(st.sampled_from(["fail", "kill"]), st.integers(0, 9)))
MILESTONE = 4
SEEN = Counter()  # So that no kind of event drops out of the test unnoticed.


class Save(NamedTuple):
    step: int
    value: int
    metric: float | None


def best_of(saves):
    return min((save.metric for save in saves if save.metric), default=float("inf"))


def milestones_of(saves):
    return {save for save in saves if save.step % MILESTONE == 0}


def breaking(fault):
    """Have the mirror refuse all changes from the given one on. That one is half done."""
    _, first_refused = fault or (None, float("inf"))
    count = itertools.count()
    stack = ExitStack()
    for name in ("write", "send", "copy", "delete"):

        def change(folder, key, *more, name=name, real=getattr(Folder, name)):  # noqa: B008
            number = next(count)
            if number < first_refused:
                return real(folder, key, *more)
            if number == first_refused and name == "send":
                real(folder, key, *more)
                os.truncate(folder._path / key, 7)
            raise MirrorError("injected")

        stack.enter_context(mock.patch.object(Folder, name, change))
    return stack


class RunAndMirror(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.run, self.mirror = self.root / "run", self.root / "mirror"
        self.values = itertools.count(1)
        self.saves = {}  # By value.
        self.dropped = set()  # By a roll-back that the disk knows of.
        self.dropped_there = set()  # By one that the mirror must know of.
        self.promised = set()
        self.is_damaged = False  # Then the mirror keeps more, since damaged ones do not count.
        self.cleanup = ExitStack()
        self.cleanup.enter_context(warnings.catch_warnings())
        for words in (
            "Skipped a damaged",
            "Could not tidy.*injected",
            ".* is damaged or incomplete",
        ):
            warnings.filterwarnings("ignore", words)

    def teardown(self):
        restart()
        self.cleanup.close()
        shutil.rmtree(self.root)

    def loadable(self, place):
        """The saves that a place lists, and that really load."""
        found = set()
        for checkpoint in checkpoints(place):
            with suppress(CheckpointError):
                _, value = get(checkpoint.path)
                found.add(self.saves[value])
        return found

    def standing(self):
        return (self.loadable(self.run) | self.loadable(self.mirror)) - self.dropped

    def newest_step(self):
        return max((save.step for save in self.standing()), default=0)

    def save_and_wait(self, step, metric, keep, fault, **options):
        new = Save(step, next(self.values), metric)
        self.saves[new.value] = new
        options |= {"metric": metric, "keep": keep, "keep_every": MILESTONE}
        expected = {save for save in self.standing() if save.step < step} | {new}
        with breaking(fault):
            saved = put(self.run, step, new.value, mirror=self.mirror, **options)
            try:
                saved.wait()
            except MirrorError as error:
                assert "injected" in str(error)
                SEEN[fault[0]] += 1
            else:
                self.dropped_there |= self.dropped
                self.check_promise(new, expected, keep, is_tidy=not (fault or self.is_damaged))
        if fault and fault[0] == "kill":
            self.restart()

    def check_promise(self, new, expected, keep, is_tidy):
        SEEN["wait"] += 1
        there = self.loadable(self.mirror)
        assert get(self.mirror) == (new.step, new.value)
        assert best_of(there) <= best_of(expected)
        assert milestones_of(there) >= milestones_of(expected)
        if not keep:
            assert there >= self.loadable(self.run)
        elif is_tidy:
            on_disk = {checkpoint.step for checkpoint in checkpoints(self.run)}
            others = [save for save in there - milestones_of(there) if save.step not in on_disk]
            assert len(others) <= keep  # At most the best, and the newest but for the new one.
        self.promised = there

    @initialize(count=st.integers(0, 3))
    def start(self, count):
        for _ in range(count):
            self.save(1, None, None, None, False)

    @rule(
        jump=st.integers(1, 2),
        metric=METRICS,
        keep=st.sampled_from([None, 1, 2]),
        fault=FAULTS,
        safetensors=st.booleans(),
    )
    def save(self, jump, metric, keep, fault, safetensors):
        self.save_and_wait(self.newest_step() + jump, metric, keep, fault, safetensors=safetensors)

    def drop_after(self, step):
        dropped = {save for save in self.saves.values() if save.step > step}
        self.dropped |= dropped
        # An earlier save may have been retired in favour of one that is now dropped.
        self.promised = (self.promised & self.loadable(self.mirror)) - dropped

    @precondition(lambda self: self.saves)
    @rule(back=st.integers(0, 3), metric=METRICS, fault=FAULTS)
    def overwrite(self, back, metric, fault):
        step = max(1, self.newest_step() - back)
        self.drop_after(step - 1)
        self.save_and_wait(step, metric, None, fault, overwrite=True)

    @precondition(lambda self: self.run.exists())
    @rule(data=st.data(), with_mirror=st.booleans())
    def prune_after(self, data, with_mirror):
        if here := sorted(self.loadable(self.run)):
            step = data.draw(st.sampled_from(here)).step
            self.prune(f"--after={step}", with_mirror)
            self.drop_after(step)
            SEEN["prune"] += 1

    @precondition(lambda self: self.run.exists())
    @rule(keep=st.integers(1, 2), with_mirror=st.booleans())
    def prune_older(self, keep, with_mirror):
        if checkpoints(self.run):
            self.prune(f"--keep={keep}", with_mirror)

    def prune(self, option, with_mirror):
        arguments = ["prune", str(self.run), option]
        if with_mirror and checkpoints(self.mirror):
            arguments += ["--mirror", str(self.mirror)]
        assert main(arguments) == 0

    @precondition(lambda self: self.run.exists())
    @rule()
    def lose_the_disk(self):
        shutil.rmtree(self.run)
        # A roll-back that never reached the mirror is lost with the disk.
        self.dropped -= self.loadable(self.mirror)
        SEEN["lost disk"] += 1
        self.restart()

    @rule(data=st.data(), place=st.sampled_from(["run", "mirror"]), cut=st.booleans())
    def damage(self, data, place, cut):
        files = (self.root / place).glob("step-*/*")
        files = [file for file in files if file.name[0] != "." and file.stat().st_size > 8]
        if not files:
            return
        files.sort(key=lambda file: (file.parent, file.name[:5], file.stat().st_size))
        file = data.draw(st.integers(0, 50).map(lambda number: files[number % len(files)]))
        if cut:
            os.truncate(file, 8)
        elif place == "run" and file.name.startswith("optimizer"):
            flip(shutil.copy(file, self.root / "rotten"))
            os.replace(self.root / "rotten", file)
        else:
            file.unlink()
        if place == "mirror":
            self.is_damaged = True
            self.promised &= self.loadable(self.mirror)
        SEEN["damage"] += 1

    @rule()
    def restart(self):
        restart()
        if standing := self.standing():
            newest = max(standing)
            assert get(self.run, mirror=self.mirror) == (newest.step, newest.value)

    @invariant()
    def the_mirror_keeps_its_promise(self):
        there = self.loadable(self.mirror)
        assert not there & self.dropped_there
        assert not self.loadable(self.run) & self.dropped
        assert max(there, default=()) >= max(self.promised, default=())
        assert best_of(there) <= best_of(self.promised)
        assert milestones_of(there) >= milestones_of(self.promised)


def test_a_run_and_its_mirror():
    chosen = settings(max_examples=EXAMPLES, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(RunAndMirror, settings=chosen)
    assert SEEN.keys() == {"wait", "fail", "kill", "prune", "lost disk", "damage"}
