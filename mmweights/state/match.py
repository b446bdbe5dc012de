"""Match a checkpoint against live objects, and plan its load. Nothing live changes here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mmweights.errors import join_first_few
from mmweights.format import contents, nodes
from mmweights.format.contents import OtherRanks
from mmweights.format.records import Contents, Node
from mmweights.state import casts, generators, handlers, pretrained, published, refusals, ties
from mmweights.state.extra import fill
from mmweights.state.hidden import buffers, gradients, inner, modes, other_ranks, unsaved
from mmweights.state.live import Live, object_label, optimizer_label
from mmweights.state.modules.load import module_actions
from mmweights.state.modules.match import match_module
from mmweights.state.modules.record import SavedModule
from mmweights.state.names import ByPrefix, prefix_of, split_by_model
from mmweights.state.optimizers.wrapped import plan_optimizer
from mmweights.state.plan import Action, LoadContext, Phase, Report


@dataclass(frozen=True)
class Plan:
    """All that a load is going to do, and what it has to tell the caller."""

    live: Live
    load: LoadContext
    actions: list[Action]
    extra: dict[str, Any]  # The saved plain values.

    @property
    def report(self) -> Report:
        return self.load.report


def is_resume(live: Live, saved: Contents) -> bool:
    """Return whether a load restores an optimizer, be it passed as `opt` or within `extra`."""
    if live.optimizers or live.optimizers_in_extra:
        return True
    records = (record for key, record in saved.objects.items() if key in live.objects)
    return any(map(contents.holds_optimizer, records))


def plan_load(
    live: Live, saved: Contents, others: OtherRanks, load: LoadContext, with_rng: bool
) -> Plan:
    """Return the plan for loading this rank's contents, or raise if they do not fit.

    The problems that the caller's options forgive are in the plan's report.
    """
    module_keys = [key for key in live.objects if object_label(key) in live.names.trees]
    other_keys = [key for key in live.objects if object_label(key) not in live.names.trees]
    load.report.not_passed += (key for key in saved.objects if key not in live.objects)

    # Weights come first, as other state takes its devices and shards from theirs.
    actions = _match_models(live, saved, load)
    actions += _match_objects(module_keys, live, saved, others, load)
    ties.check(load)
    refusals.check_fit(load)  # Before memory is allocated for the optimizers.
    load.loader.check_ahead()

    actions += buffers.plan(saved.buffers, load)
    plain = _match_plain(live, saved, load)
    actions += plain.actions
    actions += _match_optimizers(live, saved, others, load)
    actions += _match_objects(other_keys, live, saved, others, load)
    refusals.check_fit(load)

    if load.resuming:
        _report_objects_not_passed(others, load)
        cleared = load.manifest.header.cleared or saved.converted
        actions += gradients.plan(live, saved.gradients, cleared, load)
    if with_rng and saved.rng:
        actions += _match_generators(saved, load)
    other_ranks.report(live, saved, others, load, with_rng)
    casts.check(load)
    refusals.check_fit(load)
    refusals.check_exact(load)
    load.report.warnings += load.report.inexact
    load.report.warnings += unsaved.warnings(live, saved, with_rng)
    return Plan(live, load, actions, plain.values)


def _match_models(live: Live, saved: Contents, load: LoadContext) -> list[Action]:
    renamed = _rename(saved, load)
    load.weights.offered += renamed.weights
    if layer := modes.merged_adapter(load.names):
        load.report.conflicts.append(f"{layer}: its adapter is merged; unmerge it first")
    weights_by_model = split_by_model(renamed.weights, live.models)
    metadata_by_model = split_by_model(renamed.metadata, live.models)
    # In a converted checkpoint, no metadata at all means that the versions are unknown.
    has_versions = bool(renamed.metadata) or not saved.converted
    with_metrics = load.resuming and not saved.converted
    actions = []
    for part, tree in live.models.items():
        prefix = prefix_of(part)
        weights = weights_by_model[part]
        if saved.pretrained and saved.pretrained.base_left_out:
            load.weights.kept.update(prefix + name for name in pretrained.base_weights(tree))
        if saved.converted:
            weights = published.in_memory(tree, prefix, weights, load)
        module = SavedModule(weights, metadata_by_model[part], has_versions)
        actions += module_actions(match_module(tree, prefix, module, load, with_metrics), load)
    if "" not in live.models:
        _report_weights_of_no_model(renamed.weights, live, saved, load)
    return actions


def _rename(saved: Contents, load: LoadContext) -> SavedModule:
    """Return the weights and the metadata of all models under their new names."""
    weights: dict[str, Node] = {}
    for name, node in saved.weights.items():
        new_name = load.rename_weight(name)
        if new_name in weights:
            load.report.conflicts.append(f"{new_name}: renamed from two saved tensors")
        if new_name is not None:
            weights[new_name] = node
    metadata: dict[str, Node] = {}
    for name, node in saved.metadata.items():
        new_name = load.rename_weight(name)
        if new_name is not None:
            metadata[new_name] = node
    if isinstance(load.rename, ByPrefix):
        for prefix in load.rename.unmatched:
            load.report.conflicts.append(
                f"rename: no saved weight starts with {prefix!r}; they are "
                f"{join_first_few(saved.weights)}"
            )
    return SavedModule(weights, metadata)


def _report_weights_of_no_model(
    names: Iterable[str], live: Live, saved: Contents, load: LoadContext
) -> None:
    """Report the saved weights whose names start with that of none of several models."""
    saved_parts = set(saved.parts)
    for name in names:
        part, dot, _ = name.partition(".")
        if dot and part in live.models:
            continue
        # Asking for some of several models by name is no mistake, unless training is to resume.
        if part in saved_parts and not load.resuming:
            load.report.left_out.append(name)
        else:
            load.report.unexpected.append(name)


def _match_plain(live: Live, saved: Contents, load: LoadContext) -> fill.PlainValues:
    wanted = {key: node for key, node in saved.extra.items() if key not in live.objects}
    builders = live.refilled.builders if live.refilled else {}
    return fill.plan(wanted, live.plain, load, builders)


def _match_optimizers(
    live: Live, saved: Contents, others: OtherRanks, load: LoadContext
) -> list[Action]:
    if not live.optimizers:
        return []
    actions = []
    for name, optimizer in live.optimizers.items():
        if name in saved.optimizers:
            record = saved.optimizers[name]
            key = load.optimizer_keys.get(name)
            label = object_label(key) if key else optimizer_label(name)
            actions += plan_optimizer(optimizer, label, record, load)
            actions += modes.plan(optimizer, record)
        elif ("optimizers", name) not in others.withheld:
            load.report.missing.append(optimizer_label(name))
    not_passed = (name for name in saved.optimizers if name not in live.optimizers)
    load.report.unexpected += map(optimizer_label, not_passed)
    return actions


def _match_objects(
    keys: list[str], live: Live, saved: Contents, others: OtherRanks, load: LoadContext
) -> list[Action]:
    withheld = {name for section, name in others.withheld if section == "objects"}
    actions = []
    for key in keys:
        if key not in withheld:
            actions += _match_object(key, live, saved, load)
    return actions


def _match_object(key: str, live: Live, saved: Contents, load: LoadContext) -> list[Action]:
    value = live.objects[key]
    label = object_label(key)
    handler = handlers.for_object(value)
    record = saved.objects.get(key) or _record_from_plain_value(key, handler, saved)
    if record is None:
        load.report.missing.append(label)
        return []
    if record.get("kind", "object") not in handler.KINDS:
        load.report.mismatched[label] = f"saved {record['class']}, given {type(value).__name__}"
        return []
    return [
        *inner.plan(key, record, live, load),
        *handler.plan(value, label, record, load),
        *modes.plan(value, record),
    ]


def _record_from_plain_value(
    key: str, handler: handlers.Handler, saved: Contents
) -> dict[str, Node] | None:
    """Return a record for an object whose state_dict() was saved in its place, if that is so."""
    node = nodes.at(saved.extra, key)
    # Another format has no records at all, so there even a list is taken for an object's state.
    if nodes.is_dict(nodes.unwrapped(node)) or (saved.converted and nodes.children(node)):
        return handler.from_state_dict(node, object_label(key))
    return None


def _report_objects_not_passed(others: OtherRanks, load: LoadContext) -> None:
    keys = load.report.not_passed
    load.report.left_out += map(object_label, keys)
    # The rank that saved alone may be the only one to have such an object.
    if keys and not others.is_borrowed:
        load.report.inexact.append(
            f"{load.loader.reader.path} holds state for {join_first_few(map(repr, keys))}, which "
            "was not passed in extra and so starts afresh. Pass it under the same key."
        )


def _match_generators(saved: Contents, load: LoadContext) -> list[Action]:
    states = {name: load.loader.value(node) for name, node in saved.rng.items()}
    restorers = [generators.plan_globals(states, load.report.warnings)]
    restorers += generators.plan_devices(load.names, states, load.report.warnings)
    return [Action(Phase.GENERATORS, restore) for restore in restorers]
