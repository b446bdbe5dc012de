"""An optimizer's state to nodes, and back by parameter name.

Optimizer.load_state_dict matches by position, casts state to the parameter's dtype and garbles
strings, yet only it runs the hooks and migrations. So it is called with tensors that are already
right, and with whatever it would spoil hidden from it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from mmweights.errors import DamageError, some
from mmweights.format import values
from mmweights.format.records import Entry, Node
from mmweights.state.deferred import is_copyable, tensors_in
from mmweights.state.modules import difference
from mmweights.state.names import refuse_unsupported
from mmweights.state.plan import Plan
from mmweights.tensors import codec, layout
from mmweights.tensors.loader import CPU
from mmweights.tensors.table import Table

_LIVE_SETTINGS = ("capturable", "param_names")  # These describe this process, not the run.
_FROM_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def inner(optimizer: Any) -> Any:
    """The optimizer inside a wrapper that only passes state through, such as Accelerate's."""
    refuse_unsupported(type(optimizer))
    if not all(hasattr(optimizer, a) for a in ("param_groups", "state_dict", "load_state_dict")):
        raise TypeError(
            "opt must be an optimizer, or a dict or list of them; found "
            f"{type(optimizer).__name__}. The order of the arguments is model, opt, path."
        )
    wrapped = getattr(optimizer, "optimizer", None)
    return inner(wrapped) if isinstance(wrapped, Optimizer) else optimizer


