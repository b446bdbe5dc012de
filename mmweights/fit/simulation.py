"""Run torch code on fake tensors, which have shapes and devices but no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmweights.fit import private, recurrent
from mmweights.fit.ledger import Ledger
from mmweights.fit.values import Values
from mmweights.tensors.layout import tensors_in

aten = torch.ops.aten


class Simulation(private.DispatchMode):
    """Sees every operation, below autograd and autocast, and records what it allocates."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger, self.values, self._fake = Ledger(), Values(), private.FakeMode()
        self.caveats: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        eager = torch.compiler.set_stance("force_eager")
        with eager, recurrent.stand_ins(self.caveats), self._fake, self, _Exits(self.values):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        if op is aten.lift_fresh.default:  # How torch.tensor hands over what it has made.
            op = aten.clone.default
        args, kwargs = private.tree_map_only(Tensor, self._as_fake, (args, kwargs or {}))
        if op is aten._local_scalar_dense.default:
            return self.values.compute(op, args, kwargs)
        if op in (aten.equal.default, aten.allclose.default):
            return all(map(self.values.knows, args[:2])) and self.values.compute(op, args, kwargs)
        if "_rnn" in op.__name__:
            self.caveats.add(recurrent.CAVEAT)
        try:
            result = private.call(op, args, kwargs)
        except private.UnknownShape:
            result = self._shaped_by_values(op, args, kwargs)
        else:
            self.values.follow(op, args, kwargs, result)
        for tensor in tensors_in(result):
            if tensor.layout is not torch.strided:
                raise ValueError(f"will_it_fit cannot size sparse tensors, and {op} makes one")
            if not self.values.is_borrowed(tensor):
                self.ledger.see(tensor)
        self._fake.drop_references()
        return result

    def _as_fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, private.FakeTensor):
            return tensor
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            # Autograd would leave a fake gradient on it.
            raise ValueError(
                f"found a real parameter of shape {list(tensor.shape)}: every module that "
                "will_it_fit runs must be made inside build"
            )
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = torch.empty(count, dtype=tensor.dtype, device=tensor.device)
        fake = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if not tensor.is_meta:
            self.values.borrow(fake, tensor)
        return fake

    def _shaped_by_values(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if op is aten.index.Tensor:
            indices: list[Tensor | None] = []
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                indices += self._nonzero(index).unbind(1) if is_mask else [index]
            result = op(args[0], indices)
            self.values.follow(op, (args[0], indices), {}, result)
            return result
        if op is aten.nonzero.default:
            return self._nonzero(args[0])
        if all(map(self.values.knows, inputs)):
            real = self.values.compute(op, args, kwargs)
            return private.tree_map_only(Tensor, lambda t: self._known(t, inputs[0].device), real)
        if op is aten.masked_select.default:
            return args[0].new_empty(len(self._nonzero(torch.broadcast_tensors(*args)[1])))
        raise ValueError(
            f"will_it_fit cannot tell the shape that {op} returns, because it depends on values "
            "that are not computed. In step, replace it with a tensor of the largest shape."
        )

    def _nonzero(self, mask: Tensor) -> Tensor:
        if self.values.knows(mask):
            return self._known(self.values.compute(aten.nonzero.default, (mask,), {}), mask.device)
        self.caveats.add("A mask whose values are not computed was taken to select everything.")
        return mask.new_empty((mask.numel(), mask.ndim), dtype=torch.int64)

    def _known(self, real: Tensor, device: torch.device) -> Tensor:
        fake = torch.empty(real.shape, dtype=real.dtype, device=device)
        self.values.write(fake, real)
        return fake


class _Exits(TorchFunctionMode):
    """The methods that read a tensor's memory without going through an operation."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            copy = args[0].detach().clone()
            if isinstance(args[0], nn.Parameter):
                copy = nn.Parameter(copy, requires_grad=False)
            return copy.requires_grad_(args[0].requires_grad)
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__format__, Tensor.tolist):
            is_fake = isinstance(args[0], private.FakeTensor)
            real = self._values.read(args[0]) if is_fake else args[0]
            with private.for_real():
                return func(real, *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
