"""Any order of save, load, roll back, damage and prune agrees with a simple model of a run."""

import itertools
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mmweights import CheckpointError, CheckpointWarning
from mmweights.cli.main import main
from tests.store.scenarios import get, leftovers, put
from tests.support import steps_in

pytestmark = pytest.mark.usefixtures("quick")
METRICS = st.sampled_from([None, 1.0, 2.0, 3.0, float("nan")])


@dataclass
class Expected:
    value: int
    metric: float | None
    intact: bool = True


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.run, self.model, self.values = Path(tempfile.mkdtemp()), {}, itertools.count(1)

    def teardown(self):
        shutil.rmtree(self.run)

    def newest(self):
        return sorted(self.model, reverse=True)

    def best(self):
        scored = [(c.metric, step) for step, c in self.model.items() if (c.metric or 0) > 0]
        return [step for _, step in sorted(scored)]

    def retain(self, keep, keep_best, up_to):
        kept = {step for step in self.model if step > up_to}
        for ranking, room in ((self.newest(), keep), (self.best(), keep_best)):
            for step in ranking:
                if room and step <= up_to:
                    kept.add(step)
                    room -= self.model[step].intact
        self.model = {step: self.model[step] for step in kept}

    @initialize(metrics=st.lists(METRICS, max_size=3))
    def start(self, metrics):
        for metric in metrics:
            self.save(None, metric, keep=None)

    @rule(
        jump=st.sampled_from([None, 1, 1, 3, 0, -1]),
        metric=METRICS,
        keep=st.sampled_from([None, 3, 2, 1]),
        keep_best=st.integers(0, 2),
        blocking=st.booleans(),
        io=st.sampled_from(["auto", "plain"]),
    )
    def save(self, jump, metric, keep, **options):
        step, value = max(0, max(self.model, default=0) + (1 if jump is None else jump)), self.new()
        options.update(step=None if jump is None else step, value=value, metric=metric, keep=keep)
        if any(c.intact and later > step for later, c in self.model.items()):
            with pytest.raises(CheckpointError, match="overwrite=True"):
                put(self.run, **options)
            return
        if step in self.model and self.model[step].intact:
            with pytest.raises(CheckpointError, match="neither saved nor loaded"):
                put(self.run, **options)
            options["again"] = True
        saved = put(self.run, **options)
        saved.wait()
        assert saved.step == step
        self.model[step] = Expected(value, metric)
        if keep:
            self.retain(keep, options["keep_best"], up_to=step)

    def new(self):
        return next(self.values)

    @precondition(lambda self: len(self.model) > 1)
    @rule(back=st.integers(0, 3), metric=METRICS)
    def roll_back(self, back, metric):
        step = max(0, max(self.model) - back)
        put(self.run, step, value := self.new(), metric=metric, keep=None, overwrite=True)
        self.model = {earlier: c for earlier, c in self.model.items() if earlier < step}
        self.model[step] = Expected(value, metric)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), cut=st.booleans())
    def damage(self, data, cut):
        step = data.draw(st.sampled_from(self.newest()))
        (path,) = self.run.glob(f"step-{step:08d}/optimizer-*")
        # As another file, so that the change shows however coarse the filesystem's clock is.
        path.with_name("bad").write_bytes(b"\xff" * (7 if cut else path.stat().st_size))
        path.with_name("bad").replace(path)
        self.model[step].intact = False

    @precondition(lambda self: self.model)
    @rule(keep=st.integers(1, 3), keep_best=st.integers(0, 1))
    def prune(self, keep, keep_best):
        assert not main(["prune", str(self.run), f"--keep={keep}", f"--keep-best={keep_best}"])
        self.retain(keep, keep_best, up_to=max(self.model))

    @rule(wanted=st.sampled_from([None, "best", 1, 2, 3, 4]))
    def load(self, wanted):
        by_number = [wanted] if wanted in self.model else []
        order = {None: self.newest(), "best": self.best()}.get(wanted, by_number)
        step = next((step for step in order if self.model[step].intact), None)
        if step is None:
            with pytest.raises(CheckpointError):
                get(self.run, step=wanted, missing_ok=bool(self.model))
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CheckpointWarning)
            assert get(self.run, step=wanted) == (step, self.model[step].value)
        assert sum(w.category is CheckpointWarning for w in caught) == order.index(step)

    @invariant()
    def holds_what_the_model_holds(self):
        assert steps_in(self.run) == sorted(self.model)
        assert not leftovers(self.run)
        for step, expected in self.model.items():
            if expected.intact:
                assert get(self.run, step=step) == (step, expected.value)


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=25, stateful_step_count=20)
