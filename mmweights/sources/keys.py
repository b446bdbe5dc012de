"""Find the model, the optimizers and the step in somebody's dict."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor

from mmweights.errors import CheckpointError, some
from mmweights.format.records import MAX_STEP, Contents

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
_STEP_KEYS = ("step", "global_step", "steps", "iteration", "iter_num", "iter", "epoch")
LIGHTNING = "pytorch-lightning_version"


def split(
    tree: Any, model_keys: Sequence[str], optimizer_keys: Sequence[str], notes: list[str]
) -> Contents:
    if not isinstance(tree, Mapping):
        raise CheckpointError(f"expected a dict with weights in it; found a {type(tree).__name__}")
    if not model_keys and not optimizer_keys and _is_state_dict(tree) and not _models(tree):
        return Contents(dict(tree), dict(getattr(tree, "_metadata", {})))
    model_keys = model_keys or [_model_key(tree)]
    models = {_name(key): _at(tree, key) for key in model_keys}
    given = {key: _at(tree, key) for key in optimizer_keys}
    beside = _beside(tree, model_keys[0])
    found = given or {key: value for key, value in beside.items() if _optimizers(value, "")}
    found = found or {key: value for key, value in tree.items() if _optimizers(value, "")}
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
    contents = _gather(models.popitem()[1] if len(models) == 1 else models, model_keys)
    extra = {str(key): value for key, value in rest.items()}
    step = _step({**{key.rpartition(".")[2]: v for key, v in beside.items()}, **rest}, notes)
    return replace(contents, optimizers=optimizers, step=step, extra=extra)


def _beside(tree: Mapping[Any, Any], path: str) -> dict[str, Any]:
    """What stands in the same dict as a nested key, by dotted path."""
    parent = path.rpartition(".")[0]
    around = _at(tree, parent) if parent and path not in tree else None
    if not isinstance(around, Mapping) or _is_state_dict(around):
        return {}
    return {f"{parent}.{key}": value for key, value in around.items()}


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value or not all(type(k) is str for k in value):
        return False
    return hasattr(value, "_metadata") or all(
        isinstance(item, Tensor) or name.endswith("_extra_state") for name, item in value.items()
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


def _model_key(tree: Mapping[Any, Any]) -> str:
    found = _models(tree)
    if usual := [key for key in _MODEL_KEYS if key in found]:
        return usual[0]
    if len(found) == 1:
        return found[0]
    problem = "several keys hold weights" if found else "found no weights among the keys"
    raise CheckpointError(f"{problem}: {some(map(str, found or tree))}. Choose with --model-key.")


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
    raise CheckpointError(f"there is no key {path!r}; found {some(keys) or 'none there'}")


def _without(tree: Mapping[Any, Any], paths: list[Any]) -> dict[Any, Any]:
    """What is left when paths are taken out. The rest of a state_dict goes with its part."""
    if _is_state_dict(tree):
        return {}
    rest = {}
    for key, value in tree.items():
        deeper = [p[len(f"{key}.") :] for p in map(str, paths) if p.startswith(f"{key}.")]
        if deeper and isinstance(value, Mapping):
            rest.update({key: left} if (left := _without(value, deeper)) else {})
        elif not deeper and str(key) not in map(str, paths):
            rest[key] = value
    return rest


def _gather(model: Any, keys: Sequence[str]) -> Contents:
    if not _is_model(model):
        raise CheckpointError(f"{some(map(repr, keys))} does not hold a model's state_dict")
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
