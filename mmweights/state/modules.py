"""A module's state to nodes, and back into the same storage."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.errors import DamageError
from mmweights.format.records import Entry, Node
from mmweights.format.values import tensor_index
from mmweights.state import verdicts
from mmweights.state.deferred import DeferredCopies, is_copyable
from mmweights.state.names import Place, Tree
from mmweights.state.originals import Originals
from mmweights.state.plan import Plan
from mmweights.state.undo import Undo
from mmweights.tensors import codec, layout, private
from mmweights.tensors.table import Table
from mmweights.transfer import views

_PLAIN_VERSION = {"version": 1}


def capture(
    tree: Tree, prefix: str, table: Table, role: str, trained: set[int] | None
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return weights and version metadata. `trained` are the ids of optimized parameters."""
    state, weights = tree.root.state_dict(), {}
    parameters = tree.parameters()
    for key, value in state.items():
        name = tree.to_name(key)
        if isinstance(value, Tensor) and not is_lazy(value) and layout.is_strided(value):
            still: str | None = "buffer"
            if (live := parameters.get(name)) is not None:
                moving = live.requires_grad and (trained is None or id(live) in trained)
                still = None if moving else "frozen"
                if _is_same_shard(live, value):
                    value = live  # Its detached copies do not show their tie.
            weights[prefix + name] = ("tensor", table.add(value, prefix + name, role, still))
        else:
            weights[prefix + name] = codec.encode(value, prefix + name, table, role)
    versions, metadata = getattr(state, "_metadata", {}), {}
    for name, place in tree.places.items():
        if (found := versions.get(place.path[:-1], {})) != _PLAIN_VERSION:
            metadata[prefix + name] = codec.encode(found, f"{prefix}{name}_metadata", table, role)
    return weights, metadata


def _is_same_shard(live: Any, value: Any) -> bool:
    if not (layout.is_sharded(live) and layout.is_sharded(value)):
        return False
    ours, theirs = (layout.local_part(tensor)[0] for tensor in (live, value))
    if not ours.numel():  # No memory to go by, and no values to get wrong.
        return bool((live.shape, live.dtype) == (value.shape, value.dtype))
    return layout.identity(ours) == layout.identity(theirs)


def difference(entry: Entry, live: Tensor, any_dtype: bool = False) -> str | None:
    if entry.shape != live.shape:
        return f"saved {list(entry.shape)}, model has {list(live.shape)}"
    saved = layout.dtype_of(entry.dtype)
    if saved != live.dtype and not any_dtype and _breadth(saved) > _breadth(live.dtype):
        return f"saved as {entry.dtype}, which the model's {live.dtype} cannot hold"
    return None


