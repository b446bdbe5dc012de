"""Build what a pickle describes, from `known_calls.py` and from the classes that torch trusts.

Anything else becomes its plain data where that is evident, and a placeholder where it is not.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmweights.errors import CheckpointError
from mmweights.format import containers
from mmweights.format.plain import Placeholder
from mmweights.format.records import MAX_NESTING
from mmweights.ranks import shards
from mmweights.sources.known_calls import BY_ARGUMENTS, BY_STATE, FACTORIES
from mmweights.sources.pickles import STORAGE, Call, is_name
from mmweights.tensors import classes, codec, private

_MAX_VALUES = 20_000_000  # Counting each use: a few bytes can refer to one list without end.
_MAX_DEPTH = MAX_NESTING // 3  # One level may take three in a manifest.
_TO_BUILD = (list, tuple, dict, set, frozenset, Call)  # Other values, but names, are themselves.


class _Built(NamedTuple):
    """The value for one part of a description, which may be referred to again."""

    description: Any  # Kept alive, so that its id is not used again.
    value: Any
    values_within: int


class Builder:
    """Builds the values of one pickle.

    `storage` takes the fields of a reference to a storage, and returns it as a flat tensor.
    """

    def __init__(self, storage: Callable[..., Tensor]) -> None:
        self._storage = storage
        self._allowed = classes.allowed()
        self._built: dict[int, _Built] = {}  # By the id of the description.
        self._count = 0
        self._depth = 0

    def build(self, description: Any) -> Any:
        """Return the value for a description. A part that occurs twice gives the same object."""
        self._count += 1
        if not (isinstance(description, _TO_BUILD) or is_name(description)):
            return description
        if built := self._built.get(id(description)):
            self._count += built.values_within
        elif self._depth < _MAX_DEPTH:
            built = self._build_first(description)
        else:
            return Placeholder("a value that is nested too deep")
        if self._count > _MAX_VALUES:
            raise CheckpointError(f"it holds over {_MAX_VALUES:,} values")
        return built.value

    def _build_first(self, description: Any) -> _Built:
        """Build a part that has not been met before, and remember its value."""
        # This is what the part finds if it meets itself while it is being built.
        unfinished = Placeholder("a value that contains itself")
        self._built[id(description)] = _Built(description, unfinished, 0)
        count_before = self._count
        self._depth += 1
        try:
            value = self._value_of(description)
        finally:
            self._depth -= 1
        built = _Built(description, value, self._count - count_before)
        self._built[id(description)] = built
        return built

    def _value_of(self, description: Any) -> Any:
        if is_name(description):
            return _constant_or_placeholder(description.name)
        if isinstance(description, dict):
            return self._dict(description.items())
        is_call = isinstance(description, Call)
        if is_call and description.name == STORAGE:
            return self._storage(*description.args)
        try:
            if is_call:
                return self._trusted_call(description)
            return type(description)(map(self.build, description))
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception:
            # Of the containers only a set can fail, when a member comes back as a dict or a list.
            return self._plain_data(description) if is_call else Placeholder("a set")

    def _dict(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        result = {}
        for described_key, described_value in pairs:
            key = self.build(described_key)
            if not isinstance(key, Hashable):
                key = Placeholder("a key")
            result[key] = self.build(described_value)
        return result

    # Calls that are known, or whose class torch trusts.

    def _trusted_call(self, call: Call) -> Any:
        """Return the result of such a call. For any other, this may raise any error."""
        if call.name in BY_ARGUMENTS:
            return BY_ARGUMENTS[call.name](*self.build(call.args))
        if call.name in BY_STATE:
            return BY_STATE[call.name](self.build(call.args), self.build(call.state))
        if call.name == "collections.OrderedDict":
            return self._ordered_dict(call)
        if call.name == "collections.defaultdict":
            factory = FACTORIES.get(call.args[0].name) if call.args else None
            return defaultdict(factory, self._dict(call.pairs))
        if call.name == "collections.deque":
            items = self.build([*_initial_items(call), *call.items])
            return deque(items, *call.args[1:])
        if call.name == "torch._tensor._rebuild_from_type_v2":
            return self._tensor_subclass(*call.args)
        kind = self._allowed[call.name]
        fields = self._build_for_class((call.args, call.state, call.items, call.pairs))
        return classes.instance(kind, call.no_init, *fields)

    def _ordered_dict(self, call: Call) -> Any:
        result: Any = OrderedDict(self._dict([*_initial_items(call), *call.pairs]))
        if call.state and "_metadata" in call.state:  # A state_dict has its layers' versions here.
            result._metadata = self.build(call.state["_metadata"])
        return result

    def _build_for_class(self, description: Any) -> Any:
        """Build what a trusted class's own code will be handed, which must be no placeholder."""
        return self._with_classes(self.build(description))

    def _with_classes(self, value: Any) -> Any:
        """Put in each placeholder's place the trusted class that it names, or raise KeyError."""
        if type(value) is Placeholder:
            return FACTORIES.get(value) or self._allowed[value]
        if type(value) is dict:
            value = {self._with_classes(key): item for key, item in value.items()}
        if type(value) in (dict, list, tuple):
            return containers.map_children(value, self._with_classes)
        return value

    def _tensor_subclass(self, function: Any, named_class: Any, args: Any, state: Any) -> Any:
        """Return a tensor of a trusted subclass. Of any other, return its values if it has any."""
        kind = self._allowed.get(named_class.name, Tensor)
        if function.name == "torch._utils._rebuild_wrapper_subclass":
            if kind is Tensor:
                return Placeholder(named_class.name)
            return self._wrapper_tensor(kind, args, state)
        tensor = BY_ARGUMENTS[function.name](*self.build(args))
        if kind is Tensor:
            return tensor
        return classes.with_state(tensor.as_subclass(kind), self._build_for_class(state))

    def _wrapper_tensor(self, kind: Any, args: Any, described_state: Any) -> Any:
        """Return a tensor that has no memory of its own, and holds others as attributes."""
        _, dtype, shape, strides, offset, *_ = self.build(args)
        tensor = private.empty_wrapper(kind, shape, strides, offset, dtype)
        if shards.is_sharded(tensor):
            return Placeholder("one rank's part of a DTensor")
        state = self._build_for_class(described_state)
        if type(tensor).__setstate__ is not Tensor.__setstate__:
            return classes.with_state(tensor, state)
        # The state of a class with slots is a pair of dicts, either of which may be None.
        attribute_dicts = state if isinstance(state, tuple) else (state,)
        for attributes in attribute_dicts:
            for name, value in (attributes or {}).items():
                setattr(tensor, name, value)
        return tensor

    # Other calls.

    def _plain_data(self, call: Call) -> Any:
        """Return the data that an object of an untrusted class evidently held, or a placeholder."""
        state = call.state if isinstance(call.state, dict) else {}
        if call.name.startswith("omegaconf.") and {"_content", "_val"} & state.keys():
            return self.build(state.get("_content", state.get("_val")))
        if _is_module(call):
            return self._module_state_dict(call)
        # Further down it is part of some object's state, and that object would not take a dict.
        if state.keys() == {"defaults", "state", "param_groups"} and self._depth <= 2:
            with suppress(AttributeError, LookupError, TypeError):
                return self.build(_describe_optimizer_state_dict(state))
        if call.pairs:
            return self._dict(call.pairs)
        if call.items:
            return self.build(call.items)
        if call.no_init and len(call.args) > 1 and call.state is None:  # A named tuple.
            return self.build(call.args)
        return Placeholder(call.name)

    def _module_state_dict(self, module: Call) -> Any:
        """Return the weights of a module that was pickled whole."""
        attributes = module.state
        not_saved = self.build(attributes.get("_non_persistent_buffers_set", ()))
        parameters = _described_dict(attributes["_parameters"])
        buffers = _described_dict(attributes.get("_buffers", {}))
        weights = OrderedDict()
        for name, tensor in (parameters | buffers).items():
            if tensor is not None and name not in not_saved:
                weights[name] = self.build(tensor)
        for name, child in _described_dict(attributes["_modules"]).items():
            child_weights = self.build(child) if _is_module(child) else None
            if isinstance(child_weights, dict):
                weights.update({f"{name}.{key}": value for key, value in child_weights.items()})
        return weights


