"""Run torch code on fake tensors, which have shapes and devices but no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmweights.fit import private, recurrent
from mmweights.fit.ledger import Ledger
from mmweights.fit.values import Values, map_tensors
from mmweights.tensors.layout import tensors_in

aten = torch.ops.aten


class Simulation(private.DispatchMode):
    """A mode that sees every operation, below autograd and autocast, and runs it on fake tensors.

    It records in `ledger` what each one allocates, and keeps the few `values` that are needed.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = Ledger()
        self.values = Values()
        self.caveats: set[str] = set()
        self._fake_mode = private.FakeMode()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Simulate all that torch does within the block."""
        with (
            torch.compiler.set_stance("force_eager"),
            recurrent.stand_ins(self.caveats),
            self._fake_mode,
            self,
            _DirectReads(self.values),
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # How torch.tensor hands over what it has made.
            op = aten.clone.default
        args, kwargs = map_tensors((args, kwargs), self._as_fake)
        # These three return Python values, as for `item()`, which a fake tensor cannot give.
        if op is aten._local_scalar_dense.default:
            return self.values.compute(op, args, kwargs)
        if op in (aten.equal.default, aten.allclose.default):
            are_known = all(map(self.values.knows, args[:2]))
            return are_known and self.values.compute(op, args, kwargs)
        if "_rnn" in op.__name__:
            self.caveats.add(recurrent.CAVEAT)
        try:
            result = private.call(op, args, kwargs)
        except private.UnknownShape:
            result = self._run_value_dependent(op, args, kwargs)
        else:
            self.values.follow(op, args, kwargs, result)
        self._record_allocations(op, result)
        self._fake_mode.drop_references()
        return result

    def _record_allocations(self, op: Any, result: Any) -> None:
        for tensor in tensors_in(result):
            if tensor.layout is not torch.strided:
                raise ValueError(f"will_it_fit cannot size sparse tensors, and {op} makes one")
            if not self.values.is_borrowed(tensor):
                self.ledger.see(tensor)

    def _as_fake(self, tensor: Tensor) -> Tensor:
        """Return a fake tensor as it is, and for a real one a fake that borrows its values."""
        if isinstance(tensor, private.FakeTensor):
            return tensor
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            # Autograd would leave a fake gradient on it.
            raise ValueError(
                f"found a real parameter of shape {list(tensor.shape)}: every module that "
                "will_it_fit runs must be made inside build"
            )
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole_storage = torch.empty(count, dtype=tensor.dtype, device=tensor.device)
        fake = whole_storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if not tensor.is_meta:
            self.values.borrow(fake, tensor)
        return fake

    def _run_value_dependent(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of an operation whose shape depends on the values of its inputs."""
        if op is aten.index.Tensor:
            return self._index(args[0], args[1])
        if op is aten.nonzero.default:
            return self._nonzero(args[0])
        inputs = tensors_in((args, kwargs))
        if all(map(self.values.knows, inputs)):
            real = self.values.compute(op, args, kwargs)
            return map_tensors(real, lambda tensor: self._fake_copy(tensor, inputs[0].device))
        if op is aten.masked_select.default:
            _, mask = torch.broadcast_tensors(*args)
            return args[0].new_empty(len(self._nonzero(mask)))
        raise ValueError(
            f"will_it_fit cannot tell the shape that {op} returns, because it depends on values "
            "that are not computed. In step, replace it with a tensor of the largest shape."
        )

    def _index(self, tensor: Tensor, indices: list[Tensor | None]) -> Any:
        """Return `tensor[indices]`, with each mask turned into the positions that it selects."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                positions += self._nonzero(index).unbind(1)
            else:
                positions.append(index)
        result = aten.index.Tensor(tensor, positions)
        self.values.follow(aten.index.Tensor, (tensor, positions), {}, result)
        return result

    def _nonzero(self, mask: Tensor) -> Tensor:
        """Return `mask.nonzero()`, or the largest that it could be if the mask is not known."""
        if self.values.knows(mask):
            real = self.values.compute(aten.nonzero.default, (mask,), {})
            return self._fake_copy(real, mask.device)
        self.caveats.add("A mask whose values are not computed was taken to select everything.")
        return mask.new_empty((mask.numel(), mask.ndim), dtype=torch.int64)

    def _fake_copy(self, real: Tensor, device: torch.device) -> Tensor:
        """Return a fake tensor on a device, whose values are known to be those of a real one."""
        fake = torch.empty(real.shape, dtype=real.dtype, device=device)
        self.values.write(fake, real)
        return fake


class _DirectReads(TorchFunctionMode):
    """A mode for the methods that read a tensor's memory without going through an operation."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__deepcopy__:
            return _deep_copy(args[0])
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__format__, Tensor.tolist):
            is_fake = isinstance(args[0], private.FakeTensor)
            real = self._values.read(args[0]) if is_fake else args[0]
            with private.for_real():
                return func(real, *args[1:], **kwargs)
        return func(*args, **kwargs)


def _deep_copy(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor that is made by operations, which the simulation sees."""
    copy = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        copy = nn.Parameter(copy, requires_grad=False)
    return copy.requires_grad_(tensor.requires_grad)
