"""Instances and tensor subclasses, taken apart and put together with no pickle.

A saved name is only ever looked up: among the classes that torch has been told to trust, or
those of a live object.
"""

import copyreg
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mmweights.errors import ManifestError
from mmweights.format import containers, plain
from mmweights.format.values import how_to_allow
from mmweights.ranks import shards
from mmweights.tensors import private

Find = Callable[[str], Any]  # A class by its full name, or None.


def name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"


def allowed() -> dict[str, Any]:
    """What has been given to add_safe_globals, under its own name and any that it was given."""
    given: list[Any] = torch.serialization.get_safe_globals()
    own = [item[0] if isinstance(item, tuple) else item for item in given]
    aliases = {item[1]: item[0] for item in given if isinstance(item, tuple)}
    return {name_of(item): item for item in own} | aliases


def is_allowed(thing: Any) -> bool:
    return allowed().get(name_of(thing)) is thing


def _require(name: str, find: Find) -> Any:
    if (found := find(name) or allowed().get(name)) is None:
        raise ManifestError(
            f"the checkpoint holds a {name[:200]}, and a load imports nothing. Import the library "
            f"that allows it, or if you trust the class, {how_to_allow(name[:200])}."
        )
    return found


def held_by(value: Any) -> Mapping[Any, Any]:
    """Return what a container holds, or the attributes of an instance of an allowed class."""
    if type(value) in containers.SCALARS or isinstance(value, Tensor):
        return {}
    has_attributes = not plain.has_data(value) and getattr(value, "__dict__", None)
    if has_attributes and is_allowed(type(value)):
        return dict(vars(value))
    return containers.children(value)


def instance_fields(value: Any) -> tuple[Any, ...] | None:
    """What pickle would store of an object, if that names only what is allowed."""
    if plain.is_record(value) or not is_allowed(type(value)):
        return None
    reduced: Any = value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return None
    make, args = reduced[:2]
    state, items, pairs = (*reduced[2:], None, None, None)[:3]
    if no_init := make is vars(copyreg)["__newobj__"]:
        make, *args = args
    if not is_allowed(make):
        return None
    held = list(items or ()), list(pairs or ())
    return "instance", name_of(make), no_init, tuple(args), state, *held


def instance(
    make: Any, no_init: bool, args: Iterable[Any], state: Any, items: list[Any], pairs: list[Any]
) -> Any:
    value = make.__new__(make, *args) if no_init else make(*args)
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return with_state(value, state)


def with_state(value: Any, state: Any) -> Any:
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, item in slots.items():
            setattr(value, name, item)
        if attributes:
            vars(value).update(attributes)
    return value


def is_wrapper(tensor: Any) -> bool:
    """Whether this is a tensor subclass that keeps its values in other tensors."""
    return hasattr(type(tensor), "__tensor_flatten__") and not (
        shards.is_sharded(tensor) or tensor.is_nested
    )


def parts(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """A wrapper's inner tensors by name, and the rest that it needs."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def leaves(tensor: Tensor) -> list[Tensor]:
    if not is_wrapper(tensor):
        return [tensor]
    return [leaf for part in parts(tensor)[0].values() for leaf in leaves(part)]


def is_same(old: Any, new: Any) -> bool:
    """Whether two wrappers are alike, and around the very same tensors."""
    if type(old) is not type(new) or not is_wrapper(old) or old.shape != new.shape:
        return False
    same_tensors = [*map(id, leaves(old))] == [*map(id, leaves(new))]
    return same_tensors and repr(parts(old)[1]) == repr(parts(new)[1])


def subclass_fields(tensor: Tensor) -> tuple[Any, ...] | None:
    kind = type(tensor)
    if is_wrapper(tensor):
        return "subclass", name_of(kind), *parts(tensor), tuple(tensor.shape), tensor.stride()
    if not private.is_ordinary(kind) and private.holds_its_values(kind) and is_allowed(kind):
        return "subclass", name_of(kind), bare(tensor), vars(tensor), None, None
    return None


def bare(tensor: Tensor) -> Tensor:
    """The memory of a subclass that only changes how functions treat it."""
    return Tensor.as_subclass(tensor, Tensor).detach()


def builders(find: Find) -> dict[str, Callable[..., Any]]:
    def subclass(name: str, inner: Any, context: Any, shape: Any, strides: Any) -> Any:
        kind = _require(name, find)
        if not isinstance(inner, Tensor):
            return kind.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
        vars(tensor := inner.as_subclass(kind)).update(context)
        return tensor

    def typed(name: str, data: Any) -> Any:
        fitting = (k for k in allowed().values() if getattr(k, "__name__", None) == name)
        return plain.rebuild(find(name) or next(fitting, None) or _require(name, find), data)

    return {
        "instance": lambda name, *fields: instance(_require(name, lambda _: None), *fields),
        "subclass": subclass,
        "typed": typed,
    }