def parameters(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _names(optimizer: Any, known: dict[int, list[str]]) -> list[list[str]]:
    """The names of each parameter. Those outside the models are numbered in their order."""
    outside = (f"#{n}" for n in range(len(parameters(optimizer))))
    return [known.get(id(p)) or [next(outside)] for p in parameters(optimizer)]


def capture(optimizer: Any, label: str, known: dict[int, list[str]], table: Table) -> Node:
    def encode(value: Any, path: str) -> Node:
        return codec.encode(value, f"{label}.{path}", table, "optimizer", sharded=True)

    kind, whole = type(inner(optimizer)).__name__, dict(optimizer.state_dict())
    live, names = parameters(optimizer), [names[0] for names in _names(optimizer, known)]
    groups, state = whole.pop("param_groups", None), dict(whole.pop("state", {}))
    ids = [number for group in groups or () for number in group["params"]]
    if groups is None or len(ids) != len(live):
        raise values.refuse(label, "its state_dict() does not list its parameter groups")
    return describe(kind, names, live, groups, state, whole, encode, outside=known)


def describe(
    kind: str,
    names: list[str] | None,
    live: list[Tensor],
    groups: list[dict[str, Any]],
    state: dict[Any, Any],
    rest: dict[str, Any],
    encode: Any,
    outside: dict[int, list[str]],
) -> Node:
    """Lay an optimizer's state_dict out by position, with the names where they are known."""
    ids = [number for group in groups for number in group["params"]]
    labels = names or [str(position) for position in range(len(ids))]
    state = dict(state)
    return {
        "class": kind,
        "names": None if names is None else ("list", *names),
        "dtypes": ("list", *(layout.DTYPE_NAMES.get(p.dtype) for p in live)),
        "sizes": ("list", *(len(group["params"]) for group in groups)),
        "groups": encode([{k: v for k, v in g.items() if k != "params"} for g in groups], "groups"),
        "state": (
            "list",
            *(encode(state.pop(n), label) if n in state else None for n, label in zip(ids, labels)),
        ),
        "outside": {
            label: encode(p.detach() if not layout.is_sharded(p) else p, label)
            for label, p in zip(labels, live)
            if id(p) not in outside
        },
        "other_state": encode(state, "state"),
        "other": encode(rest, "other"),
    }


def _items(node: Node, kind: type | None = None) -> list[Any]:
    if type(node) is not tuple or node[:1] != ("list",):
        raise DamageError("the manifest holds a malformed optimizer")
    if kind and not all(item is None or type(item) is kind for item in node[1:]):
        raise DamageError("the manifest holds a malformed optimizer")
    return list(node[1:])


@dataclass(frozen=True)
class Saved:
    """An optimizer's record, with its frame checked and its per-parameter state still nodes."""

    kind: str
    names: list[str] | None
    dtypes: list[str]
    sizes: list[int]
    groups: list[dict[str, Any]]
    state: list[Node]
    outside: dict[str, Node]
    other_state: dict[Any, Any]
    other: dict[str, Any]

    @classmethod
    def read(cls, record: dict[str, Node], decode: Any) -> Saved:
        names, outside = record.get("names"), record.get("outside", {})
        saved = cls(
            record["class"],
            None if names is None else _items(names, str),
            _items(record.get("dtypes"), str),
            _items(record.get("sizes"), int),
            [decode(group) for group in _items(record.get("groups"))],
            _items(record["state"]),
            outside,
            decode(record.get("other_state", {})),
            decode(record.get("other", {})),
        )
        count = len(saved.state)
        if (
            not all(
                isinstance(d, dict)
                for d in (*saved.groups, outside, saved.other_state, saved.other)
            )
            or not all(size is not None and size >= 0 for size in saved.sizes)
            or (sum(saved.sizes), len(saved.sizes)) != (count, len(saved.groups))
            or (saved.names is not None and (len(saved.names) != count or None in saved.names))
        ):
            raise DamageError("the manifest holds a malformed optimizer")
        return saved


class Restore:
    """Plans the load of one optimizer when made, and changes it in `apply`."""

    def __init__(
        self,
        optimizer: Any,
        label: str,
        record: dict[str, Node],
        known: dict[int, list[str]],
        rename: Any,
        plan: Plan,
    ) -> None:
        self._optimizer, self._label, self._plan = optimizer, label, plan
        self._copies: dict[int, tuple[int, Tensor]] = {}
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._storages: set[int] = set()
        self._state: dict[Any, Any] = {}
        self._saved = saved = Saved.read(record, plan.loader.value)
        self._groups = self._match_groups(saved)
        if plan.conflicts:
            return
        live, names = parameters(optimizer), _names(optimizer, known)
        groups = [g for g, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        current = getattr(optimizer, "state", {})
        loaded = {id(tensor) for *_, tensor in plan.targets}
        self._storages = {_storage(p) for p in live if not is_lazy(p)}
        for position, source in self._match_parameters(saved, names, groups, rename).items():
            parameter, name = live[position], names[position][0]
            if id(parameter) not in known and saved.names is not None:
                if not self._restore_outside(saved.outside.get(name), name, parameter):
                    continue
            elif id(parameter) not in loaded and any(n in plan.mismatched for n in names[position]):
                continue
            if (node := saved.state[source]) is not None:
                was = saved.dtypes[source] if source < len(saved.dtypes) else None
                like = plan.replacements.get(id(parameter), parameter)
                context = _Context(name, like, was, self._groups[groups[position]])
                self._state[position] = self._build(node, current.get(parameter), context, None)

    def _match_groups(self, saved: Saved) -> list[dict[str, Any]]:
        plan, label, optimizer = self._plan, self._label, inner(self._optimizer)
        live, kind = optimizer.param_groups, type(optimizer).__name__
        if saved.kind and saved.kind != kind:
            plan.conflicts.append(
                f"{label}: saved {saved.kind}, given {kind}; pass opt=None for weights alone"
            )
        elif not saved.kind and saved.groups:
            # A converted checkpoint does not say its class, but its settings give it away.
            theirs, ours = set(saved.groups[0]) - _FROM_SCHEDULERS, set(live[0]) - {"params"}
            if (extra := theirs - ours - {"param_names"}) and set(optimizer.defaults) - theirs:
                plan.conflicts.append(
                    f"{label}: saved with {some(sorted(map(str, extra)))}, unknown to {kind}"
                )
        if len(saved.groups) != len(live):
            plan.mismatched[label] = (
                f"saved {len(saved.groups)} parameter groups, given {len(live)}"
            )
            return [dict(group) for group in live]
        return [
            {
                **{k: v for k, v in theirs.items() if k != "param_names"},
                **{k: ours[k] for k in _LIVE_SETTINGS if k in ours},
            }
            for theirs, ours in zip(saved.groups, live)
        ]

    def _match_parameters(
        self, saved: Saved, names: list[list[str]], groups: list[int], rename: Any
    ) -> dict[int, int]:
        """Map the position of each live parameter to its position in the checkpoint."""
        plan, label = self._plan, self._label
        saved_groups = [g for g, size in enumerate(saved.sizes) for _ in range(size)]
        if saved.names is None:
            if saved_groups == groups:
                return {position: position for position in range(len(groups))}
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            plan.mismatched[label] = f"saved groups of {saved.sizes} parameters, given {sizes}"
            return {}
        sources = {(n if n.startswith("#") else rename(n)): at for at, n in enumerate(saved.names)}
        # Weights that were tied when saved have one state under one of their names.
        for tie in plan.loader.reader.manifest.ties:
            renamed = [rename(name) for name in tie]
            if (at := next((sources[n] for n in renamed if n in sources), None)) is not None:
                sources = {**dict.fromkeys(renamed, at), **sources}
        matched = {}
        for position, aliases in enumerate(names):
            source = next((sources[name] for name in aliases if name in sources), None)
            if source is None:
                plan.missing.append(f"{label}.{aliases[0]}")
                continue
            matched[position] = source
            if saved_groups[source] != groups[position]:
                problem = (
                    f"saved in group {saved_groups[source]}, given in group {groups[position]}"
                )
                plan.mismatched[f"{label}.{aliases[0]}"] = problem
        unused = set(range(len(saved.names))) - set(matched.values())
        plan.unexpected += [f"{label}.{saved.names[at]}" for at in sorted(unused)]
        if isinstance(inner(self._optimizer), LBFGS) and (
            unused or any(p != s for p, s in matched.items())
        ):
            plan.conflicts.append(
                f"{label}: LBFGS's flat history needs the same parameters in the same order"
            )
        return matched

    def _restore_outside(self, node: Node, name: str, parameter: Tensor) -> bool:
        label, index = f"{self._label}.{name}", values.tensor_index(node)
        if index is None:
            self._plan.missing.append(label)
        elif problem := difference(self._plan.loader.entry(index), parameter):
            self._plan.mismatched[label] = problem
        else:
            self._copy(index, parameter)
            return True
        return False

    def _copy(self, index: int, target: Tensor) -> None:
        self._plan.loader.need(index, target)
        self._copies[id(target)] = index, target

    def _build(self, node: Node, old: Any, context: _Context, key: Any) -> Any:
        """Decode a parameter's state, into the tensors that it already has where they fit."""
        if type(node) is dict and key is None:
            olds = old if isinstance(old, dict) else {}
            return {k: self._build(v, olds.get(k), context, k) for k, v in node.items()}
        spare = list(tensors_in(old))[::-1]

        def tensor(index: int) -> Tensor:
            return self._tensor(index, spare.pop() if spare else None, context, key)

        loader = self._plan.loader
        if codec.reads_values(node):
            return codec.decode(node, lambda i: loader.owned(i, context.like.device), loader.check)
        return codec.decode(node, tensor, loader.check)

    def _tensor(self, index: int, old: Tensor | None, context: _Context, key: Any) -> Tensor:
        loader, like = self._plan.loader, context.like
        entry = loader.entry(index)
        if (shared := self._tensors.get((index, id(like)))) is not None:
            return shared
        if (
            self._saved.names is None
            and key in _SHAPED
            and not is_lazy(like)
            and entry.shape != like.shape
        ):
            problem = f"saved {list(entry.shape)}, parameter has {list(like.shape)}"
            self._plan.conflicts.append(f"{self._label}.{context.name}.{key}: {problem}")
        if not layout.is_sharded(like):
            loader.need(index)
        new = _allocate(entry, context, key)
        if old is not None and _interchangeable(old, new) and _storage(old) not in self._storages:
            self._storages.add(_storage(old))
            self._copy(index, old)
        else:
            old = loader.fill(index, new)
        self._tensors[index, id(like)] = old
        return old

    def apply(self) -> None:
        self._plan.loader.copy(list(self._copies.values()))
        optimizer, core = self._optimizer, inner(self._optimizer)
        before = [dict(group) for group in optimizer.param_groups]
        numbers = iter(range(len(parameters(optimizer))))
        groups = [
            {**group, "params": [next(numbers) for _ in live["params"]]}
            for group, live in zip(self._groups, before)
        ]
        state = {**self._saved.other_state, **self._state}
        handles = []
        if hasattr(core, "register_load_state_dict_pre_hook"):
            # Last before torch's own code and first after it, so that users' hooks see it all.
            handles.append(core.register_load_state_dict_pre_hook(_hide))
            handles.append(core.register_load_state_dict_post_hook(_reveal, prepend=True))
        try:
            optimizer.load_state_dict({**self._saved.other, "state": state, "param_groups": groups})
        finally:
            for handle in handles:
                handle.remove()
        for old, group in zip(before, optimizer.param_groups):
            for key, value in old.items():
                # A compiled or captured step holds on to a tensor lr.
                if _interchangeable(value, group.get(key), any_device=True):
                    with torch.no_grad():
                        group[key] = value.copy_(group[key])


# State that has its parameter's shape in every torch optimizer: the check on a match by position.
_SHAPED = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax", "prev"}


@dataclass(frozen=True)
class _Context:
    name: str
    like: Tensor  # The parameter.
    saved_dtype: str | None  # The parameter's, when it was saved.
    group: dict[str, Any]


def _allocate(entry: Entry, context: _Context, key: Any) -> Tensor:
    """Memory for a state tensor. It stays untouched, and so costs nothing, if it is not used."""
    like, dtype = context.like, layout.dtype_of(entry.dtype)
    on_device = context.group.get("fused") or context.group.get("capturable")
    if (
        key != "step"
        and not is_lazy(like)
        and entry.shape == like.shape
        and layout.is_strided(like)
    ):
        # State follows its parameter into another precision. Fused kernels need its strides too.
        follows = entry.dtype == context.saved_dtype and dtype.is_floating_point
        return torch.empty_like(like, dtype=like.dtype if follows else dtype, requires_grad=False)
    if entry.shape and layout.is_sharded(like) and len(entry.shape) == like.ndim:
        from torch.distributed import tensor as distributed

        whole: Any = like
        placements = [
            p
            if p.is_replicate() or entry.shape[p.dim] == like.shape[p.dim]
            else distributed.Replicate()
            for p in whole.placements
        ]
        return distributed.empty(
            entry.shape, dtype=dtype, device_mesh=whole.device_mesh, placements=placements
        )
    on_host = like.is_meta or (key in ("step", "mu_product") and not on_device)
    return torch.empty(entry.shape, dtype=dtype, device=CPU if on_host else like.device)


def _storage(tensor: Tensor) -> int:
    if not is_copyable(tensor) or tensor.is_meta:
        return id(tensor)
    return layout.local_part(tensor)[0].data_ptr()


def _interchangeable(old: Any, new: Any, any_device: bool = False) -> bool:
    return (
        is_copyable(old)
        and type(old) is type(new)
        and (old.shape, old.dtype) == (new.shape, new.dtype)
        and (any_device or old.device == new.device)
        and getattr(old, "placements", None) == getattr(new, "placements", None)
        and layout.same_layout(old.shape, old.stride(), new.stride())
    )


@dataclass(frozen=True)
class _Hidden:
    value: Any


def _hide(optimizer: Any, whole: dict[str, Any]) -> dict[str, Any]:
    def hidden(key: Any, value: Any, parameter: Tensor) -> Any:
        if isinstance(value, Tensor):
            fits = (value.dtype, value.device) == (parameter.dtype, parameter.device)
            return value if fits or key == "step" else _Hidden(value)
        return _Hidden(value) if isinstance(value, Iterable) else value

    ids = (number for group in whole["param_groups"] for number in group["params"])
    state = dict(whole["state"])
    for number, parameter in zip(ids, parameters(optimizer)):
        if isinstance(own := state.get(number), dict):
            state[number] = {key: hidden(key, value, parameter) for key, value in own.items()}
        elif number in state:
            state[number] = hidden(None, own, parameter)
    return {**whole, "state": state}


def _reveal(optimizer: Any) -> None:
    def shown(value: Any) -> Any:
        return value.value if isinstance(value, _Hidden) else value

    for parameter, own in optimizer.state.items():
        if isinstance(own, dict):
            own.update({key: shown(value) for key, value in own.items()})
        else:
            optimizer.state[parameter] = shown(own)
