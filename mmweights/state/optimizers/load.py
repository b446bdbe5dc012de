"""Match a saved optimizer against a live one by parameter name, and load it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS

from mmweights.errors import join_first_few
from mmweights.format import plain, values
from mmweights.format.records import Node
from mmweights.ranks import shards
from mmweights.state import pairing
from mmweights.state.hooks import uncast
from mmweights.state.modules.load import difference
from mmweights.state.optimizers import positions
from mmweights.state.optimizers.moments import Moments, Owner
from mmweights.state.optimizers.record import OptimizerRecord, names_of, parameters
from mmweights.state.originals import Originals
from mmweights.state.plan import Load
from mmweights.state.wrappers import inner_optimizer
from mmweights.tensors import layout

_FROM_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# State that has its parameter's shape in every torch optimizer: the check on a match by position.
_SHAPED = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax", "prev"}


class OptimizerLoad:
    """Plans the load of one optimizer when made, and changes it in `apply`."""

    def __init__(self, optimizer: Any, label: str, record: dict[str, Node], load: Load) -> None:
        known = load.names.parameters
        self._optimizer, self._label, self._load = optimizer, label, load
        self._copies: list[tuple[int, Tensor]] = []
        self._state: dict[int, Any] = {}
        self.moved = False  # Whether the parameters are not those saved, in their order.
        self.saved_order: list[int] | None = None  # Their positions, if only that has changed.
        more = Originals(optimizer.state_dict, label, load).builders
        # A wrapper may keep an inner optimizer's state beside its own.
        beside = {key: record.get(key) for key in ("other", "other_state")}
        sharded = pairing.sharded_targets(beside, None, load) if load.is_sharded else {}
        self._copies += sharded.items()
        decode = partial(load.loader.value, more=more, given=sharded)
        self._saved = saved = OptimizerRecord.read(record, decode)
        self._groups = self._match_groups(saved)
        if load.report.conflicts:
            return
        live, self._names = parameters(optimizer), names_of(optimizer, known)
        groups = [g for g, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        current, moments = getattr(optimizer, "state", {}), Moments(load.loader, live, more)
        infos = {id(t): load.loader.info(row) for _, row, t in load.weights.matched}
        is_torchs = type(inner_optimizer(optimizer)).__module__.startswith("torch.optim.")
        exported = record.get("other", {}) if saved.names is None else {}
        outside = saved.outside or dict(
            values.children(dict(values.children(exported)).get("outside"))
        )
        unrestored = []
        repeats: Counter[int] = Counter()
        for position, source in self._match_parameters(saved, self._names, groups).items():
            parameter, name = live[position], self._names[position][0]
            if id(parameter) not in known and saved.names is None and name not in outside:
                unrestored += [] if id(parameter) in load.filled else [f"{label}.{name}"]
            elif id(parameter) not in known:
                value = outside.get(saved.names[source] if saved.names else name)
                if not self._restore_outside(value, name, parameter):
                    continue
            like, node = _as_assigned(parameter, load), saved.state[source]
            dtype = saved.dtypes[source] if source < len(saved.dtypes) else None
            hooked = load.assign and load.weights.needs_hooks
            if like.is_meta and hooked and not shards.is_sharded(like):
                # A load hook may yet give it a value, under a name that only the hook knows.
                like = torch.empty_like(like, dtype=layout.DTYPES.get(dtype or ""), device="cpu")
            if node is None or like.is_meta or self._is_left_out(position):
                continue
            if saved.names is None and is_torchs:
                self._check_shapes(node, name, like)
            group, info = self._groups[groups[position]], infos.get(id(parameter))
            owner = Owner(like, group, dtype, info, repeats[source], is_torchs)
            repeats[source] += 1
            self._state[position] = moments.build(node, current.get(parameter), owner)
            load.loader.check_ahead()
        self._copies += moments.copies
        if not is_torchs:
            self._look_for_other_ranks_state(saved)
        if unrestored:
            load.report.unrestored += unrestored
            load.report.inexact.append(
                f"Not restored: {join_first_few(unrestored)}. The optimizer trains these, they "
                "are in no "
                "model, and the file does not say where they are. Pass them in extra by their keys."
            )

    def _look_for_other_ranks_state(self, saved: OptimizerRecord) -> None:
        """Some optimizers, such as distributed Muon, keep each parameter's state on one rank."""
        whole = self._load.loader.reader.manifest.contents
        if not (len(whole.ranks) == 1 < whole.world and any(self._state.values())):
            return
        trained = (at for at, p in enumerate(parameters(self._optimizer)) if p.requires_grad)
        if lacking := [self._names[at][0] for at in trained if not self._state.get(at)]:
            self._load.report.unrestored += [f"{self._label}.{name}" for name in lacking]
            self._load.report.inexact.append(
                f"Rank {whole.ranks[0].rank} saved alone, and its {saved.kind} had no state for "
                f"{join_first_few(lacking)}. Other ranks may have held that. To keep every "
                "rank's, call "
                "save_flat on all of them with group=."
            )

    def _match_groups(self, saved: OptimizerRecord) -> list[dict[str, Any]]:
        load, label, optimizer = self._load, self._label, inner_optimizer(self._optimizer)
        live, kind = optimizer.param_groups, type(optimizer).__name__
        if saved.kind and saved.kind != kind:
            load.report.conflicts.append(
                f"{label}: saved {saved.kind}, given {kind}; pass opt=None for weights alone"
            )
        elif not saved.kind and saved.groups:
            # A converted checkpoint does not say its class, but its settings give it away.
            theirs, ours = set(saved.groups[0]) - _FROM_SCHEDULERS, set(live[0]) - {"params"}
            defaults = set(getattr(optimizer, "defaults", ()))
            if (extra := theirs - ours - {"param_names"}) and defaults - theirs:
                load.report.conflicts.append(
                    f"{label}: saved with {join_first_few(sorted(map(str, extra)))}, unknown to "
                    f"{kind}"
                )
        if len(saved.groups) != len(live):
            problem = f"saved {len(saved.groups)} parameter groups, given {len(live)}"
            load.report.mismatched[label] = problem
            return [dict(group) for group in live]
        groups = saved.groups if saved.kind else map(_with_live_types, saved.groups, live)
        return list(map(_settings, groups, live))

    def _match_parameters(
        self, saved: OptimizerRecord, names: list[list[str]], groups: list[int]
    ) -> dict[int, int]:
        """Map the position of each live parameter to its position in the checkpoint."""
        load, label, rename = self._load, self._label, self._load.rename
        saved_groups = [g for g, size in enumerate(saved.sizes) for _ in range(size)]
        if saved.names is None:
            if saved_groups == groups:
                return {position: position for position in range(len(groups))}
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            problem = f"saved groups of {saved.sizes} parameters, given {sizes}"
            load.report.mismatched[label] = problem
            return {}
        sources = {(n if n.startswith("#") else rename(n)): at for at, n in enumerate(saved.names)}
        # Weights that were tied when saved have one state under one of their names.
        for tie in load.loader.reader.manifest.ties:
            renamed = [rename(name) for name in tie]
            if (at := next((sources[n] for n in renamed if n in sources), None)) is not None:
                sources.update({name: at for name in renamed if name not in sources})
        # A parameter outside the models has only a number, unless the optimizer was given names.
        outside = {
            given: at
            for at, (name, given) in enumerate(zip(saved.names, _given_names(saved.groups)))
            if name.startswith("#")
        }
        ours, matched = _given_names(self._optimizer.param_groups), {}
        for position, aliases in enumerate(names):
            source = next((sources[name] for name in aliases if name in sources), None)
            if aliases[0].startswith("#") and position < len(ours):
                source = outside.get(ours[position], source)
            if source is None:
                load.report.missing.append(f"{label}.{aliases[0]}")
                continue
            matched[position] = source
            if (was := saved_groups[source]) != groups[position]:
                problem = f"saved in group {was}, given in group {groups[position]}"
                load.report.mismatched[f"{label}.{aliases[0]}"] = problem
        unused = set(range(len(saved.names))) - set(matched.values())
        left = (saved.names[at] for at in sorted(unused))
        load.report.unexpected += [
            f"{label}.{name}" for name in left if name.startswith("#") or rename(name) is not None
        ]
        self.moved = bool(unused) or any(position != at for position, at in matched.items())
        order = sorted(matched, key=matched.__getitem__)
        if not unused and [groups[position] for position in order] == groups == saved_groups:
            self.saved_order = order
        if self.moved and isinstance(inner_optimizer(self._optimizer), LBFGS):
            load.report.conflicts.append(
                f"{label}: LBFGS's flat history needs the same parameters in the same order"
            )
        return matched

    def _restore_outside(self, node: Node, name: str, parameter: Tensor) -> bool:
        label, row = f"{self._label}.{name}", values.tensor_row(node)
        if row is None:
            self._load.report.missing.append(label)
        elif problem := difference(self._load.loader.info(row), parameter):
            self._load.report.mismatched[label] = problem
        elif parameter.is_meta:
            self._load.report.conflicts.append(f"{label}: this tensor is on the meta device")
        else:
            self._load.loader.need(row, parameter)
            self._copies.append((row, parameter))
            return True
        return False

    def _is_left_out(self, position: int) -> bool:
        return any(name in self._load.report.mismatched for name in self._names[position])

    def _check_shapes(self, node: Node, name: str, parameter: Tensor) -> None:
        for key in _SHAPED & node.keys() if type(node) is dict and not is_lazy(parameter) else ():
            row = values.tensor_row(node[key])
            if row is not None and (shape := self._load.loader.info(row).shape) != parameter.shape:
                problem = f"saved {list(shape)}, parameter has {list(parameter.shape)}"
                self._load.report.conflicts.append(f"{self._label}.{name}.{key}: {problem}")

    def state_dict(self, in_saved_order: bool = False) -> dict[str, Any]:
        live = parameters(self._optimizer)
        order = (in_saved_order and self.saved_order) or range(len(live))
        numbers, number_of = iter(range(len(live))), {at: n for n, at in enumerate(order)}
        groups = [
            {**group, "params": [next(numbers) for _ in own["params"]]}
            for group, own in zip(self._groups, self._optimizer.param_groups)
        ]
        # Under load hooks, a weight's size is known to be wrong only once they have run.
        state = dict(self._saved.other_state)
        for at, own in self._state.items():
            state.update({} if self._is_left_out(at) or live[at].is_meta else {number_of[at]: own})
        return {**self._saved.other, "state": state, "param_groups": groups}

    def apply(self, in_saved_order: bool = False) -> None:
        with self.loading(in_saved_order):
            uncast.load_state_dict(self._optimizer, self.state_dict(in_saved_order))

    @contextmanager
    def loading(self, in_saved_order: bool = False) -> Iterator[None]:
        """Around a load_state_dict. A wrapper that counts positions may need the saved order."""
        self._load.loader.copy(self._copies)
        optimizer, live = self._optimizer, parameters(self._optimizer)
        before = [dict(group) for group in optimizer.param_groups]
        order = self.saved_order if in_saved_order and self.moved else None
        with positions.arranged([(optimizer, [live[at] for at in order])] if order else []):
            yield
        holds: dict[int, Tensor] = {}  # Groups may share a tensor that they did not when saved.
        for old, group in zip(before, optimizer.param_groups):
            for key, value in old.items():
                # A compiled or captured step holds on to a tensor lr.
                new = group.get(key)
                if _alike(value, new) and holds.setdefault(id(value), new) is new:
                    with torch.no_grad():
                        group[key] = value.copy_(new)