def _breadth(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


class Restore:
    """Plans the load of one module when made, and changes it in `apply`.

    Tensors that no loading code can see are matched and copied here. If there are any others,
    load_state_dict runs as well, and decides about those.
    """

    def __init__(
        self,
        tree: Tree,
        prefix: str,
        weights: dict[str, Node],
        metadata: dict[str, Node] | None,
        plan: Plan,
    ) -> None:
        self._tree, self._prefix, self._plan = tree, prefix, plan
        self._copies: list[tuple[int, Tensor]] = []
        self._assigned: dict[int, tuple[int, Tensor]] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._values: dict[str, Any] = {}
        self._metadata = metadata and {n: plan.loader.value(v) for n, v in metadata.items()}
        if not all(isinstance(v, dict) for v in (self._metadata or {}).values()):
            raise DamageError("the manifest holds malformed module metadata")
        self._open = False  # Whether load_state_dict has anything to do.
        self._loaded: set[Any] = set()
        self._absent: dict[str, Tensor] = {}
        self._hooked: set[str] = set()
        left = dict(weights)
        for name, place in tree.places.items():
            self._match(name, place, left)
        for name, node in left.items():
            place, rest = tree.owner(name)
            if _takes(place, rest) or self._may_forgive(place):
                self._hand_over(name, node)
                plan.doubtful |= not _takes(place, rest)
            else:
                plan.unexpected.append(prefix + name)
        for name, live in self._absent.items():
            if not is_lazy(live) and is_copyable(live) and layout.identity(live) in self._loaded:
                self._values[name] = live  # It gets its value under another name.
            elif not self._may_forgive(tree.owner(name)[0]):
                plan.missing.append(prefix + name)
            else:
                plan.doubtful = True
                if live.is_meta and not plan.assign:
                    self._refuse_meta(name)

    def _may_forgive(self, place: Place) -> bool:
        return place.hooked or place.watched or place.path in self._hooked

    def _refuse_meta(self, name: str) -> None:
        advice = "call to_empty() first" if self._plan.assign else "pass assign=True"
        problem = f"the model's tensor is on the meta device; {advice}"
        self._plan.conflicts.append(f"{self._prefix}{name}: {problem}")

    def _match(self, prefix: str, place: Place, left: dict[str, Node]) -> None:
        module, plan = place.module, self._plan
        own: dict[str, Tensor | None] = {**private.own_parameters(module)}
        buffers = private.own_buffers(module)
        own.update(buffers)
        hooked, norm = place.hooked, private.is_norm(module)
        if norm and (self._metadata or {}).get(prefix, {}).get("version") in (None, 1):
            hooked |= any(prefix + n not in left for n, t in own.items() if t is not None)
            self._hooked.update([place.path] if hooked else [])
        self._open |= hooked or place.watched
        lacks_extra = (
            _takes(place, private.EXTRA_STATE) and prefix + private.EXTRA_STATE not in left
        )
        plan.doubtful |= lacks_extra
        if lacks_extra and not (hooked or place.watched):
            plan.missing.append(self._prefix + prefix + private.EXTRA_STATE)
        for leaf, live in own.items():
            name = prefix + leaf
            if name not in left:
                self._absent.update({} if live is None else {name: live})
                continue
            index = tensor_index(left[name])
            if live is not None and (index is None or is_lazy(live) or not is_copyable(live)):
                value = self._hand_over(name, left.pop(name), copied=True)
                plan.doubtful |= hooked and not is_lazy(live)
                if live.is_meta and not plan.assign:
                    self._refuse_meta(name)
                shaped = isinstance(value, Tensor) and not is_lazy(value) and not is_lazy(live)
                if not hooked and shaped and value.shape != live.shape:
                    problem = f"saved {list(value.shape)}, model has {list(live.shape)}"
                    plan.mismatched[self._prefix + name] = problem
                    del self._values[name]
            elif index is not None and leaf in buffers and not norm and self._is_unset(live, index):
                device = _device(module, self._tree.root) if live is None else live.device
                self._values[name] = plan.loader.new(index, _real(device))
                self._buffers.append((module, leaf, self._values[name]))
                del left[name]
            elif live is not None and index is not None:
                self._match_tensor(name, index, live, hooked, left.pop(name))

    def _is_unset(self, live: Tensor | None, index: int) -> bool:
        return live is None or (
            not live.numel() and live.shape != self._plan.loader.entry(index).shape
        )

    def _match_tensor(self, name: str, index: int, live: Tensor, hooked: bool, node: Node) -> None:
        plan, label = self._plan, self._prefix + name
        assign = plan.assign and (live.is_meta or live.is_cpu) and not layout.is_sharded(live)
        problem = difference(plan.loader.entry(index), live, assign and not live.requires_grad)
        expanded = not assign and 0 in live.stride() and views.unexpanded(live) != live.shape
        if expanded and not problem and not plan.loader.repeats_like(index, live):
            problem = "the model's tensor is expanded, so it cannot hold the saved values"
        if hooked and (problem or not layout.is_sharded(live)):
            self._hand_over(name, node, copied=True)
        elif not problem:
            self._values[name] = live
        if problem:
            plan.mismatched.update({} if hooked else {label: problem})
            plan.doubtful = True
            return
        plan.targets.append((label, index, live))
        self._loaded.add(layout.identity(live))
        if assign:
            self._assign(index, live)
        elif live.is_meta:
            self._refuse_meta(name)
        elif self._values[name] is live:
            plan.loader.need(index, live)
            self._copies.append((index, live))

    def _assign(self, index: int, live: Tensor) -> None:
        plan, identity = self._plan, layout.identity(live)
        if identity not in plan.assigned:
            # Tensors that are apart in the model must not come to share memory.
            make = plan.loader.new if index in plan.given_out else plan.loader.mapped
            plan.assigned[identity] = make(index)
            plan.given_out.add(index)
        if id(live) not in plan.replacements:
            plan.replacements[id(live)] = plan.assigned[identity]
            self._assigned[id(live)] = index, live

    def _hand_over(self, name: str, node: Node, copied: bool = False) -> Any:
        """`copied` says that the model has a tensor for it, so it need not go to a GPU first."""
        self._open, loader = True, self._plan.loader
        lend = partial(loader.mapped, lend=True) if copied else loader.lent
        module = self._tree.owner(name)[0].module
        originals = Originals(module.get_extra_state, self._prefix + name, self._plan)
        self._values[name] = codec.decode(node, lend, loader.check, originals.builders)
        return self._values[name]

    @property
    def hooked_modules(self) -> list[nn.Module]:
        """What `prepare` may change."""
        return [place.module for place in self._tree.places.values()] if self._open else []

    def prepare(self, undo: Undo) -> None:
        """Run load_state_dict if need be, and add its verdict to the plan. Copies wait."""
        if self._open:
            self._deferred = DeferredCopies(self._plan.loader, self._copies, undo.touching)
            self._deferred.done = {(index, key) for key, (index, _) in self._assigned.items()}
            self._deferred.on_meta = partial(_materialise, undo) if self._plan.assign else None
            self._install(undo.add)
            self._load_state_dict()

    def apply(self) -> None:
        if self._open:
            self._deferred.flush()
        else:
            self._install(lambda step: None)
            self._plan.loader.copy(list({id(t): (i, t) for i, t in self._copies}.values()))

    def _install(self, on_undo: Callable[[Callable[[], None]], None]) -> None:
        for module, leaf, tensor in self._buffers:
            if (old := getattr(module, leaf)) is None or old.is_meta:
                setattr(module, leaf, tensor)
            else:
                old.data = tensor
        for place in self._tree.places.values() if self._plan.assign else ():
            for value in vars(place.module).values():
                # The old weight_norm keeps its last result, whose graph would forbid the swap.
                if isinstance(value, Tensor) and value.is_meta and value.grad_fn:
                    with suppress(RuntimeError):  # A view cannot be detached in place.
                        value.detach_()
        # The objects stay and get other memory, since ties and optimizers refer to them.
        for key, (_, live) in self._assigned.items():
            other = self._plan.replacements[key].detach()
            if live.is_meta:
                private.swap(live, other.requires_grad_(live.requires_grad))
                on_undo(partial(private.swap, live, other))
            else:
                live.data = other

    def _load_state_dict(self) -> None:
        tree, plan, prefix = self._tree, self._plan, self._prefix
        state: Any = OrderedDict((tree.to_key(n), v) for n, v in self._values.items())
        if self._metadata is not None:
            state._metadata = {
                place.path[:-1]: self._metadata.get(name, dict(_PLAIN_VERSION))
                for name, place in tree.places.items()
            }
        while True:
            verdict = verdicts.of(tree.root, state, self._deferred)
            sizes = {tree.from_report(key): problem for key, problem in verdict.sizes.items()}
            plan.mismatched.update({prefix + name: problem for name, problem in sizes.items()})
            # An override was cut short by torch's error, and has yet to do the rest of its work.
            if not (verdict.raised and tree.has_own_loader and not plan.strict):
                break
            if not [state.pop(key) for key in map(tree.to_key, sizes) if key in state]:
                raise RuntimeError(verdict.raised)
        known = {*plan.missing, *plan.mismatched}
        missing = (prefix + tree.from_report(key) for key in verdict.missing)
        plan.missing += [name for name in missing if name not in known]
        plan.unexpected += [prefix + tree.from_report(key) for key in verdict.unexpected]


def _materialise(undo: Undo, live: Tensor, value: Tensor) -> None:
    """Assign a value that a hook renamed or made. It gets memory of its own, not a mapping."""
    other = torch.empty_like(live, dtype=value.dtype, device=value.device).copy_(value.detach())
    private.swap(live, other.requires_grad_(live.requires_grad))
    undo.add(partial(private.swap, live, other))


def _takes(place: Place, name: str) -> bool:
    custom = type(place.module).set_extra_state is not nn.Module.set_extra_state
    return custom and name == private.EXTRA_STATE


def _device(*modules: nn.Module) -> torch.device:
    tensors = (t for m in modules for source in (m.parameters(), m.buffers()) for t in source)
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _real(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device
