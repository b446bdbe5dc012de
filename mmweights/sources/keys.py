"""Decide which keys of somebody's dict are the model, the optimizers and the step."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import containers
from mmweights.format.records import MAX_STEP
from mmweights.sources import key_paths
from mmweights.sources.key_paths import by_key, last_key
from mmweights.sources.recognize import is_model, is_optimizer, is_state_dict
from mmweights.state.decode import Decoded
from mmweights.state.live import Live
from mmweights.state.optimizers.nested import has_own_shape, present_state
from mmweights.state.optimizers.record import is_standard
from mmweights.state.schedulers import is_schedule
from mmweights.state.wrappers import DDP_PREFIX, bare_name

# The keys that people use, each list with the likeliest first.
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt")
_STEP_KEYS = ("step", "global_step", "steps", "iteration", "iter_num", "iter")
_STEP_IN_NAME = re.compile(r"(?:step|iter|iteration)s?[-_=]?([0-9]{1,18})|checkpoint-([0-9]{1,18})")
_MODEL_DEPTH = 3  # How many levels below the top a model is looked for.

_Tree = Mapping[str, Any]


def split(
    value: Any,
    model_keys: Sequence[str] = (),
    optimizer_keys: Sequence[str] = (),
    live: Live | None = None,
    counts_epochs: bool = True,
) -> Decoded:
    """Return a tree as weights, optimizers and a step, with all else in `extra`.

    Keys that are not given are looked for. With `live`, what the caller passed helps to choose.
    If it `counts_epochs`, the epoch stands in for a step that the tree lacks.
    """
    if not containers.is_container(value):
        raise CheckpointError(f"expected a dict with weights in it; found a {type(value).__name__}")
    tree = by_key(value)
    if not model_keys and not optimizer_keys and is_state_dict(tree) and not _models_in(tree):
        return _as_one_model(tree)

    named_keys = _names_of_live_models(tree, live)
    model_keys = model_keys or named_keys or _find_model(tree, live)
    if not model_keys:
        tree = _with_weights_gathered(tree)
        model_keys = [""]
    contents = _read_models(tree, model_keys, keeps_names=bool(named_keys))

    reserved = _reserved_keys(tree, live)
    optimizers = _find_optimizers(tree, optimizer_keys, model_keys[0], reserved, live)
    contents = replace(contents, optimizers=_name_optimizers(optimizers))

    rest = key_paths.without(tree, [*model_keys, *optimizers])
    beside_model = _beside(tree, [model_keys[0]])
    # The caller passes an object under its last key, even if the file has it next to the model.
    nested_objects = {key: item for key, item in beside_model.items() if key in reserved}
    contents = replace(contents, extra=nested_objects | rest)
    return _with_step(contents, _beside(tree, optimizers) | beside_model | rest, counts_epochs)


def split_contents(
    contents: Decoded,
    model_keys: Sequence[str] = (),
    optimizer_keys: Sequence[str] = (),
    live: Live | None = None,
) -> Decoded:
    """Call `split` on the tree of some contents, and keep all else that is known of them."""
    found = split(contents.tree, model_keys, optimizer_keys, live, not contents.folder)
    found = replace(
        found, pretrained=contents.pretrained, converted=contents.converted, folder=contents.folder
    )
    return with_step_of_folder(found) if contents.folder else found


def _beside(tree: _Tree, paths: Iterable[str]) -> dict[str, Any]:
    """Return what is in the same container as any of some nested paths, by its last key."""
    values = {}
    for path in paths:
        for sibling, value in key_paths.beside(tree, path).items():
            values[last_key(sibling)] = value
    return values


def _as_name(key: Any) -> str:
    """Return the name of the model or the optimizer under a key."""
    return str(key).replace(".", "_")  # The dot ends a model's name in the names of its weights.


# The model


def _names_of_live_models(tree: _Tree, live: Live | None) -> list[str]:
    """Return the names that the caller gave its models, if the tree has a model under each."""
    if live and all(is_model(tree.get(name)) for name in live.models):
        return list(live.models)
    return []


def _find_model(tree: _Tree, live: Live | None) -> list[str]:
    """Return the one path of the model, or none if the tensors at the top are its weights."""
    tensor_keys = {key for key, value in tree.items() if isinstance(value, Tensor)}
    candidates = _nested_models(tree, _MODEL_DEPTH)
    if not candidates and not tensor_keys:
        # Lists come last, as one may hold samples, which look like weights.
        candidates = _models_in_lists(tree)
    live_names: set[str] = set()
    if live:
        not_objects = {key: model for key, model in candidates.items() if key not in live.objects}
        candidates = not_objects or candidates
        live_names = live_names.union(*live.names.parameters.values())
    has_usual_key = any(last_key(path) in _MODEL_KEYS for path in candidates)
    has_layers_at_top = not (live or has_usual_key) and any(
        key.endswith(".weight") for key in tensor_keys
    )
    if tensor_keys & live_names or has_layers_at_top or (tensor_keys and not candidates):
        return []
    best = _best_fitting(candidates, live_names)
    if len(best) == 1:
        return best
    problem = "several keys hold weights" if best else "found no weights among the keys"
    advice = "Pass the model as {key: model}." if live else "Choose with --model-key."
    raise CheckpointError(f"{problem}: {join_first_few(best or tree)}. {advice}")


def _models_in(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in tree.items()
        if type(key) is str and not key.endswith("_extra_state") and is_model(value)
    }


def _nested_models(tree: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    """Return the models of the outermost level that has any, by path.

    Unless one of those has a usual key, deeper models that have one are candidates too.
    """
    outer = _models_in(tree)
    if depth == 0 or any(key in outer for key in _MODEL_KEYS):
        return outer
    models = dict(outer)
    for key, value in tree.items():
        if isinstance(value, Mapping) and key not in outer and not is_optimizer(value):
            for path, model in _nested_models(value, depth - 1).items():
                if not outer or last_key(path) in _MODEL_KEYS:
                    models[f"{key}.{path}"] = model
    return models


def _models_in_lists(tree: _Tree) -> dict[str, Any]:
    models = {}
    for key, value in tree.items():
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if is_state_dict(item):
                    models[f"{key}.{index}"] = item
    return models


def _best_fitting(candidates: dict[str, Any], live_names: set[str]) -> list[str]:
    """Return the paths of the models with the most live names. A usual key decides a draw."""
    scores = {}
    for path, model in candidates.items():
        names = {bare_name(str(name)).removeprefix(DDP_PREFIX) for name in model}
        scores[path] = len(names & live_names)
    best_score = max(scores.values(), default=0)
    best = [path for path, score in scores.items() if score == best_score]
    for usual_key in _MODEL_KEYS:
        for path in best:
            if last_key(path) == usual_key:
                return [path]
    return best


def _with_weights_gathered(tree: _Tree) -> _Tree:
    """Return a tree whose weights stand among the loop's values, with them under the empty key."""
    weights = {key: value for key, value in tree.items() if isinstance(value, Tensor)}
    others = {key: value for key, value in tree.items() if key not in weights}
    return {**others, "": weights}


