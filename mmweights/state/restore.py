"""Match a checkpoint against live objects, check it, and only then load it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmweights.errors import CheckpointError, indented, join_first_few
from mmweights.format import contents, values
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state import casts, generators, handlers, pretrained, published, ties
from mmweights.state.extra import fill
from mmweights.state.handlers import modules, objects, optimizers
from mmweights.state.hidden import buffers, gradients, inner, modes, other_ranks, unsaved
from mmweights.state.hidden.lineage import Lineage
from mmweights.state.hooks.undo import Undo
from mmweights.state.live import Live, optimizer_label
from mmweights.state.modules.load import ModuleLoad
from mmweights.state.names import ByPrefix, prefix_of, under
from mmweights.state.optimizers.record import whole_optimizer
from mmweights.state.plan import Load, Phase, Step

_HOOKS_RAN = "found by its load hooks, so the load was partial: they have run"


def is_resume(live: Live, saved: Contents) -> bool:
    """Return whether a load restores an optimizer, be it passed as `opt` or within `extra`."""
    records = (record for key, record in saved.objects.items() if key in live.objects)
    is_in_extra = any(map(optimizers.matches, live.objects.values()))
    return bool(live.optimizers) or is_in_extra or any(map(contents.holds_optimizer, records))


class Restore:
    """`match` changes nothing live, and raises if the checkpoint does not fit. `apply` loads it."""

    def __init__(self, live: Live, saved: Contents, others: OtherRanks, load: Load) -> None:
        self._live, self._saved, self._others, self._load = live, saved, others, load
        self.report, self._path = load.report, load.loader.reader.path
        self._steps: list[Step] = []
        self._left_out: list[str] = []  # Saved and not loaded, by the caller's choice.
        self._offered: list[str] = []  # The saved weights, by their new names.

    def match(self, with_rng: bool) -> None:
        live, load = self._live, self._load
        self._match_models()
        self._match_objects({k: v for k, v in live.objects.items() if modules.matches(v)})
        ties.check(load)
        self._refuse_misfit()  # Before memory is allocated for the optimizers.
        load.loader.check_ahead()
        self._steps += buffers.plan(self._saved.buffers, load)
        self._match_plain()
        self._match_optimizers()
        self._match_objects({k: v for k, v in live.objects.items() if not modules.matches(v)})
        self._refuse_misfit()
        if load.resuming:
            self._look_for_forgotten()
            cleared = load.loader.reader.manifest.header.cleared or self._saved.converted
            self._steps += gradients.plan(live, self._saved.gradients, cleared, load)
        if with_rng and self._saved.rng:
            self._match_generators()
        other_ranks.report(live, self._saved, self._others, load, with_rng)
        casts.check(load)
        self._refuse_misfit()
        self._refuse_inexact()
        self.report.warnings += unsaved.warnings(live, self._saved, with_rng)

    def _match_models(self) -> None:
        saved, load, models = self._saved, self._load, self._live.models
        rename = load.rename_weight
        weights: dict[str, Node] = {}
        for name, node in saved.weights.items():
            if (new := rename(name)) is not None:
                if new in weights:
                    self.report.conflicts.append(f"{new}: renamed from two saved tensors")
                weights[new] = node
        self._offered = list(weights)
        if layer := modes.merged_adapter(load.names):
            self.report.conflicts.append(f"{layer}: its adapter is merged; unmerge it first")
        metadata = {new: v for n, v in saved.metadata.items() if (new := rename(n)) is not None}
        for old in load.rename.unmatched if isinstance(load.rename, ByPrefix) else ():
            self.report.conflicts.append(
                f"rename: no saved weight starts with {old!r}; they are "
                f"{join_first_few(saved.weights)}"
            )
        for part, tree in models.items():
            prefix = prefix_of(part)
            versions = under(prefix, metadata) if metadata or not saved.converted else None
            own = under(prefix, weights)
            if saved.pretrained and saved.pretrained.base_left_out:
                load.weights.kept.update(prefix + name for name in pretrained.base_weights(tree))
            own = published.in_memory(tree, prefix, own, load) if saved.converted else own
            with_metrics = load.resuming and not saved.converted
            self._steps += ModuleLoad(tree, prefix, own, versions, load, with_metrics).steps()
        # Asking for some of several models by name is no mistake, unless training is to resume.
        for name in () if "" in models else weights:
            if (part := name.partition(".")[0]) not in models or part == name:
                by_choice = not load.resuming and part in saved.parts
                (self._left_out if by_choice else self.report.unexpected).append(name)

    def _match_plain(self) -> None:
        live = self._live
        nodes = {key: node for key, node in self._saved.extra.items() if key not in live.objects}
        builders = live.refilled.builders if live.refilled else {}
        self.extra, steps = fill.plan(nodes, live.plain, self._load, builders)
        self._steps += steps

    def _match_optimizers(self) -> None:
        given, saved, load = self._live.optimizers, self._saved.optimizers, self._load
        if not given:
            return
        for name, optimizer in given.items():
            if name in saved:
                key = load.optimizer_keys.get(name)
                label = f"extra.{key}" if key else optimizer_label(name)
                self._steps += optimizers.plan(optimizer, label, saved[name], load)
                self._steps += modes.plan(optimizer, saved[name])
            elif ("optimizers", name) not in self._others.withheld:
                self.report.missing.append(optimizer_label(name))
        self.report.unexpected += [optimizer_label(name) for name in saved if name not in given]

    def _look_for_forgotten(self) -> None:
        forgotten = [key for key in self._saved.objects if key not in self._live.objects]
        self._left_out += [f"extra.{key}" for key in forgotten]
        # The rank that saved alone may be the only one to have such an object.
        if forgotten and not self._others.is_borrowed:
            self.report.inexact.append(
                f"{self._path} holds state for {join_first_few(map(repr, forgotten))}, which was "
                "not passed "
                "in extra and so starts afresh. Pass it under the same key."
            )

    def _match_objects(self, given: dict[str, Any]) -> None:
        for key, value in given.items():
            label, record = f"extra.{key}", self._saved.objects.get(key)
            handler = handlers.for_value(value)
            plain = None if record else values.at(self._saved.extra, key)
            if not handler or ("objects", key) in self._others.withheld:
                continue
            is_listed = self._saved.converted and bool(values.children(plain))
            # Saved as its state_dict().
            if not record and (is_listed or values.is_dict(values.unwrapped(plain))):
                if "object" in handler.KINDS:
                    record = {"class": "", "state": plain}
                elif modules.matches(value):
                    record = modules.from_state_dict(plain, label)
                elif optimizers.matches(value):
                    record = whole_optimizer(plain)
            if record is None:
                self.report.missing.append(label)
            elif record.get("kind", "object") not in handler.KINDS:
                kind = type(value).__name__
                self.report.mismatched[label] = f"saved {record['class']}, given {kind}"
            else:
                if handler is objects and (key in self._live.holders or "inner" in record):
                    self._steps += inner.plan(value, label, record, self._live, self._load)
                self._steps += handler.plan(value, label, record, self._load)
                self._steps += modes.plan(value, record)

    def _match_generators(self) -> None:
        states = {name: self._load.loader.value(node) for name, node in self._saved.rng.items()}
        restore = generators.plan_globals(states, self.report.warnings)
        self._steps.append(Step(Phase.GENERATORS, restore))
        for device in generators.other_devices(self._live.names):
            self._steps += generators.plan_device(device, states, self.report.warnings)

    def _took_no_tensor(self) -> bool:
        """Return whether the models have weights, and nothing in the checkpoint is for them."""
        report, load = self.report, self._load
        if load.weights.matched or not load.names.parameters or self._saved.is_pipeline:
            return False
        return {*report.unexpected, *report.mismatched, *self._left_out}.issuperset(self._offered)

    def _refuse_misfit(self, state: str = "nothing was changed") -> None:
        report, matched = self.report, self._load.weights.matched
        is_strict = self._load.strict or self._took_no_tensor()
        if not (problems := report.conflicts + (report.problems() if is_strict else [])):
            return
        lines = [f"{self._path} does not fit this model ({state}):", *indented(problems)]
        # With strict=False, weights that are only named otherwise would stay as they were made.
        unfilled = {name for own in self._live.names.parameters.values() for name in own}
        if not report.conflicts and matched and unfilled.isdisjoint(report.missing):
            others = sum(name not in report.mismatched for name, *_ in matched)
            lines.append(f"Pass strict=False to load the other {others} tensors.")
        elif not report.conflicts:
            lines.append("If only the names differ, pass rename={'old prefix': 'new prefix'}.")
            if report.mismatched and matched:
                lines[-1] += " With strict=False, the model's tensors above would get no values."
        raise CheckpointError(*lines)

    def _refuse_inexact(self) -> None:
        if self.report.inexact and self._load.strict and self._load.resuming:
            raise CheckpointError(
                f"a resume from {self._path} would not be the saved run (nothing was changed):",
                *indented(self.report.inexact),
                "To resume all the same, pass strict=False.",
            )
        self.report.warnings += self.report.inexact

    def apply(self, untaken: list[str]) -> None:
        """`untaken` are the weights of a pipeline that no rank has a place for."""
        load, report = self._load, self.report
        (report.unexpected if load.resuming else self._left_out).extend(untaken)
        self._refuse_misfit()
        try:
            self._run_hooks()
            self._run(Phase.WEIGHTS, Phase.STATE)
        finally:
            # Whatever still refers to a lent tensor after this is taken to have kept it.
            self._steps = [step for step in self._steps if step.phase >= Phase.CLOSED]
            load.weights.assigned.clear()
            load.weights.undo = Undo()
            load.loader.detach_kept_views()
        load.loader.reader.close()
        self._run(Phase.CLOSED, Phase.GENERATORS)
        if self._live.refilled:
            with self._partial():
                self._live.refilled.refill(self.extra, load.filled)
        Lineage(self._live.models.values()).add(load.loader.reader.manifest.header.id)
        if still_meta := self._still_meta() if load.assign else []:
            report.warnings.append(
                f"Still on the meta device, with no values: {join_first_few(still_meta)}"
            )
        missing = [*report.missing, *report.mismatched, *report.unrestored, *still_meta]
        report.missing = list(dict.fromkeys(missing))
        report.unexpected += [*report.mismatched, *self._left_out]

    def _run_hooks(self) -> None:
        load = self._load
        self._run(Phase.REMEMBER, Phase.HOOKS)
        if (load.strict or self._took_no_tensor()) and self.report.problems():
            self._steps.clear()
            with self._partial():
                whole = load.strict and load.weights.needs_hooks and load.weights.undo.run()
            self._refuse_misfit("nothing was changed" if whole else _HOOKS_RAN)
        load.weights.undo = Undo()

    def _run(self, *phases: Phase) -> None:
        with self._partial():
            for step in (s for phase in phases for s in self._steps if s.phase is phase):
                step.run()

    @contextmanager
    def _partial(self) -> Iterator[None]:
        text = f"the load of {self._path} was partial, so load again before training on"
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise OSError(error.errno, f"{error.strerror}; {text}", error.filename) from error
            raise CheckpointError(f"{text}: {type(error).__name__}: {error}") from error

    def _still_meta(self) -> list[str]:
        return [
            prefix + name
            for prefix, module in self._live.names.modules()
            for source in (module.named_parameters, module.named_buffers)
            for name, tensor in source(recurse=False)
            if tensor.is_meta
        ]
