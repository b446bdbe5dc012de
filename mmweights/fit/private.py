"""The interfaces that are not public and that fake tensors need. Each use has a test."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import _VF as layer_functions
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException as UnknownShape
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_types
from torch.utils._mode_utils import no_dispatch as for_real
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from mmweights.tensors.layout import tensors_in

__all__ = ["DispatchMode", "FakeTensor", "UnknownShape", "for_real", "layer_functions"]


class FakeMode(FakeTensorMode):
    """The mode in which torch makes fake tensors."""

    def __init__(self) -> None:
        # A fallback kernel would allocate its operands for real.
        super().__init__(allow_fallback_kernels=False)

    def __deepcopy__(self, memo: Any) -> FakeMode:
        """Return this mode itself: a copied layer must stay in the mode of its original."""
        return self

    def drop_references(self) -> None:
        """Drop the mode's weak references to fake tensors.

        Module.to swaps fake parameters, which fails while anything refers to them weakly.
        """
        self.fake_tensor_converter.tensor_memo.clear()


def call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation on fake tensors, and return its result."""
    # Mixtures of experts use this, whose fake kernel takes fewer dtypes than the real one.
    if op.__name__ == "_grouped_mm.default" and args[0].dtype is not torch.bfloat16:
        return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among its arguments that an operation changes in place."""
    if not op._schema.is_mutable:
        return []
    parameters = op._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
    written = [
        given.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return tensors_in(written)


@contextmanager
def usual_paths() -> Iterator[None]:
    """Stop libraries from choosing other code, with other needs, for tensors that are fake."""
    with ExitStack() as undo:
        # Optimizers and clipping use their foreach forms only for the types listed.
        for types in (_optimizer_types, _clipping_types):
            types.append(FakeTensor)
            undo.callback(types.remove, FakeTensor)
        # Transformers would build, in every layer, an attention mask that it otherwise skips.
        checks: Any = sys.modules.get("transformers.utils.import_utils")
        if hasattr(checks, "is_fake_tensor"):
            undo.callback(setattr, checks, "is_fake_tensor", checks.is_fake_tensor)
            checks.is_fake_tensor = lambda _: False
        yield
