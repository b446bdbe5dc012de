"""Match saved weights against a live module by name, and load them into the same storage."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmweights.errors import ManifestError
from mmweights.format import contents
from mmweights.format.records import Node, TensorInfo
from mmweights.format.values import renumber, tensor_row
from mmweights.ranks import shards
from mmweights.state import pairing, private
from mmweights.state.hooks import keys
from mmweights.state.hooks.deferred import DeferredCopies
from mmweights.state.hooks.undo import Undo
from mmweights.state.modules import attached
from mmweights.state.names import Place, Tree
from mmweights.state.originals import Originals
from mmweights.state.plan import Load, Phase, Step
from mmweights.tensors import classes, codec, layout
from mmweights.tensors.layout import is_copyable
from mmweights.tensors.loader import CPU
from mmweights.tensors.private import swap
from mmweights.tensors.table import Table
from mmweights.transfer import views

PLAIN_VERSION = {"version": 1}


def difference(info: TensorInfo, live: Tensor, any_dtype: bool = False) -> str | None:
    if info.shape != live.shape:
        return f"saved {list(info.shape)}, model has {list(live.shape)}"
    saved = layout.dtype_of(info.dtype)
    if saved != live.dtype and not any_dtype and _breadth(saved) > _breadth(live.dtype):
        return f"saved as {info.dtype}, which the model's {live.dtype} cannot hold"
    return None


def _other_form(value: Any, live: Any) -> str | None:
    if value.shape != live.shape:
        return f"saved {list(value.shape)}, model has {list(live.shape)}"
    if not (classes.is_wrapper(value) or classes.is_wrapper(live)):
        return None
    try:  # Only the classes know what they can be copied from.
        with torch.no_grad():
            live.clone().copy_(value)
    except Exception:
        return (
            f"saved a {type(value).__name__}, which the model's {type(live).__name__} cannot take"
        )
    return None


def _breadth(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


class ModuleLoad:
    """Plans the load of one module when made, and changes it in its `steps`.

    Tensors that no loading code can see are matched and copied here. If there are any others,
    load_state_dict runs as well, and decides about those.
    """

    def __init__(
        self,
        tree: Tree,
        prefix: str,
        weights: dict[str, Node],
        metadata: dict[str, Node] | None,
        load: Load,
        with_metrics: bool,
    ) -> None:
        self._tree, self._prefix, self._load = tree, prefix, load
        self._copies: list[tuple[int, Tensor]] = []
        self._assigned: dict[int, tuple[int, Tensor, Tensor]] = {}  # Row, tensor and new memory.
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._values: dict[str, Any] = {}
        self._metadata = metadata and {n: load.loader.value(v) for n, v in metadata.items()}
        if not all(isinstance(v, dict) for v in (self._metadata or {}).values()):
            raise ManifestError("the manifest holds malformed module metadata")
        self._open = False  # Whether load_state_dict has anything to do.
        first_matched = len(load.weights.matched)
        self._absent: dict[str, Tensor] = {}
        self._hooked: set[str] = set()
        left = dict(weights)
        self._attached: list[Callable[[], None]] = []
        for name, place in tree.places.items():
            module, label = place.module, prefix + name
            self._attached += attached.plan_quantized(module, name, left, label, load)
            self._match(name, place, left)
            if with_metrics and metadata is not None:
                gathered = (self._metadata or {}).get(name, {}).get(attached.METRIC)
                self._attached += attached.plan_metric(module, gathered, label[:-1], load)
        if with_metrics:
            attached.warn_of_unplaced(self._metadata or {}, tree, prefix, load)
        for name, node in left.items():
            place, rest = tree.owner(name)
            if _takes(place, rest) or self._may_forgive(place):
                self._hand_over(name, node)
                load.weights.needs_hooks |= not _takes(place, rest)
            else:
                load.report.unexpected.append(prefix + name)
        matched = load.weights.matched[first_matched:] if self._absent else []
        loaded = {layout.identity(tensor) for _, _, tensor in matched}
        for name, live in self._absent.items():
            if not is_lazy(live) and is_copyable(live) and layout.identity(live) in loaded:
                self._values[name] = live  # It gets its value under another name.
            elif prefix + name in load.weights.kept:
                self._values[name] = live
            elif not self._may_forgive(tree.owner(name)[0]):
                load.report.missing.append(prefix + name)
            else:
                load.weights.needs_hooks = True
                if live.is_meta and not load.assign:
                    self._refuse_meta(name)

    def _may_forgive(self, place: Place) -> bool:
        return place.hooked or place.watched or place.path in self._hooked

    def _refuse_meta(self, name: str) -> None:
        advice = "call to_empty() first" if self._load.assign else "pass assign=True"
        problem = f"the model's tensor is on the meta device; {advice}"
        self._load.report.conflicts.append(f"{self._prefix}{name}: {problem}")

    def _match(self, prefix: str, place: Place, left: dict[str, Node]) -> None:
        module, load = place.module, self._load
        own: dict[str, Tensor | None] = {**private.own_parameters(module)}
        buffers = private.own_buffers(module)
        own.update(buffers)
        hooked, norm = place.hooked, private.is_norm(module)
        if norm and (self._metadata or {}).get(prefix, {}).get("version") in (None, 1):
            hooked |= any(prefix + n not in left for n, t in own.items() if t is not None)
            self._hooked.update([place.path] if hooked else [])
        self._open |= hooked or place.watched
        extra = prefix + private.EXTRA_STATE
        lacks_extra = _takes(place, private.EXTRA_STATE) and extra not in left
        load.weights.needs_hooks |= lacks_extra
        if lacks_extra and not (hooked or place.watched):
            load.report.missing.append(self._prefix + extra)
        if not (hooked or load.assign):
            own = self._match_alike(prefix, own, left)
        for leaf, live in own.items():
            name = prefix + leaf
            if name not in left:
                self._absent.update({} if live is None else {name: live})
                continue
            row = tensor_row(left[name])
            if (
                row is None
                and not hooked
                and (
                    self._match_wrapper(name, left[name], live)
                    or self._assign_wrapper(name, left[name], live, module)
                )
            ):
                del left[name]
            elif live is not None and (row is None or is_lazy(live) or not is_copyable(live)):
                value = self._hand_over(name, left.pop(name), copied=True)
                load.weights.needs_hooks |= hooked and not is_lazy(live)
                if live.is_meta and not load.assign:
                    self._refuse_meta(name)
                shaped = isinstance(value, Tensor) and not is_lazy(value) and not is_lazy(live)
                if not hooked and shaped and (problem := _other_form(value, live)):
                    load.report.mismatched[self._prefix + name] = problem
                    del self._values[name]
            elif row is not None and leaf in buffers and not norm and self._is_unset(live, row):
                device = _device(module, self._tree.root) if live is None else live.device
                self._values[name] = load.loader.new(row, _real(device))
                self._buffers.append((module, leaf, self._values[name]))
                del left[name]
            elif live is not None and row is not None:
                self._match_tensor(name, row, live, hooked, left.pop(name))

    def _match_alike(
        self, prefix: str, own: dict[str, Any], left: dict[str, Node]
    ) -> dict[str, Any]:
        """Match the parameters that are just like their rows, as most are. Return the others."""
        pairs = {
            leaf: (row, live)
            for leaf, live in own.items()
            if type(live) is nn.Parameter
            and (row := tensor_row(left.get(prefix + leaf))) is not None
        }
        others, matched = dict(own), self._load.weights.matched
        for leaf in self._load.loader.need_those_alike(pairs):
            name, (row, live) = prefix + leaf, pairs[leaf]
            del left[name], others[leaf]
            self._values[name] = live
            self._copies.append(pairs[leaf])
            matched.append((self._prefix + name, row, live))
        return others

    def _match_wrapper(self, name: str, node: Node, live: Any) -> bool:
        """A subclass of the same kind and settings is loaded through the tensors inside it."""
        if not classes.is_wrapper(live) or live.is_meta:
            return False
        ours, rows = codec.encode(live, name, table := Table(), "model"), [*contents.rows(node)]
        if len(numbers := [*contents.rows(ours)]) != len(rows):
            return False
        pairs = [(row, table.wholes[number]) for row, number in zip(rows, numbers)]
        renumbered = renumber(
            ours, [dict(zip(numbers, rows))[n] for n in range(len(table.entries))]
        )
        if renumbered != node or any(difference(self._load.loader.info(r), t) for r, t in pairs):
            return False
        for row, inner in pairs:
            self._load.loader.need(row, inner)
            self._load.weights.matched.append((self._prefix + name, row, inner))
        self._copies += pairs
        self._values[name] = live
        return True

    def _assign_wrapper(self, name: str, node: Node, live: Any, module: nn.Module) -> bool:
        """A quantized weight takes the place of one on the meta device, as torchao loads them."""
        load = self._load
        # This makes a new object, which a tie or an optimizer would not refer to.
        alone = len(load.names.parameters.get(id(live), ())) == 1 and not load.resuming
        if not (load.assign and alone and live.is_meta and "subclass" in contents.tags(node)):
            return False
        value = codec.decode(node, load.loader.mapped, load.loader.check)
        if not classes.is_wrapper(value) or value.shape != live.shape:
            return False
        self._values[name] = nn.Parameter(value, requires_grad=False)
        self._buffers.append((module, name.rpartition(".")[2], self._values[name]))
        return True

    def _is_unset(self, live: Tensor | None, row: int) -> bool:
        return live is None or (
            not live.numel() and live.shape != self._load.loader.info(row).shape
        )

    def _match_tensor(self, name: str, row: int, live: Tensor, hooked: bool, node: Node) -> None:
        load, label = self._load, self._prefix + name
        assign = load.assign and (live.is_meta or live.is_cpu) and not shards.is_sharded(live)
        problem = difference(load.loader.info(row), live, assign and not live.requires_grad)
        expanded = not assign and 0 in live.stride() and views.unexpanded(live) != live.shape
        if expanded and not problem and not load.loader.repeats_like(row, live):
            problem = "the model's tensor is expanded, so it cannot hold the saved values"
        if hooked and (problem or not shards.is_sharded(live)):
            self._hand_over(name, node, copied=True)
        elif not problem:
            self._values[name] = live
        if problem:
            load.report.mismatched.update({} if hooked else {label: problem})
            load.weights.needs_hooks = True
            return
        load.weights.matched.append((label, row, live))
        if assign:
            self._assign(row, live)
        elif live.is_meta:
            self._refuse_meta(name)
        elif self._values[name] is live:
            load.loader.need(row, live)
            self._copies.append((row, live))

    def _assign(self, row: int, live: Tensor) -> None:
        load, identity = self._load, layout.identity(live)
        if identity not in load.weights.assigned:
            # Tensors that are apart in the model must not come to share memory.
            make = load.loader.new if row in load.weights.mapped_rows else load.loader.mapped
            load.weights.assigned[identity] = make(row)
            load.weights.mapped_rows.add(row)
        self._assigned[id(live)] = row, live, load.weights.assigned[identity]

    def _hand_over(self, name: str, node: Node, copied: bool = False) -> Any:
        """`copied` says that the model has a tensor for it, so it need not go to a GPU first."""
        self._open, loader = True, self._load.loader
        module, is_extra = self._tree.owner(name)[0].module, name.endswith(private.EXTRA_STATE)
        shown = module.get_extra_state if is_extra else module.state_dict
        homes = pairing.homes(node, shown if is_extra else dict, self._load)

        def lend(row: int) -> Tensor:
            return loader.temporary_view(row, CPU if copied else homes(row))

        originals = Originals(shown, self._prefix + name, self._load)
        self._values[name] = codec.decode(node, lend, loader.check, originals.builders)
        return self._values[name]

    def steps(self) -> list[Step]:
        after = [Step(Phase.STATE, run) for run in self._attached]
        if not self._open:
            return [Step(Phase.WEIGHTS, self._copy), *after]
        return [
            Step(Phase.REMEMBER, self._remember),
            Step(Phase.HOOKS, self._run_hooks),
            Step(Phase.WEIGHTS, lambda: self._deferred.flush()),
            *after,
        ]

    def _copy(self) -> None:
        self._install(lambda step: None)
        self._load.loader.copy(list({id(pair[1]): pair for pair in self._copies}.values()))

    def _remember(self) -> None:
        if self._load.strict and self._load.weights.needs_hooks:
            self._load.weights.undo.remember(p.module for p in self._tree.places.values())

    def _run_hooks(self) -> None:
        """Run load_state_dict, and add its answer to the report. Copies wait."""
        undo = self._load.weights.undo
        self._deferred = DeferredCopies(self._load.loader, self._copies, undo.touching)
        self._deferred.done = {(row, key) for key, (row, *_) in self._assigned.items()}
        self._deferred.on_meta = partial(_materialise, undo) if self._load.assign else None
        self._install(undo.add)
        self._load_state_dict()

    def _install(self, on_undo: Callable[[Callable[[], None]], None]) -> None:
        for module, leaf, tensor in self._buffers:
            if (old := getattr(module, leaf)) is None or old.is_meta:
                setattr(module, leaf, tensor)
            else:
                old.data = tensor
        for place in self._tree.places.values() if self._load.assign else ():
            for value in vars(place.module).values():
                # The old weight_norm keeps its last result, whose graph would forbid the swap.
                if isinstance(value, Tensor) and value.is_meta and value.grad_fn:
                    with suppress(RuntimeError):  # A view cannot be detached in place.
                        value.detach_()
        # The objects stay and get other memory, since ties and optimizers refer to them.
        for _, live, memory in self._assigned.values():
            other = memory.detach()
            if live.is_meta:
                swap(live, other.requires_grad_(live.requires_grad))
                on_undo(partial(swap, live, other))
            else:
                live.data = other

    def _load_state_dict(self) -> None:
        tree, load, prefix = self._tree, self._load, self._prefix
        state: Any = OrderedDict((tree.to_key(n), v) for n, v in self._values.items())
        if self._metadata is not None:
            state._metadata = {
                place.path[:-1]: self._metadata.get(name, dict(PLAIN_VERSION))
                for name, place in tree.places.items()
            }
        while True:
            answer = keys.load_state_dict(tree.root, state, self._deferred)
            sizes = {tree.from_report(key): problem for key, problem in answer.sizes.items()}
            load.report.mismatched |= {prefix + name: problem for name, problem in sizes.items()}
            # An override was cut short by torch's error, and has yet to do the rest of its work.
            if not (answer.raised and tree.has_own_loader and not load.strict):
                break
            if not [state.pop(key) for key in map(tree.to_key, sizes) if key in state]:
                raise RuntimeError(answer.raised)
        known = {*load.report.missing, *load.report.mismatched}
        missing = (prefix + tree.from_report(key) for key in answer.missing)
        load.report.missing += [name for name in missing if name not in known]
        load.report.unexpected += [prefix + tree.from_report(key) for key in answer.unexpected]


def _materialise(undo: Undo, live: Tensor, value: Tensor) -> None:
    """Assign a value that a hook renamed or made. It gets memory of its own, not a mapping."""
    other = torch.empty_like(live, dtype=value.dtype, device=value.device).copy_(value.detach())
    swap(live, other.requires_grad_(live.requires_grad))
    undo.add(partial(swap, live, other))


def _takes(place: Place, name: str) -> bool:
    custom = type(place.module).set_extra_state is not nn.Module.set_extra_state
    return custom and name == private.EXTRA_STATE


def _device(*modules: nn.Module) -> torch.device:
    held = (t for m in modules for source in (m.parameters(), m.buffers()) for t in source)
    return next((tensor.device for tensor in held), CPU)


def _real(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device