def _read_models(tree: _Tree, paths: Sequence[str], keeps_names: bool) -> Decoded:
    """Return the weights at some paths. A lone model loses its name, unless `keeps_names`."""
    models = {_as_name(path): key_paths.at(tree, path) for path in paths}
    model = models if keeps_names or len(models) > 1 else next(iter(models.values()))
    if not is_model(model):
        raise CheckpointError(
            f"{join_first_few(map(repr, paths))} does not hold a model's state_dict"
        )
    return _as_one_model(model) if is_state_dict(model) else as_several_models(model)


def _as_one_model(state_dict: _Tree) -> Decoded:
    return Decoded(weights=dict(state_dict), metadata=dict(getattr(state_dict, "_metadata", {})))


def as_several_models(state_dicts: Mapping[Any, _Tree]) -> Decoded:
    """Return the weights of several models, each with its model's name in front."""
    by_name = {_as_name(key): state_dict for key, state_dict in state_dicts.items()}
    weights = {}
    metadata = {}
    for part, state_dict in by_name.items():
        for name, value in state_dict.items():
            weights[f"{part}.{name}"] = value
        for layer, version in getattr(state_dict, "_metadata", {}).items():
            metadata[f"{part}.{layer}".rstrip(".")] = version
    return Decoded(weights, metadata, parts=list(by_name))


# The optimizers


def keys_for_optimizer(name: str, tree: _Tree, live: Live) -> list[str]:
    """Return where a live optimizer's whole state_dict may be, the likeliest key first.

    This is for one that cannot be told by its shape, as a wrapper's may have any. One of several
    is only ever under its name.
    """
    keys = [name] if name else []
    if len(live.optimizers) > 1:
        return keys
    keys += _OPTIMIZER_KEYS
    present = present_state(live.optimizers[name])
    if not isinstance(present, Mapping) or not present:
        return keys
    alike = [
        key
        for key, value in tree.items()
        if isinstance(value, Mapping) and value.keys() == present.keys() and key not in live.objects
    ]
    return keys + alike if len(alike) == 1 else keys


