"""Find the model, the optimizers and the step in somebody's dict."""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format.plain import Placeholder
from mmweights.format.records import MAX_STEP, Contents
from mmweights.sources.converted import OPTIMIZER_KEYS, keys_like
from mmweights.state.live import Live
from mmweights.state.optimizers.nested import has_own_shape, present_state
from mmweights.state.optimizers.record import is_standard
from mmweights.state.wrappers import DDP_PREFIX, bare_name

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
_STEP_KEYS = ("step", "global_step", "steps", "iteration", "iter_num", "iter", "epoch")


def split(
    tree: Any,
    model_keys: Sequence[str],
    optimizer_keys: Sequence[str],
    notes: list[str],
    live: Live | None = None,
) -> Contents:
    """With `live`, what the caller passed decides among the keys."""
    if not isinstance(tree := _keyed(tree), Mapping):
        raise CheckpointError(f"expected a dict with weights in it; found a {type(tree).__name__}")
    if not model_keys and not optimizer_keys and _is_state_dict(tree) and not _models(tree):
        return Contents(dict(tree), dict(getattr(tree, "_metadata", {})))
    apart = _passed_in_extra(tree, live)
    as_named = bool(live and all(map(_is_model, map(tree.get, live.models))))
    model_keys = model_keys or ([*live.models] if live and as_named else _model_keys(tree, live))
    if not model_keys:  # The weights stand among the loop's own values.
        weights = {key: value for key, value in tree.items() if isinstance(value, Tensor)}
        rest = {key: value for key, value in tree.items() if key not in weights}
        return split({**rest, "": weights}, [""], optimizer_keys, notes, live)
    models = {_name(key): _at(tree, key) for key in model_keys}
    given = {key: _at(tree, key) for key in optimizer_keys}
    beside = _beside(tree, model_keys[0])
    found = given or {key: value for key, value in beside.items() if _optimizers(value, "")}
    found = found or {key: value for key, value in tree.items() if _optimizers(value, "")}
    stepping = live.optimizers.values() if live and not found else ()
    if stepping and all(is_standard(present_state(own), own) for own in stepping):
        found = _optimizers_below(tree, apart)
    found = {key: value for key, value in found.items() if key not in apart}
    optimizers = {}
    for key, value in found.items():
        if not (inside := _optimizers(value, _name(key))):
            raise CheckpointError(f"{key!r} is not an optimizer's state_dict: no 'param_groups'")
        optimizers.update(
            {f"{_name(key)}_{n}" if n in optimizers else n: o for n, o in inside.items()}
        )
    if len(optimizers) == 1:
        optimizers = {"": optimizers.popitem()[1]}
    rest = _without(tree, [*model_keys, *found])
    contents = _gather(models if as_named or len(models) > 1 else models.popitem()[1], model_keys)
    extra = {str(key): value for key, value in rest.items()}
    near = {key.rpartition(".")[2]: value for key, value in beside.items()}
    extra = {key: near[key] for key in apart & near.keys()} | extra
    around = (item for key in found for item in _beside(tree, key).items())
    step = _step({key.rpartition(".")[2]: value for key, value in around} | near | rest, notes)
    return replace(contents, optimizers=optimizers, step=step, extra=extra)


def _keyed(value: Any) -> Any:
    """A container as a dict with string keys. Anything else stays as it is."""
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and not all(type(key) is str for key in value):
        return {str(key): item for key, item in value.items()}
    return value


def _passed_in_extra(tree: Mapping[Any, Any], live: Live | None) -> set[str]:
    """The keys that are to stay as they are. A wrapper takes its state_dict whole."""
    if not live:
        return set()
    keys = {*live.objects, *(path.partition(".")[0] for path in live.objects)}
    others = {key: value for key, value in tree.items() if not _is_state_dict(value)}
    for name, own in live.optimizers.items():
        if has_own_shape(own):
            keys.update([name] if name else [*OPTIMIZER_KEYS, *keys_like(own, others, live)])
    return keys


def _beside(tree: Mapping[Any, Any], path: str) -> dict[str, Any]:
    """What stands in the same dict as a nested key, by dotted path."""
    parent = path.rpartition(".")[0]
    around = _keyed(_at(tree, parent)) if parent and path not in tree else None
    if not isinstance(around, Mapping) or _is_state_dict(around):
        return {}
    return {f"{parent}.{key}": value for key, value in around.items()}


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value or not all(type(k) is str for k in value):
        return False
    return hasattr(value, "_metadata") or all(
        isinstance(item, Tensor)
        or name.endswith("_extra_state")
        or (isinstance(item, Placeholder) and name.endswith("weight"))
        for name, item in value.items()
    )


def _is_model(value: Any) -> bool:
    """A state_dict, or a dict of them."""
    if not isinstance(value, Mapping) or not value:
        return False
    return _is_state_dict(value) or all(map(_is_state_dict, value.values()))


def _models(tree: Mapping[Any, Any]) -> list[str]:
    return [
        key
        for key, value in tree.items()
        if type(key) is str and not key.endswith("_extra_state") and _is_model(value)
    ]


