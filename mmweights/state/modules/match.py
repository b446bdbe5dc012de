"""Match saved weights against a live module by name. Nothing live changes here.

Most tensors pass through no loading code but torch's plain copy. Those are checked here, and later
copied straight from the files. Any others are handed to load_state_dict, which decides about them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.errors import ManifestError
from mmweights.format.nodes import tensor_row
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state import pairing, private
from mmweights.state.modules import attached, subclasses
from mmweights.state.modules.record import SavedModule
from mmweights.state.names import Place, Tree
from mmweights.state.originals import Originals
from mmweights.state.plan import Copy, LoadContext, Matched
from mmweights.tensors import codec, layout
from mmweights.tensors.layout import is_copyable
from mmweights.tensors.loader import CPU
from mmweights.transfer import views


class Assignment(NamedTuple):
    """A live tensor that gets other memory, as assign=True asks."""

    row: int
    tensor: Tensor
    memory: Tensor


class Replacement(NamedTuple):
    """A new tensor for an attribute of a module that has none to take the saved values."""

    module: nn.Module
    attribute: str
    tensor: Tensor


@dataclass
class ModulePlan:
    """How one model, or one module in `extra`, is to get its saved weights."""

    tree: Tree
    prefix: str  # What comes before its names in messages.
    metadata: dict[str, Any] | None  # Decoded, by prefix. None if the versions are unknown.
    copies: list[Copy] = field(default_factory=list)
    assignments: dict[int, Assignment] = field(default_factory=dict)  # By the live tensor's id.
    replacements: list[Replacement] = field(default_factory=list)
    restorers: list[Callable[[], None]] = field(default_factory=list)  # For attached state.
    needs_load_state_dict: bool = False
    # What load_state_dict is given, by name. A live tensor stands for one that is copied into it.
    state: dict[str, Any] = field(default_factory=dict)


def match_module(
    tree: Tree, prefix: str, saved: SavedModule, load: LoadContext, with_metrics: bool
) -> ModulePlan:
    """Return the plan for loading a module, and add what does not fit to the load's report."""
    metadata = _decode_metadata(saved, load)
    plan = ModulePlan(tree, prefix, metadata)
    _Matcher(plan, dict(saved.weights), load).match()
    if with_metrics and metadata is not None:
        plan.restorers += attached.plan_metrics(tree, prefix, metadata, load)
    return plan


def _decode_metadata(saved: SavedModule, load: LoadContext) -> dict[str, Any] | None:
    if not saved.has_versions:
        return None
    metadata = {prefix: load.loader.value(node) for prefix, node in saved.metadata.items()}
    if not all(isinstance(fields, dict) for fields in metadata.values()):
        raise ManifestError("the manifest holds malformed module metadata")
    return metadata


class _Slot(NamedTuple):
    """One parameter or persistent buffer of a module."""

    name: str
    module: nn.Module
    attribute: str
    hooked: bool  # Its value passes through somebody's loading code.
    may_be_unset: bool  # It is a buffer that its module may leave None or empty until it is used.


