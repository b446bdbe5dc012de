"""Match a checkpoint against live objects, check it, and only then load it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmweights.errors import CheckpointError, some
from mmweights.format import values
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state import converted, handlers, pretrained, published, ties, unsaved, wrappers
from mmweights.state.handlers import generators, modules, nested, objects, optimizers, tensors
from mmweights.state.handlers.module_load import ModuleLoad
from mmweights.state.hooks.undo import Undo
from mmweights.state.live import Live, optimizer_label
from mmweights.state.names import prefix_of, under
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import layout

_HOOKS_RAN = "found by its load hooks, so the load was partial: they have run"


class Restore:
    """`match` changes nothing live, and raises if the checkpoint does not fit. `apply` loads it."""

    def __init__(self, live: Live, saved: Contents, others: OtherRanks, load: Load) -> None:
        self._live, self._saved, self._others, self._load = live, saved, others, load
        self.report, self._path = load.report, load.loader.reader.path
        self._steps: list[Step] = []
        self._left_out: list[str] = []  # Saved and not loaded, by the caller's choice.
        self._withheld: list[str] = []

    def match(self, with_rng: bool) -> None:
        live, loader = self._live, self._load.loader
        self._match_models()
        self._match_objects({k: v for k, v in live.objects.items() if modules.matches(v)})
        ties.check(self._load)
        self._refuse_misfit()  # Before memory is allocated for the optimizers.
        loader.check_ahead()
        taken: dict[str, str] = {}
        if self._saved.converted:
            self._saved, taken = converted.with_optimizers(self._saved, live)
        plain = {key: node for key, node in self._saved.extra.items() if key not in live.objects}
        self.extra, steps = tensors.plan_plain(plain, live.plain, self._load)
        self._steps += steps
        self._match_optimizers(taken)
        self._match_objects({k: v for k, v in live.objects.items() if not modules.matches(v)})
        self._refuse_misfit()
        self._look_for_left_out()
        if with_rng and self._saved.rng:
            self._match_generators()
        self._report_ranks(with_rng)
        cleared = loader.reader.manifest.header.cleared
        self.report.warnings += unsaved.warnings(live, self._saved, cleared, with_rng)

    def _match_models(self) -> None:
        saved, load, models = self._saved, self._load, self._live.models
        rename = (
            converted.renamer(saved, self._live, load.rename) if saved.converted else load.rename
        )
        weights: dict[str, Node] = {}
        for name, node in saved.weights.items():
            if (new := rename(name)) is not None:
                if new in weights:
                    self.report.conflicts.append(f"{new}: renamed from two saved tensors")
                weights[new] = node
        metadata = {new: v for n, v in saved.metadata.items() if (new := rename(n)) is not None}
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
                by_choice = not self._live.optimizers and part in saved.parts
                (self._left_out if by_choice else self.report.unexpected).append(name)

    def _match_optimizers(self, keys_in_extra: dict[str, str]) -> None:
        given, saved, load = self._live.optimizers, self._saved.optimizers, self._load
        if not given:
            return
        for name, optimizer in given.items():
            if name in saved:
                key = keys_in_extra.get(name)
                label = f"extra.{key}" if key else optimizer_label(name)
                self._steps += optimizers.plan(optimizer, label, saved[name], load)
            elif ("optimizers", name) not in self._others.withheld:
                self.report.missing.append(optimizer_label(name))
        self.report.unexpected += [optimizer_label(name) for name in saved if name not in given]
        if cast := [
            name
            for name, row, tensor in load.weights.matched
            if not load.assign
            and layout.DTYPE_NAMES.get(tensor.dtype) != load.loader.info(row).dtype
        ]:
            self._warn(f"The resume is not exact, as these changed dtype: {some(cast)}")
        if forgotten := [key for key in self._saved.objects if key not in self._live.objects]:
            self._warn(
                f"{self._path} holds state for {some(map(repr, forgotten))}, which was not passed "
                "in extra and so starts afresh."
            )
            self._left_out += [f"extra.{key}" for key in forgotten]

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
                    record = converted.whole_optimizer(plain)
            if record is None:
                self.report.missing.append(label)
            elif record.get("kind", "object") not in handler.KINDS:
                kind = type(value).__name__
                self.report.mismatched[label] = f"saved {record['class']}, given {kind}"
            else:
                self._steps += handler.plan(value, label, record, self._load)

    def _look_for_left_out(self) -> None:
        """An object in `extra` may step an optimizer that nothing restores."""
        live = self._live
        passed = {id(core) for optimizer in live.stepping for core in wrappers.cores(optimizer)}
        for key, value in live.objects.items():
            if objects.steps_optimizers(value) and {*map(id, wrappers.cores(value))} - passed:
                look = partial(nested.warn_of_left_out, value, f"extra.{key}", self._load, passed)
                self._steps.append(Step(Phase.STATE, look))

    def _match_generators(self) -> None:
        states = {name: self._load.loader.value(node) for name, node in self._saved.rng.items()}
        restore = generators.plan_globals(states, self.report.warnings)
        self._steps.append(Step(Phase.GENERATORS, restore))
        for device in generators.other_devices(self._live.names):
            self._steps += generators.plan_device(device, states, self.report.warnings)

    def _report_ranks(self, with_rng: bool) -> None:
        live, (withheld, differed, borrowed, reason) = self._live, self._others
        for section, name in withheld:
            wanted, label = {
                "rng": (with_rng, "rng"),
                "optimizers": (name in live.optimizers, optimizer_label(name)),
                "objects": (name in live.objects, f"extra.{name}"),
                "extra": (bool(live.optimizers), f"extra.{name}"),
            }[section]
            self._withheld += [label] if wanted else []
        if self._withheld:
            self._warn(f"Not restored: {some(self._withheld)}. {reason}")
        if shared := [f"extra.{key}" for key in borrowed if key in live.objects]:
            self._warn(f"Restored as another rank had it: {some(shared)}. {reason}")
        if differed and live.optimizers:
            self._warn(
                f"The ranks had different values for {some(differed)}; "
                f"the first rank's were loaded. {reason}"
            )

    def _warn(self, message: str) -> None:
        self.report.warnings.append(message)

    def _refuse_misfit(self, state: str = "nothing was changed") -> None:
        report, matched = self.report, self._load.weights.matched
        if not (problems := report.conflicts + (report.problems() if self._load.strict else [])):
            return
        text = f"{self._path} does not fit this model ({state}):\n  " + some(problems, "\n  ", 12)
        # With strict=False, weights that are only named otherwise would stay as they were made.
        unfilled = {name for own in self._live.names.parameters.values() for name in own}
        if not report.conflicts and matched and unfilled.isdisjoint(report.missing):
            others = sum(name not in report.mismatched for name, *_ in matched)
            text += f"\nPass strict=False to load the other {others} tensors."
        elif not report.conflicts:
            text += "\nIf only the names differ, pass rename={'old prefix': 'new prefix'}."
            if report.mismatched and matched:
                text += " With strict=False, the model's tensors above would get no values."
        raise CheckpointError(text)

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
            load.loader.recall()
        load.loader.reader.close()
        self._run(Phase.CLOSED, Phase.GENERATORS)
        if still_meta := self._still_meta() if load.assign else []:
            self._warn(f"Still on the meta device, with no values: {some(still_meta)}")
        missing = [*report.missing, *report.mismatched, *report.unrestored, *still_meta]
        missing += self._withheld
        report.missing = list(dict.fromkeys(missing))
        report.unexpected += [*report.mismatched, *self._left_out]

    def _run_hooks(self) -> None:
        load = self._load
        self._run(Phase.REMEMBER, Phase.HOOKS)
        if load.strict and self.report.problems():
            self._steps.clear()
            with self._partial():
                whole = load.weights.needs_hooks and load.weights.undo.run()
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