def _constant_or_placeholder(name: str) -> Any:
    """Return the dtype or layout of torch that a name stands for, or else a placeholder."""
    if name.startswith("torch."):
        with suppress(ValueError):
            return codec.constant(name.removeprefix("torch."))
    return Placeholder(name)


def _initial_items(call: Call) -> Any:
    """Return the items that a container was made with. Only older pickles have any."""
    return call.args[0] if call.args else ()


def _described_dict(description: Any) -> dict[Any, Any]:
    """Return the description of a dict of any class as a dict of descriptions."""
    return dict(description.pairs if isinstance(description, Call) else description)


def _is_module(description: Any) -> bool:
    state = description.state if isinstance(description, Call) else None
    return isinstance(state, dict) and {"_parameters", "_modules"} <= state.keys()


def _describe_optimizer_state_dict(attributes: dict[str, Any]) -> dict[str, Any]:
    """Describe the state_dict of an optimizer that was pickled whole, with parameters for keys."""
    parameters = []
    for group in attributes["param_groups"]:
        parameters += group["params"]
    numbers = {parameter: number for number, parameter in enumerate(parameters)}
    groups = []
    for group in attributes["param_groups"]:
        groups.append({**group, "params": [numbers[parameter] for parameter in group["params"]]})
    by_parameter = _described_dict(attributes["state"])
    state = {numbers.get(key, key): value for key, value in by_parameter.items()}
    return {"state": state, "param_groups": groups}


def placeholders_in(tree: Any) -> tuple[str, ...]:
    """Return the names that the placeholders within a value stand for, each once."""
    parts = containers.walk(tree, _parts_of)
    return tuple(dict.fromkeys(str(part) for part in parts if type(part) is Placeholder))


def _parts_of(value: Any) -> Iterable[Any]:
    """Return all that a value holds. Keys and members of sets can be placeholders too."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, set | frozenset):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.flat
    return containers.stored_values(value)
