"""Cut the power after each filesystem call, and read what is left."""

import ast
import itertools
import os
import shutil
import sys
from contextlib import suppress
from functools import cache, partial

import pytest

from mmweights import CheckpointError
from mmweights.mirror import remote
from mmweights.mirror.remote import Mirror
from mmweights.run import Run
from mmweights.saving import add_to_run
from mmweights.state import capture
from mmweights.state.live import Live
from mmweights.store import fs, listing
from mmweights.store.checkpoint import directory_name, not_rolled_back
from mmweights.store.reader import Reader
from mmweights.store.request import Policy, SaveRequest
from mmweights.store.room import give_back_spares
from mmweights.tensors.writer import Timing, WriteOptions
from tests.store import power, scenarios
from tests.store.calls import intercepted
from tests.store.scenarios import Scenario, put, steps
from tests.support import ROOT

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the recorder needs O_PATH"),
    pytest.mark.once,
    pytest.mark.xdist_group("power"),  # They share their recordings.
]
RUN = "new/run"  # Its parent has to be made, and synced, too.


def prune_after_a_save_that_was_not_synced(run):
    sync = fs.sync_directory
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fs, "sync_directory", lambda path: path == run or sync(path))
        put(run, 2)
    scenarios.prune(run)


def put_folder(run, step, value, again=False, **options):
    """A model folder, with a file in a folder of its own."""
    model, opt = scenarios.state(value)
    if again:
        scenarios.adopt(model, run / directory_name(step))
    live, request = Live.gather(model, opt, {"value": value}), SaveRequest(step, policy=Policy(1))
    given = WriteOptions(safetensors=True, added={"inner/head.bin": b"{}"}, **options)
    add_to_run(Run(run), capture.of_training(live), request, given).wait()


def verified(run, forgiving=False):
    """As `contents`, with every file checked. `forgiving` passes over what is damaged."""
    found = {}
    for checkpoint in listing.scan(run):
        with (
            suppress(*[CheckpointError] * forgiving),
            Reader.on_disk(checkpoint.manifest) as reader,
        ):
            if bad := reader.find_damage():
                raise reader.damage(bad)
            found.update([scenarios.get(checkpoint.path)])
    return found


def elsewhere(run):
    """Outside what is recorded."""
    return run.parents[1].with_suffix(".other")


def mirrored(step):
    return lambda run: put(elsewhere(run), step, keep=1, mirror=run).wait()


def in_the_mirror(run):
    return dict(scenarios.get(c.location) for c in Mirror(run).scan())


def fetch(run):
    Run(run).download(Mirror(elsewhere(run)).scan()[0])


def with_a_mirror_ahead(run):
    put(run, 1)
    put(run / "mirror", 2)


def with_the_mirror(run):
    listed = not_rolled_back(Run(run, run / "mirror").checkpoints())
    return dict(scenarios.get(checkpoint.location) for checkpoint in listed)


SCENARIOS = {
    **scenarios.SCENARIOS,
    "hasty prune": Scenario(steps(1), prune_after_a_save_that_was_not_synced, {1: 1}, {2: 2}),
    "model folder again": Scenario(
        lambda run: put_folder(run, 1, 1),
        lambda run: put_folder(run, 1, 7, again=True),
        {1: 1},
        {1: 7},
        verified,
    ),
    "shown first": Scenario(
        lambda run: put_folder(run, 1, 1),
        lambda run: put_folder(run, 2, 2, timing=Timing.VISIBLE_FIRST),
        {1: 1},
        {2: 2},
        partial(verified, forgiving=True),
    ),
    "mirror": Scenario(mirrored(1), mirrored(2), {1: 1}, {2: 2}, in_the_mirror),
    "thin a mirror": Scenario(
        lambda run: put(elsewhere(run), 1, mirror=run).wait(),
        lambda run: put(elsewhere(run), 2, keep_optimizer=1, mirror=run).wait(),
        {1: 1, -1: 1},
        {1: 1, 2: 2, -2: 2},
        partial(scenarios.with_optimizers, scan=lambda run: Mirror(run).scan()),
    ),
    "roll back": Scenario(
        with_a_mirror_ahead,
        lambda run: Run(run).roll_back(1),
        {1: 1, 2: 2},
        {1: 1},
        with_the_mirror,
    ),
    "download": Scenario(lambda run: put(elsewhere(run), 1), fetch, {}, {1: 1}),
}


class Killed(BaseException):
    pass


def dying_at(sync, recorder):
    """As after SIGKILL, no call takes effect from the given sync on, clean-up included."""
    syncs, dead = itertools.count(), False

    def handler(name, site, real, *args):
        nonlocal dead
        dead = dead or (name.startswith("sync") and next(syncs) == sync)
        if dead and name != "close":
            raise Killed
        return recorder(name, site, real, *args)

    return handler


class Trials:
    """Each scenario is recorded once, and can then be judged with any one sync left out."""

    def __init__(self, directory):
        self.fresh = (directory / str(n) for n in itertools.count())
        self.read, self.recordings = cache(self._read), cache(self._recordings)

    def _read(self, image, read):
        power.restore(image, root := next(self.fresh))
        try:
            return read(root / RUN)
        except CheckpointError as error:
            return error
        finally:
            shutil.rmtree(root)

    def _recordings(self, name):
        """Killed before each sync and followed by another save; at last, left to finish."""
        scenario, recordings = SCENARIOS[name], []
        # The mirror's own soak kills it, and a draft that was shown early may be damaged anyway.
        for sync in (
            [None] if name in ("mirror", "thin a mirror", "shown first") else itertools.count()
        ):
            (root := next(self.fresh)).mkdir()
            scenario.prepare(root / RUN)
            recorder, finished, added = power.Recorder(root), False, {}
            with suppress(Killed), intercepted(dying_at(sync, recorder)):
                scenario.act(root / RUN)
                finished = True
            if not finished:
                with intercepted(recorder):
                    added = scenario.go_on(root / RUN)
            recorder.close()
            give_back_spares()
            recordings.append((recorder, added))
            if finished:
                return recordings

    def judge(self, name, without=None):
        scenario = SCENARIOS[name]
        for recorder, added in self.recordings(name):
            if without and without not in {moment.site for moment in recorder.moments}:
                continue
            *during, after = recorder.outcomes(without)
            for image in after.union(*during):
                found = self.read(image, scenario.read)
                assert isinstance(found, dict), found
                if not added:
                    scenario.check(found, finished=image in after)
                elif image in after or added.items() <= found.items():
                    assert added.items() <= found.items()
                else:
                    scenario.check(found, finished=False)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda fd: None)
        patch.setattr(remote, "THREADS", 1)  # The recorder looks at the disk after each call.
        yield Trials(tmp_path_factory.mktemp("power"))


def every_sync():
    layers = (ROOT / "mmweights" / layer for layer in ("store", "transfer", "tensors", "state"))
    for path in sorted(path for layer in layers for path in layer.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("fs.sync_"):
                yield f"{path.name}:{node.lineno}"


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_leaves_the_old_or_the_new_run(trials, name):
    trials.judge(name)


@pytest.mark.parametrize("site", list(every_sync()))
def test_without_any_one_sync_a_power_cut_does_harm(trials, site):
    def harms(name):
        with suppress(AssertionError):
            trials.judge(name, without=site)
            return False
        trials.judge(name)  # The harm must come from the missing sync alone.
        return True

    assert any(map(harms, SCENARIOS))
