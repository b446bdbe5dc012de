"""Store a module's hyperparameters without pickle, and give them back as they were.

A checkpoint holds an enum, a dataclass or a named tuple as bare data, and cannot hold a class, a
function or a module at all. Under `LOST_KEY` it describes each such value. A load imports nothing
that is named there: it looks for the names in the signature of the class that it was given.
"""

import dataclasses
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from mmweights.errors import CheckpointError, join_first_few, warn
from mmweights.format import containers, plain
from mmweights.format.lightning import CONFIGS_KEY, LOST_KEY
from mmweights.tensors import codec
from mmweights.tensors.table import Table

_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_CONFIG_CLASSES = ("hparams_type", "datamodule_hparams_type")  # These hold OmegaConf's classes.

# A record's "class" or None, whether that "is_dataclass", and the shapes of its "items" by key.
Shape = dict[str, Any]


def for_saving(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint without the hyperparameters that need pickle.

    The Trainer never reads them back, so a resume is exact without them. Anything else that
    cannot be stored is state, and is refused.
    """
    keys = [key for key in _KEYS if isinstance(checkpoint.get(key), Mapping)]
    if not keys:
        return checkpoint
    result = {key: value for key, value in checkpoint.items() if key not in _CONFIG_CLASSES}
    left_out: list[str] = []
    configs: dict[str, list[Any] | None] = {}  # The names that were OmegaConf's. None is for all.
    lost: dict[str, dict[Any, Shape | str]] = {}
    for key in keys:
        given = checkpoint[key]
        result[key] = _storable(given)
        left_out += [str(name) for name in given if name not in result[key]]
        if _is_omegaconf(given):
            configs[key] = None
        elif names := [name for name in result[key] if _is_omegaconf(given[name])]:
            configs[key] = names
        if described := _describe_losses(plain.data_of(given), result[key]):
            lost[key] = described
    if left_out:
        warn(
            "These hyperparameters cannot be stored without pickle, and were left out: "
            f"{join_first_few(left_out)}. Resuming does not need them; "
            "save_hyperparameters(ignore=[...]) silences this."
        )
    if configs:
        result[CONFIGS_KEY] = configs
    if lost:
        result[LOST_KEY] = lost
    return result


def _storable(hyperparameters: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return those that a checkpoint can hold. It holds a config as dicts and lists."""
    storable = {}
    for name in hyperparameters:
        try:
            codec.encode(hyperparameters[name], str(name), Table(), "extra")
        except Exception:  # A config object raises errors of its own.
            continue
        storable[name] = hyperparameters[name]
    return storable


def _is_omegaconf(value: Any) -> bool:
    return type(value).__module__.startswith("omegaconf.")


def _describe_losses(given: dict[Any, Any], stored: dict[Any, Any]) -> dict[Any, Shape | str]:
    """Return the name of each value that is left out, and the shape of each that has records."""
    described: dict[Any, Shape | str] = {}
    for name, value in given.items():
        if name not in stored:
            described[name] = _name_of(value)
        elif shape := _shape_of(value):
            described[name] = shape
    return described


def _name_of(value: Any) -> str:
    """Return a name that only this class or function has, or "" if there is none."""
    is_named = inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)
    if not is_named or "<lambda>" in value.__qualname__ or getattr(value, "__closure__", None):
        return ""
    return f"{value.__module__}.{value.__qualname__}"


def _shape_of(value: Any) -> Shape | None:
    """Return where in a value there are records, and their classes. None if there are none."""
    is_record = plain.is_record(value)
    data = plain.data_of(value) if is_record else value
    items = {}
    for key, item in _items_of(data):
        if shape := _shape_of(item):
            items[key] = shape
    if not (is_record or items):
        return None
    return {
        "class": type(value).__qualname__ if is_record else None,
        "is_dataclass": dataclasses.is_dataclass(value),
        "items": items,
    }


def _items_of(data: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(data, dict):
        return [(key, item) for key, item in data.items() if type(key) in (str, int)]
    return enumerate(data) if isinstance(data, list | tuple) else ()


def for_loading(tree: dict[str, Any], cls: Any, passed: Iterable[str]) -> dict[str, Any]:
    """Return a checkpoint whose hyperparameters build `cls` as it was trained, or raise.

    `passed` has the names of those that the caller gives itself.
    """
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY
    tree = dict(tree)
    lost = tree.pop(LOST_KEY, {}).get(key, {})
    if not isinstance(tree.get(key), dict):
        return tree
    values = containers.map_children(tree[key], _with_attribute_access)
    parameters = list(_parameters_of(cls))
    classes = _classes_in(cls, parameters)
    defaults = {parameter.name: parameter.default for parameter in reversed(parameters)}
    needed = []
    for name in lost.keys() - set(passed):
        if name in values:
            try:
                values[name] = _rebuilt(values[name], lost[name], classes)
            except (LookupError, TypeError, ValueError):
                needed.append(name)
        elif lost[name] and lost[name] == _name_of(defaults.get(name)):
            values[name] = defaults[name]
        else:
            needed.append(name)
    if needed:
        arguments = ", ".join(f"{name}=..." for name in sorted(map(str, needed)))
        raise CheckpointError(
            f"cannot build {cls.__name__} as it was trained, since a checkpoint cannot hold some "
            f"of its arguments without pickle. Pass them to load_from_checkpoint: {arguments}"
        )
    return tree | {key: values}


def _with_attribute_access(value: Any) -> Any:
    """Return a value with its dicts as AttributeDicts, since their own types were not recorded."""
    has_names = type(value) is dict and all(type(key) is str for key in value)
    if not has_names and type(value) is not list:
        return value
    copy = containers.map_children(value, _with_attribute_access)
    return AttributeDict(copy) if has_names else copy


def _rebuilt(data: Any, shape: Shape, classes: dict[str, type]) -> Any:
    """Return a stored value with its records. Raise LookupError if a class is not known."""
    if shape["items"]:
        copy = type(data)(data) if isinstance(data, dict) else list(data)
        for key, inner in shape["items"].items():
            copy[key] = _rebuilt(data[key], inner, classes)
        data = tuple(copy) if isinstance(data, tuple) else copy
    name = shape["class"]
    # A dict with attributes stands in for a dataclass. No value does for an enum's member.
    if name is None or (shape["is_dataclass"] and name not in classes):
        return data
    return plain.rebuild(classes[name], data)


def _constructors_of(cls: type) -> list[Any]:
    return [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]


def _parameters_of(cls: type) -> Iterator[inspect.Parameter]:
    for constructor in _constructors_of(cls):
        yield from inspect.signature(constructor).parameters.values()


def _classes_in(cls: type, parameters: list[inspect.Parameter]) -> dict[str, type]:
    """Return the classes that a class's constructors mention, and those of their fields."""
    found: dict[str, type] = {}
    pending: list[Any] = [type(parameter.default) for parameter in parameters]
    for constructor in _constructors_of(cls):
        pending += _annotations_of(constructor)
    while pending:
        kind = pending.pop()
        pending += typing.get_args(kind)
        if inspect.isclass(kind) and kind.__qualname__ not in found:
            found[kind.__qualname__] = kind
            if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
                pending += _annotations_of(kind)
    return found


def _annotations_of(owner: Any) -> list[Any]:
    with suppress(NameError, TypeError):  # A name may have been imported for type checkers alone.
        return list(typing.get_type_hints(owner).values())
    return list(getattr(owner, "__annotations__", {}).values())
