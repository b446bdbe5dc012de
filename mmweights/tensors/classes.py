"""Take instances and tensor subclasses apart, and put them together again, with no pickle.

A saved name is only ever looked up: among the classes that torch has been told to trust, which
are called allowed here, or among those of a live object.
"""

import copyreg
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import ManifestError
from mmweights.format import containers, plain
from mmweights.format.values import Builders, Parts, how_to_allow
from mmweights.ranks import shards
from mmweights.tensors import private

FindClass = Callable[[str], Any]  # Returns a live object's class of some name, or None.

# What __reduce_ex__ names for an object that is made without its __init__.
_NEW_WITHOUT_INIT = vars(copyreg)["__newobj__"]


def name_of(thing: Any) -> str:
    """Return the full name of a class or a function."""
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


def allowed() -> dict[str, Any]:
    """Return what was given to add_safe_globals, by its own name and by any that it was given."""
    by_own_name = {}
    by_alias = {}
    entries: list[Any] = torch.serialization.get_safe_globals()
    for entry in entries:
        if isinstance(entry, tuple):
            entry, alias = entry
            by_alias[alias] = entry
        by_own_name[name_of(entry)] = entry
    return by_own_name | by_alias


def is_allowed(thing: Any) -> bool:
    return allowed().get(name_of(thing)) is thing


def held_by(value: Any) -> Mapping[Any, Any]:
    """Return what a container holds, or the attributes of an instance of an allowed class."""
    if type(value) in containers.SCALARS or isinstance(value, Tensor):
        return {}
    has_attributes = not plain.has_data(value) and getattr(value, "__dict__", None)
    if has_attributes and is_allowed(type(value)):
        return dict(vars(value))
    return containers.children(value)


def instance_fields(value: Any) -> Parts | None:
    """Return what pickle would store of an object, if that names only what is allowed."""
    if plain.is_record(value) or not is_allowed(type(value)):
        return None
    reduced: Any = value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return None
    make, args, *optional = reduced
    state, items, pairs = (*optional, None, None, None)[:3]
    skips_init = make is _NEW_WITHOUT_INIT
    if skips_init:
        make, *args = args
    if not is_allowed(make):
        return None
    contents = list(items or ()), list(pairs or ())
    return "instance", name_of(make), skips_init, tuple(args), state, *contents


def instance(
    make: Any, skips_init: bool, args: Iterable[Any], state: Any, items: list[Any], pairs: list[Any]
) -> Any:
    """Build an object as pickle would, from its class and the rest of its `instance_fields`."""
    value = make.__new__(make, *args) if skips_init else make(*args)
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return with_state(value, state)


def with_state(value: Any, state: Any) -> Any:
    """Give an object its state as pickle would, and return the object."""
    if state is None:
        return value
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return value
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    for name, item in slots.items():
        setattr(value, name, item)
    if attributes:
        vars(value).update(attributes)
    return value


def is_wrapper(tensor: Any) -> bool:
    """Return whether this is a tensor subclass that keeps its values in other tensors."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return False
    return not (shards.is_sharded(tensor) or tensor.is_nested)


def _flatten(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """Return a wrapper's inner tensors by name, and the context that it needs beside them."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def leaves(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold a tensor's values: those within a wrapper, or else itself."""
    if not is_wrapper(tensor):
        return [tensor]
    inner_tensors, _ = _flatten(tensor)
    return [leaf for inner in inner_tensors.values() for leaf in leaves(inner)]


def is_same(old: Any, new: Any) -> bool:
    """Return whether two wrappers are alike, and around the very same tensors."""
    if type(old) is not type(new) or not is_wrapper(old) or old.shape != new.shape:
        return False
    if list(map(id, leaves(old))) != list(map(id, leaves(new))):
        return False
    _, old_context = _flatten(old)
    _, new_context = _flatten(new)
    return repr(old_context) == repr(new_context)


def subclass_fields(tensor: Tensor) -> Parts | None:
    """Take apart a wrapper, or an allowed subclass that holds its own values. Else return None."""
    kind = type(tensor)
    if is_wrapper(tensor):
        return "subclass", name_of(kind), *_flatten(tensor), tuple(tensor.shape), tensor.stride()
    if not private.is_ordinary(kind) and private.holds_its_values(kind) and is_allowed(kind):
        return "subclass", name_of(kind), bare(tensor), vars(tensor), None, None
    return None


def bare(tensor: Tensor) -> Tensor:
    """Return the memory of a subclass that only changes how functions treat it, as a Tensor."""
    return Tensor.as_subclass(tensor, Tensor).detach()


def no_live_class(name: str) -> None:
    """Find no class, for a decoding that has no live object to take classes from."""


def builders(find: FindClass) -> Builders:
    """Return the builders of the tags that name a class.

    "typed" is no tag. It stands in for the builder of "plain" where a record or a config has to
    come back as its own class.
    """
    return {
        "instance": _build_instance,
        "subclass": partial(_build_subclass, find),
        "typed": partial(_build_typed, find),
    }


def _build_instance(name: str, *fields: Any) -> Any:
    return instance(_require_allowed(name), *fields)


def _build_subclass(
    find: FindClass, name: str, inner: Any, context: Any, shape: Any, strides: Any
) -> Any:
    kind = find(name) or _require_allowed(name)
    if not isinstance(inner, Tensor):
        return kind.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
    tensor = inner.as_subclass(kind)
    vars(tensor).update(context)
    return tensor


def _build_typed(find: FindClass, name: str, data: Any) -> Any:
    """Rebuild a record or a config, of whose class a manifest has only the short name."""
    namesakes = (kind for kind in allowed().values() if getattr(kind, "__name__", None) == name)
    return plain.rebuild(find(name) or next(namesakes, None) or _require_allowed(name), data)


def _require_allowed(name: str) -> Any:
    found = allowed().get(name)
    if found is None:
        raise ManifestError(
            f"the checkpoint holds a {name[:200]}, and a load imports nothing. Import the library "
            f"that allows it, or if you trust the class, {how_to_allow(name[:200])}."
        )
    return found