def _candidates(tree: Mapping[Any, Any], depth: int = 3) -> dict[str, Any]:
    """The models of the outermost level that has any, by dotted path."""
    found = {key: tree[key] for key in _models(tree)}
    for key, value in tree.items() if depth and found.keys().isdisjoint(_MODEL_KEYS) else ():
        if isinstance(value, Mapping) and key not in found and not _is_optimizer(value):
            inner = _candidates(value, depth - 1).items()
            usual = [(p, m) for p, m in inner if p.rpartition(".")[2] in _MODEL_KEYS]
            found |= {f"{key}.{p}": m for p, m in (usual if _models(tree) else inner)}
    return found


def _model_keys(tree: Mapping[Any, Any], live: Live | None) -> list[str]:
    """The one key of the model, or none if tensors at the top are its weights."""
    found = _candidates(tree)
    if not found and not any(isinstance(value, Tensor) for value in tree.values()):
        # Lists come last, as one may hold samples, which look like weights.
        found = {
            f"{key}.{at}": item
            for key, value in tree.items()
            if isinstance(value, list | tuple)
            for at, item in enumerate(value)
            if _is_state_dict(item)
        }
    found = {key: m for key, m in found.items() if not live or key not in live.objects} or found
    flat = {key for key, value in tree.items() if type(key) is str and isinstance(value, Tensor)}
    ours = {name for own in live.names.parameters.values() for name in own} if live else set()
    if flat & ours or (flat and not found):
        return []

    def fit(key: str) -> int:
        return len(ours & {bare_name(str(name)).removeprefix(DDP_PREFIX) for name in found[key]})

    best = max(map(fit, found), default=0)
    keys = [key for key in found if fit(key) == best]
    if usual := [key for name in _MODEL_KEYS for key in keys if key.rpartition(".")[2] == name]:
        return usual[:1]
    if len(keys) == 1:
        return keys
    problem = "several keys hold weights" if keys else "found no weights among the keys"
    advice = "Pass the model as {key: model}." if live else "Choose with --model-key."
    raise CheckpointError(f"{problem}: {join_first_few(map(str, keys or tree))}. {advice}")


def _name(key: Any) -> str:
    return str(key).replace(".", "_")  # The dot ends a model's name in the names of its weights.


def _at(tree: Any, path: str) -> Any:
    """Follow a dotted path through dicts and lists, or into the names of a state_dict."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    keys = {str(key): key for key in tree} if isinstance(tree, Mapping) else {}
    if path in keys:
        return tree[keys[path]]
    for name, key in keys.items():
        if path.startswith(f"{name}."):
            return _at(tree[key], path[len(name) + 1 :])
    if inside := [name for name in keys if name.startswith(f"{path}.")]:
        part: Any = OrderedDict((name[len(path) + 1 :], tree[keys[name]]) for name in inside)
        versions = getattr(tree, "_metadata", {}).items()
        part._metadata = {
            name[len(path) + 1 :]: v for name, v in versions if f"{name}.".startswith(f"{path}.")
        }
        return part
    raise CheckpointError(f"there is no key {path!r}; found {join_first_few(keys) or 'none there'}")


def _without(tree: Mapping[Any, Any], paths: list[Any]) -> dict[Any, Any]:
    """What is left when paths are taken out. The rest of a state_dict goes with its part."""
    if _is_state_dict(tree):
        return {}
    rest = {}
    for key, value in tree.items():
        deeper = [p[len(f"{key}.") :] for p in map(str, paths) if p.startswith(f"{key}.")]
        if deeper and isinstance(value, Mapping | list | tuple):
            held = value if isinstance(value, Mapping) else _keyed(value)
            rest.update({key: left} if (left := _without(held, deeper)) else {})
        elif not deeper and str(key) not in map(str, paths):
            rest[key] = value
    return rest


def _gather(model: Any, keys: Sequence[str]) -> Contents:
    if not _is_model(model):
        raise CheckpointError(
            f"{join_first_few(map(repr, keys))} does not hold a model's state_dict"
        )
    if _is_state_dict(model):
        return Contents(dict(model), dict(getattr(model, "_metadata", {})))
    parts = {_name(name): state for name, state in model.items()}
    weights = {f"{part}.{n}": v for part, state in parts.items() for n, v in state.items()}
    versions = {
        f"{part}.{name}".rstrip("."): version
        for part, state in parts.items()
        for name, version in getattr(state, "_metadata", {}).items()
    }
    return Contents(weights, versions, parts=list(parts))


def _is_optimizer(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, Mapping)
        and isinstance(group.get("params"), list)
        and all(type(number) in (int, str) for number in group["params"])
        for group in groups
    )


def _optimizers(value: Any, name: str) -> dict[str, Any]:
    """One optimizer's state_dict, or a list or dict of them, by name. They are known by shape."""
    if _is_optimizer(value):
        return {name: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and all(map(_is_optimizer, value.values())):
        return {_name(key): optimizer for key, optimizer in value.items()}
    return {}


def _optimizers_below(tree: Mapping[Any, Any], apart: set[str]) -> dict[str, Any]:
    """Those one level down, by dotted path."""
    return {
        f"{key}.{name}": item
        for key, value in tree.items()
        if isinstance(value, Mapping) and key not in apart
        for name, item in value.items()
        if _optimizers(item, "")
    }


def as_step(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole and type(value) is not bool and 0 <= value <= MAX_STEP else None


def _step(rest: Mapping[Any, Any], notes: list[str]) -> int | None:
    for key in _STEP_KEYS:
        if (step := as_step(rest.get(key))) is not None:
            if key == "epoch":
                notes.append("The step is the value of 'epoch'; --step sets another.")
            return step
    return None
