"""Match a checkpoint against live objects, check it, and only then load it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mmweights.errors import CheckpointError, some
from mmweights.format import values
from mmweights.format.records import Node
from mmweights.state import modules, names, objects, optimizer_load, optimizers, rng, ties
from mmweights.state.capture import all_models, optimizer_label
from mmweights.state.merge import View
from mmweights.state.names import Rename, renamer
from mmweights.state.plan import Plan
from mmweights.state.undo import Undo
from mmweights.tensors import layout

__all__ = ["Live", "Rename", "Restore", "renamer"]

_HOOKS_RAN = "found by its load hooks, so the load was partial: they have run"


@dataclass(frozen=True)
class Live:
    """What the caller passed."""

    models: dict[str, names.Tree]
    optimizers: dict[str, Any]
    objects: dict[str, Any]

    @classmethod
    def of(cls, model: Any, opt: Any, extra: Mapping[str, Any] | None) -> Live:
        live = cls(names.trees(model), names.named(opt, "opt"), objects.split(extra)[1])
        for optimizer in live.optimizers.values():
            optimizers.inner(optimizer)
        return live


class Restore:
    """Making one changes nothing live, and raises if the checkpoint is damaged or does not fit."""

    def __init__(self, live: Live, view: View, plan: Plan, rename: Rename, with_rng: bool) -> None:
        self.plan, self._live, self._view, self._rename = plan, live, view, rename
        self._path = plan.loader.reader.path
        self._modules: list[modules.Restore] = []
        self._trees = all_models(live.models, live.objects)
        self._known = names.parameter_names(self._trees)
        self._left_out: list[str] = []
        self._match_weights()
        self._match_objects(modules_only=True)
        ties.check(plan)
        self._refuse_misfit()
        self._match_optimizers()
        self._match_objects(modules_only=False)
        self._refuse_misfit()
        self.extra = {
            key: plan.loader.value(node)
            for key, node in view.extra.items()
            if key not in live.objects
        }
        if with_rng and view.rng:
            states = {name: plan.loader.value(node) for name, node in view.rng.items()}
            plan.last_steps.append(rng.prepare(states, plan.warnings))
            self._report_cudnn()
        self._report_ranks(with_rng)
        plan.loader.check()

    def _match_weights(self) -> None:
        view, plan, models = self._view, self.plan, self._live.models
        weights: dict[str, Node] = {}
        rename = self._rename
        if view.converted and self._is_under_module(view.weights):
            rename = lambda name: self._rename(name.removeprefix("module."))  # noqa: E731
        for name, node in view.weights.items():
            if (new := rename(name)) is not None:
                if new in weights:
                    plan.conflicts.append(f"{new}: rename gives this name to two saved tensors")
                weights[new] = node
        metadata = {
            rename(name) or "": node
            for name, node in view.metadata.items()
            if rename(name) is not None
        }
        for part, tree in models.items():
            prefix = names.prefix_of(part)
            own = {n[len(prefix) :]: weights.pop(n) for n in list(weights) if n.startswith(prefix)}
            versions = _under(prefix, metadata) if metadata or not view.converted else None
            self._modules.append(modules.Restore(tree, prefix, own, versions, plan))
        # Asking for some of several models by name is no mistake, unless training is to resume.
        for name in weights:
            by_choice = not self._live.optimizers and name.partition(".")[0] in view.parts
            (self._left_out if by_choice else plan.unexpected).append(name)

    def _is_under_module(self, weights: Mapping[str, Node]) -> bool:
        """Whether a converted file came from DDP, whose prefix only the model can tell apart."""
        own = any("module." in tree.places for tree in self._live.models.values())
        return not own and bool(weights) and all(name.startswith("module.") for name in weights)

    def _match_optimizers(self) -> None:
        given, saved = self._live.optimizers, self._view.optimizers
        for name, optimizer in given.items():
            label = optimizer_label(name)
            if name in saved:
                self._add_optimizer(optimizer, label, saved[name])
            elif ("optimizers", name) not in self._view.stranded:
                self.plan.missing.append(label)
        if given:
            self.plan.unexpected += [optimizer_label(name) for name in saved if name not in given]
            cast = [
                name
                for name, index, tensor in self.plan.targets
                if not self.plan.assign
                and layout.DTYPE_NAMES.get(tensor.dtype) != self.plan.loader.entry(index).dtype
            ]
            if cast:
                self.plan.warnings.append(
                    f"The resume is not exact, as these changed dtype: {some(cast)}"
                )

    def _add_optimizer(self, optimizer: Any, label: str, record: dict[str, Node]) -> None:
        restore = optimizer_load.Restore(
            optimizer, label, record, self._known, self._rename, self.plan
        )
        self.plan.steps.append(restore.apply)

    def _match_objects(self, modules_only: bool) -> None:
        view, plan = self._view, self.plan
        # Generators last: restoring a data loader draws from the one that it was given.
        ordered = sorted(
            self._live.objects.items(), key=lambda p: objects.kind_of(p[1]) == "generator"
        )
        for key, value in ordered:
            label, kind, record = f"extra.{key}", objects.kind_of(value), view.objects.get(key)
            if (kind == "module") != modules_only or ("objects", key) in view.stranded:
                continue
            as_dict = values.is_dict(view.extra.get(key))
            if record is None and as_dict and kind in ("scheduler", "object"):
                record = {"class": "", "state": view.extra[key]}  # Saved as its state_dict().
            if record is None:
                plan.missing.append(label)
            elif kind not in ("module", "optimizer"):
                objects.prepare(value, label, record, plan)
            elif record.get("kind") != kind:
                plan.mismatched[label] = f"saved {record['class']}, given {type(value).__name__}"
            elif kind == "optimizer":
                self._add_optimizer(value, label, record)
            else:
                weights, metadata = objects.module_record(record)
                prefix = f"{label}."
                own, versions = _under(prefix, weights), _under(prefix, metadata or {})
                self._modules.append(
                    modules.Restore(self._trees[label], prefix, own, versions, plan)
                )
        forgotten = [key for key in view.objects if key not in self._live.objects]
        if forgotten and self._live.optimizers and not modules_only:
            plan.warnings.append(
                f"{self._path} holds state for {some(map(repr, forgotten))}, which was not passed "
                "in extra and so starts afresh."
            )
            self._left_out += [f"extra.{key}" for key in forgotten]

    def _report_cudnn(self) -> None:
        if layers := [
            (names.prefix_of(part) + name).rstrip(".") or type(place.module).__name__
            for part, tree in self._live.models.items()
            for name, place in tree.places.items()
            if rng.uses_cudnn_dropout(place.module)
        ]:
            self.plan.warnings.append(
                f"The resume is not exact: cuDNN keeps the dropout state of {some(layers)} to "
                "itself. Stack single layers with nn.Dropout between them instead."
            )

    def _report_ranks(self, with_rng: bool) -> None:
        live = self._live
        self._stranded: list[str] = []
        for section, name in self._view.stranded:
            wanted, label = {
                "rng": (with_rng, "rng"),
                "optimizers": (name in live.optimizers, optimizer_label(name)),
                "objects": (name in live.objects, f"extra.{name}"),
                "extra": (bool(live.optimizers), f"extra.{name}"),
            }[section]
            self._stranded += [label] if wanted else []
        if self._stranded:
            self.plan.warnings.append(f"Not restored: {some(self._stranded)}. {self._view.reason}")
        if self._view.borrowed and live.optimizers:
            self.plan.warnings.append(
                f"The ranks had different values for {some(self._view.borrowed)}; "
                f"the first rank's were loaded. {self._view.reason}"
            )

    def _refuse_misfit(self, state: str = "nothing was changed") -> None:
        plan = self.plan
        problems = plan.conflicts + (plan.problems() if plan.strict else [])
        if not problems:
            return
        text = f"{self._path} does not fit this model ({state}):\n  " + some(problems, "\n  ", 12)
        if not plan.conflicts and plan.targets:
            others = sum(name not in plan.mismatched for name, *_ in plan.targets)
            text += f"\nPass strict=False to load the other {others} tensors."
        elif not plan.conflicts:
            text += "\nIf only the names differ, pass rename={'old prefix': 'new prefix'}."
        raise CheckpointError(text)

    def apply(self) -> None:
        plan = self.plan
        try:
            self._run_hooks()
            self._change()
        finally:
            # Whatever still refers to a lent tensor after this is taken to have kept it.
            for held in (self._modules, plan.steps, plan.replacements, plan.assigned):
                held.clear()
            plan.loader.recall()
        plan.loader.reader.close()
        with self._partial():
            for step in plan.last_steps:
                step()
        still_meta = self._still_meta() if plan.assign else []
        if still_meta:
            plan.warnings.append(f"Still on the meta device, with no values: {some(still_meta)}")
        plan.missing = list(
            dict.fromkeys([*plan.missing, *plan.mismatched, *still_meta, *self._stranded])
        )
        plan.unexpected += [*plan.mismatched, *self._left_out]

    def _run_hooks(self) -> None:
        plan = self.plan
        guarded = plan.strict and plan.doubtful
        undo = Undo(m for module in self._modules if guarded for m in module.hooked_modules)
        with self._partial():
            for module in self._modules:
                module.prepare(undo)
            if not (plan.strict and plan.problems()):
                return
            self._modules.clear()
            whole = guarded and undo.run()
        del undo, module  # The error's traceback would keep the lent tensors.
        self._refuse_misfit("nothing was changed" if whole else _HOOKS_RAN)

    def _change(self) -> None:
        with self._partial():
            for module in self._modules:
                module.apply()
            for step in self.plan.steps:
                step()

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
            names.prefix_of(part) + prefix + name
            for part, tree in self._trees.items()
            for prefix, place in tree.places.items()
            for source in (place.module.named_parameters, place.module.named_buffers)
            for name, tensor in source(recurse=False)
            if tensor.is_meta
        ]


def _under(prefix: str, named: Mapping[str, Node]) -> dict[str, Node]:
    return {name[len(prefix) :]: node for name, node in named.items() if name.startswith(prefix)}