class _Matcher:
    """The matching of one module, which fills in its plan."""

    def __init__(self, plan: ModulePlan, unmatched: dict[str, Node], load: LoadContext) -> None:
        self._plan = plan
        self._unmatched = unmatched  # The saved weights that have not been given a place yet.
        self._load = load
        self._not_saved: dict[str, Tensor] = {}  # The live tensors that have no saved weight.
        self._old_norm_paths: set[str] = set()  # Torch's own loading code upgrades these layers.

    def match(self) -> None:
        matched = self._load.weights.matched
        first_match = len(matched)
        for prefix, place in self._plan.tree.places.items():
            self._match_submodule(prefix, place)
        self._settle_unmatched()
        if self._not_saved:
            self._settle_not_saved(matched[first_match:])

    # The tensors of each submodule.

    def _match_submodule(self, prefix: str, place: Place) -> None:
        """Match the tensors that one module holds itself."""
        module = place.module
        self._plan.restorers += attached.plan_scales(
            module, prefix, self._unmatched, self._plan.prefix + prefix, self._load
        )
        buffers = private.own_buffers(module)
        tensors: dict[str, Tensor | None] = {**private.own_parameters(module), **buffers}
        is_norm = private.is_norm(module)
        if is_norm and self._is_old_norm(prefix, tensors):
            self._old_norm_paths.add(place.path)
        hooked = place.hooked or place.path in self._old_norm_paths
        if hooked or place.watched:
            self._plan.needs_load_state_dict = True
        if _takes_extra_state(module):
            self._require_extra_state(prefix, place)
        if not (hooked or self._load.assign):
            tensors = self._match_identical(prefix, tensors)
        for attribute, live in tensors.items():
            may_be_unset = attribute in buffers and not is_norm
            self._match_slot(
                _Slot(prefix + attribute, module, attribute, hooked, may_be_unset), live
            )

    def _is_old_norm(self, prefix: str, tensors: dict[str, Tensor | None]) -> bool:
        """Return whether a norm layer was saved by an early torch, which gave it fewer tensors."""
        version = (self._plan.metadata or {}).get(prefix, {}).get("version")
        if version not in (None, 1):
            return False
        names = (prefix + attribute for attribute, live in tensors.items() if live is not None)
        return any(name not in self._unmatched for name in names)

    def _require_extra_state(self, prefix: str, place: Place) -> None:
        name = prefix + private.EXTRA_STATE
        if name not in self._unmatched:
            self._load.weights.needs_hooks = True
            if not self._may_forgive(place):
                self._load.report.missing.append(self._plan.prefix + name)

    def _match_identical(self, prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
        """Match the parameters that have their rows' shapes and dtypes. Return the other tensors.

        That is most of them, and this is far quicker than `_match_slot`.
        """
        plan = self._plan
        candidates = {}
        for attribute, live in tensors.items():
            row = tensor_row(self._unmatched.get(prefix + attribute))
            if row is not None and type(live) is nn.Parameter:
                candidates[attribute] = row, live
        others = dict(tensors)
        for attribute in self._load.loader.need_those_alike(candidates):
            name = prefix + attribute
            row, live = candidates[attribute]
            del self._unmatched[name], others[attribute]
            plan.state[name] = live
            plan.copies.append(candidates[attribute])
            self._load.weights.matched.append(Matched(plan.prefix + name, row, live))
        return others

    def _match_slot(self, slot: _Slot, live: Tensor | None) -> None:
        """Match any one tensor, by the way that suits it and its saved value."""
        if slot.name not in self._unmatched:
            if live is not None:
                self._not_saved[slot.name] = live
            return
        node = self._unmatched[slot.name]
        row = tensor_row(node)
        if live is None:
            if row is None or not slot.may_be_unset:
                return  # It stays unmatched.
            self._replace_buffer(slot, row, _device_of(slot.module, self._plan.tree.root))
        elif row is None or is_lazy(live) or not is_copyable(live):
            self._match_unusual(slot, live, node)
        elif slot.may_be_unset and self._is_placeholder(live, row):
            self._replace_buffer(slot, row, live.device)
        else:
            self._match_ordinary(slot, live, row, node)
        del self._unmatched[slot.name]

    def _is_placeholder(self, buffer: Tensor, row: int) -> bool:
        return not buffer.numel() and buffer.shape != self._load.loader.info(row).shape

    def _replace_buffer(self, slot: _Slot, row: int, device: torch.device) -> None:
        self._replace(slot, self._load.loader.new(row, CPU if device.type == "meta" else device))

    def _replace(self, slot: _Slot, tensor: Tensor) -> None:
        self._plan.state[slot.name] = tensor
        self._plan.replacements.append(Replacement(slot.module, slot.attribute, tensor))

    def _match_unusual(self, slot: _Slot, live: Tensor, node: Node) -> None:
        """Match a weight that is lazy, sparse, quantized or a subclass, live or as it was saved."""
        load = self._load
        if tensor_row(node) is None and not slot.hooked and self._match_subclass(slot, live, node):
            return
        value = self._hand_over(slot.name, node, has_live_tensor=True)
        if live.is_meta and not load.assign:
            self._refuse_meta(slot.name)
        if is_lazy(live):
            return  # It takes any shape.
        if slot.hooked:
            load.weights.needs_hooks = True
        elif isinstance(value, Tensor) and not is_lazy(value):
            problem = subclasses.why_not_copyable(value, live)
            if problem:
                load.report.mismatched[self._plan.prefix + slot.name] = problem
                del self._plan.state[slot.name]

    def _match_subclass(self, slot: _Slot, live: Tensor, node: Node) -> bool:
        """Match a saved tensor subclass without load_state_dict. Return whether that worked."""
        load = self._load
        copies = subclasses.inner_copies(slot.name, node, live, load)
        if copies is not None:
            for row, inner in copies:
                load.loader.need(row, inner)
                load.weights.matched.append(Matched(self._plan.prefix + slot.name, row, inner))
            self._plan.copies += copies
            self._plan.state[slot.name] = live
            return True
        replacement = subclasses.replacement_for(node, live, load)
        if replacement is not None:
            self._replace(slot, replacement)
        return replacement is not None

    def _match_ordinary(self, slot: _Slot, live: Tensor, row: int, node: Node) -> None:
        """Match a strided tensor or a DTensor with a saved row."""
        load = self._load
        is_sharded = shards.is_sharded(live)
        assigns = load.assign and (live.is_meta or live.is_cpu) and not is_sharded
        if problem := self._why_unfit(live, row, assigns):
            load.weights.needs_hooks = True
            if slot.hooked:  # The hook may make it fit.
                self._hand_over(slot.name, node, has_live_tensor=True)
            else:
                load.report.mismatched[self._plan.prefix + slot.name] = problem
            return
        load.weights.matched.append(Matched(self._plan.prefix + slot.name, row, live))
        is_handed_over = slot.hooked and not is_sharded
        if is_handed_over:
            self._hand_over(slot.name, node, has_live_tensor=True)
        else:
            self._plan.state[slot.name] = live
        if assigns:
            self._assign(live, row)
        elif live.is_meta:
            self._refuse_meta(slot.name)
        elif not is_handed_over:
            load.loader.need(row, live)
            self._plan.copies.append((row, live))

    def _why_unfit(self, live: Tensor, row: int, assigns: bool) -> str | None:
        loader = self._load.loader
        any_dtype = assigns and not live.requires_grad
        if problem := pairing.why_unfit(loader.info(row), live, any_dtype):
            return problem
        is_expanded = 0 in live.stride() and views.unexpanded(live) != live.shape
        if is_expanded and not assigns and not loader.repeats_like(row, live):
            return "the model's tensor is expanded, so it cannot hold the saved values"
        return None

    def _assign(self, live: Tensor, row: int) -> None:
        """Choose the memory that a tensor is to have. Tied tensors get the same."""
        loader = self._load.loader
        weights = self._load.weights
        identity = layout.identity(live)
        if identity not in weights.assigned:
            # Tensors that are apart in the model must not come to share a row's mapping.
            is_taken = row in weights.mapped_rows
            weights.assigned[identity] = loader.new(row) if is_taken else loader.mapped(row)
            weights.mapped_rows.add(row)
        self._plan.assignments[id(live)] = Assignment(row, live, weights.assigned[identity])

    # What is left when all submodules have been matched.

    def _settle_unmatched(self) -> None:
        """Hand over or report each saved weight that is for no live tensor."""
        for name, node in self._unmatched.items():
            place, rest = self._plan.tree.owner(name)
            if rest == private.EXTRA_STATE and _takes_extra_state(place.module):
                self._hand_over(name, node, has_live_tensor=False)
            elif self._may_forgive(place):
                self._hand_over(name, node, has_live_tensor=False)
                self._load.weights.needs_hooks = True
            else:
                self._load.report.unexpected.append(self._plan.prefix + name)

    def _settle_not_saved(self, matched: list[Matched]) -> None:
        """Excuse or report each live tensor that has no saved weight."""
        load = self._load
        loaded = {layout.identity(weight.tensor) for weight in matched}
        for name, live in self._not_saved.items():
            full_name = self._plan.prefix + name
            place, _ = self._plan.tree.owner(name)
            is_tied = not is_lazy(live) and is_copyable(live) and layout.identity(live) in loaded
            if is_tied or full_name in load.weights.kept:
                self._plan.state[name] = live  # It gets its value under another name, or keeps it.
            elif self._may_forgive(place):
                load.weights.needs_hooks = True
                if live.is_meta and not load.assign:
                    self._refuse_meta(name)
            else:
                load.report.missing.append(full_name)

    # For all of the above.

    def _may_forgive(self, place: Place) -> bool:
        """Return whether loading code may accept names at this place that do not match."""
        return place.hooked or place.watched or place.path in self._old_norm_paths

    def _refuse_meta(self, name: str) -> None:
        advice = "call to_empty() first" if self._load.assign else "pass assign=True"
        problem = f"the model's tensor is on the meta device; {advice}"
        self._load.report.conflicts.append(f"{self._plan.prefix}{name}: {problem}")

    def _hand_over(self, name: str, node: Node, has_live_tensor: bool) -> Any:
        """Decode a saved weight for load_state_dict, and return it.

        If the model has a tensor to copy it into, it need not go to a GPU first.
        """
        load = self._load
        place, _ = self._plan.tree.owner(name)
        present_state: Callable[[], Any]
        if name.endswith(private.EXTRA_STATE):
            present_state = place.module.get_extra_state
            home_of = pairing.homes(node, present_state, load)
        else:
            present_state = place.module.state_dict
            home_of = pairing.homes(node, pairing.no_state, load)

        def view_of(row: int) -> Tensor:
            return load.loader.temporary_view(row, CPU if has_live_tensor else home_of(row))

        builders = Originals(present_state, self._plan.prefix + name, load).builders
        value = codec.decode(node, view_of, load.loader.check, builders)
        self._plan.state[name] = value
        self._plan.needs_load_state_dict = True
        return value


def _takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _device_of(*modules: nn.Module) -> torch.device:
    """Return the device of the first tensor in some modules, or the CPU if they have none."""
    for module in modules:
        for tensor in chain(module.parameters(), module.buffers()):
            return tensor.device
    return CPU