def _as_assigned(parameter: Tensor, load: Load) -> Tensor:
    if not load.assign or is_lazy(parameter) or not layout.is_copyable(parameter):
        return parameter
    return load.weights.assigned.get(layout.identity(parameter), parameter)


def _settings(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """A group's saved settings, but for those that describe this process and not the run."""
    settings = {key: value for key, value in saved.items() if key != "param_names"}
    settings.update({key: live[key] for key in ("capturable", "param_names") if key in live})
    # torch.compile turns this on by itself, but only while the optimizer has no state.
    if saved.get("capturable") and all(p.is_cuda or p.is_xpu for p in live["params"]):
        settings["capturable"] = True
    return settings


def _with_live_types(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Another format gives a config as bare data, without the name of its class."""
    typed = dict(saved)
    for key in saved.keys() & live.keys():
        kind = type(live[key])
        if type(saved[key]) in (dict, list) and kind not in (dict, list, tuple, str):
            with suppress(Exception):
                typed[key] = (
                    plain.rebuild(kind, saved[key]) if plain.has_data(live[key]) else saved[key]
                )
    return typed


def _given_names(groups: list[dict[str, Any]]) -> list[str]:
    """The names that the user gave an optimizer with its parameters, if they tell them apart."""
    lists = [group.get("param_names") for group in groups]
    names = [str(name) for own in lists if isinstance(own, list) for name in own]
    return names if all(lists) and len(set(names)) == len(names) else []


def _alike(old: Any, new: Any) -> bool:
    return type(old) is type(new) is Tensor and (old.shape, old.dtype) == (new.shape, new.dtype)