def _reserved_keys(tree: _Tree, live: Live | None) -> set[str]:
    """Return the keys that stay in `extra`, since a live object takes their values whole."""
    if not live:
        return set()
    reserved = set(live.objects)
    reserved.update(path.partition(".")[0] for path in live.objects)
    not_weights = {key: value for key, value in tree.items() if not is_state_dict(value)}
    for name, optimizer in live.optimizers.items():
        if has_own_shape(optimizer):
            reserved.update(keys_for_optimizer(name, not_weights, live))
    return reserved


def _find_optimizers(
    tree: _Tree, given: Sequence[str], model_path: str, reserved: set[str], live: Live | None
) -> dict[str, Any]:
    """Return the values that hold optimizers, by path.

    They are those given, or else those beside the model, at the top, or one level down.
    """
    if given:
        return {path: key_paths.at(tree, path) for path in given}
    found = _holding_optimizers(key_paths.beside(tree, model_path)) or _holding_optimizers(tree)
    if not found and live and _has_only_standard_optimizers(live):
        found = _holding_optimizers(_one_level_down(tree, reserved))
    return {path: value for path, value in found.items() if path not in reserved}


def _has_only_standard_optimizers(live: Live) -> bool:
    """Return whether optimizers were passed, and none is a wrapper that wants a nested one."""
    optimizers = live.optimizers.values()
    return bool(optimizers) and all(is_standard(present_state(each), each) for each in optimizers)


def _one_level_down(tree: _Tree, skipped: Container[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and key not in skipped:
            values |= {f"{key}.{inner_key}": item for inner_key, item in value.items()}
    return values


def _holding_optimizers(values: _Tree) -> dict[str, Any]:
    return {path: value for path, value in values.items() if _optimizers_in(value, path)}


def _optimizers_in(value: Any, path: str) -> dict[str, Any]:
    """Return one optimizer's state_dict, or those of a list or a dict of them, by name."""
    if is_optimizer(value):
        return {_as_name(path): value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    if not all(map(is_optimizer, containers.child_values(value))):
        return {}
    return {str(key): optimizer for key, optimizer in containers.children(value).items()}


def _name_optimizers(values_by_path: _Tree) -> dict[str, Any]:
    """Return each optimizer's state_dict under a name of its own. A lone one has the empty name."""
    by_name: dict[str, Any] = {}
    for path, value in values_by_path.items():
        optimizers = _optimizers_in(value, path)
        if not optimizers:
            raise CheckpointError(f"{path!r} is not an optimizer's state_dict: no 'param_groups'")
        for name, state_dict in optimizers.items():
            unique_name = f"{_as_name(path)}_{name}" if name in by_name else name
            by_name[unique_name] = state_dict
    if len(by_name) == 1:
        return {"": next(iter(by_name.values()))}
    return by_name


# The step


def as_step(value: Any) -> int | None:
    """Return the step that a number or a tensor of one element stands for, if it can be one."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if type(value) is bool:
        return None
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and 0 <= value <= MAX_STEP else None


def _with_step(contents: Decoded, values: _Tree, counts_epochs: bool) -> Decoded:
    """Return the contents with the step from the first usual key that has one."""
    for key in _STEP_KEYS:
        step = as_step(values.get(key))
        if step is not None:
            return replace(contents, step=step)
    epoch = as_step(values.get("epoch")) if counts_epochs else None
    if epoch is None:
        return contents
    note = "The step is the value of 'epoch'; --step sets another."
    return replace(contents, step=epoch).with_note(note)


def with_step_in_tree(contents: Decoded) -> Decoded:
    """Return a folder's tree with its step at the top, for a file that will not have its name."""
    if contents.folder and contents.is_tree and "step" not in contents.tree:
        with suppress(CheckpointError):  # It shows no model.
            step = split_contents(contents).step
            if step is not None:
                return replace(contents, tree=contents.tree | {"step": step}, step=step)
    return contents


def with_step_of_folder(contents: Decoded) -> Decoded:
    """Return a training folder's contents with a step, which it seldom has at its top."""
    if contents.step is not None:
        return contents
    loop_states = [
        v for v in contents.extra.values() if isinstance(v, Mapping) and not is_schedule(v)
    ]
    steps = [as_step(state.get(key)) for state in loop_states for key in ("step", "global_step")]
    if found := [step for step in steps if step is not None]:
        return replace(contents, step=found[0])
    if match := _STEP_IN_NAME.search(contents.folder):
        return replace(contents, step=int(match[1] or match[2]))
    counts = [
        as_step(state.get("step"))
        for optimizer in contents.optimizers.values()
        for state in optimizer["state"].values()
        if isinstance(state, Mapping)
    ]
    step = max(filter(None, counts), default=None)
    if step is None:
        return contents
    note = "The folder has no step, so it is the optimizer's own count; --step sets another."
    return replace(contents, step=step).with_note(note)
