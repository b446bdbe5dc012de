"""Let somebody's load_state_dict run, while its copies go through the loader's windows."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from mmweights.state.plan import Copy
from mmweights.tensors import layout, private
from mmweights.tensors.layout import is_copyable, storage_of, tensors_in
from mmweights.tensors.loader import Loader


def _getters(*attributes: str) -> set[Any]:
    """Return the functions by which a mode sees that these attributes of a tensor are read."""
    return {getattr(Tensor, name).__get__ for name in attributes}


_DEVICE_QUERIES = _getters("device", "is_cpu", "is_cuda")
# These tell nothing of a tensor's values, and hand out no way to reach them.
_FORM_QUERIES = {
    *_DEVICE_QUERIES,
    *_getters("shape", "dtype", "ndim", "layout", "is_meta", "is_sparse", "requires_grad"),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}
# After these, a tensor's memory can be written without its version counter moving.
_EXPOSING_MEMORY = {
    *("data", "set_", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_"),
    *("storage", "untyped_storage", "_typed_storage", "share_memory_", "map_"),
}


class _Source(NamedTuple):
    """A tensor that the loader has handed out. It stands for its row until it is written to."""

    row: int
    tensor: Tensor
    version: int | None  # None if writes to it cannot be noticed.


class DeferredCopies(TorchFunctionMode):
    """A mode that holds back each `target.copy_(saved tensor)` until `flush` or the target's use.

    So the copies run together and leave no pages resident, and when load_state_dict ends by
    rejecting the checkpoint, the weights are still as they were.

    Args:
        before_write: Is told of each storage before anything may write to it.
        assigned: The (row, id of a target) pairs that need no copy, as they share memory already.
        fill_meta: Takes the place of a copy into the meta device. It gets target and source.
    """

    def __init__(
        self,
        loader: Loader,
        before_write: Callable[[int], None] | None = None,
        assigned: Container[tuple[int, int]] = (),
        fill_meta: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self._loader = loader
        self._before_write = before_write
        self._assigned = assigned
        self._fill_meta = fill_meta
        # The copies that are held back, by their target's storage and then by its id.
        self._pending: dict[int, dict[int, Copy]] = defaultdict(dict)

    @cached_property
    def _sources(self) -> dict[int, list[_Source]]:
        """The saved tensors that nobody has written to, by storage."""
        by_storage = defaultdict(list)
        for row, tensor in self._loader.sources():
            by_storage[storage_of(tensor)].append(_Source(row, tensor, private.version(tensor)))
        return by_storage

    def hold(self, copies: Iterable[Copy]) -> None:
        """Add copies to those that are held back."""
        for row, target in copies:
            self._pending[storage_of(target)][id(target)] = row, target

    def flush(self) -> None:
        """Make all the copies that are still held back."""
        copies = [copy for by_target in self._pending.values() for copy in by_target.values()]
        self._pending.clear()
        self._loader.copy(copies)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        postponed = self._loader.postponed  # Saved tensors that have yet to move to their devices.
        if func in _DEVICE_QUERIES:
            postponed.move(args, self._loader.drop_pages)
        if func in _FORM_QUERIES:
            return func(*args, **kwargs)
        if func is Tensor.copy_ and len(args) > 1 and self._take_over_copy(args[0], args[1]):
            return args[0]
        if postponed.is_unchanged_by(func, args, kwargs):
            return args[0]
        return self._run(func, args, kwargs)

    def _run(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a function that may read or write values, once its tensors are up to date."""
        postponed = self._loader.postponed
        # A deep copy's other argument holds all that has been copied so far, and uses none of it.
        used = [args[0]] if func is Tensor.__deepcopy__ else tensors_in((args, kwargs))
        # Helpers copy their state first and drop their old tensors only after, so a copy of a
        # postponed tensor is postponed too.
        stays_postponed = func in (Tensor.__deepcopy__, Tensor.clone) and args[0] in postponed
        # This comes before the move, which gives a tensor another storage.
        sources = self._sources
        if not stays_postponed:
            postponed.move(used, self._loader.drop_pages)
        storages = set(map(storage_of, used))
        for storage in storages:
            self._bring_up_to_date(storage)
        result = func(*args, **kwargs)
        if stays_postponed:
            postponed.add(result, postponed.device_of(args[0]))
        for storage in storages & sources.keys():
            if _name_of(func) in _EXPOSING_MEMORY or any(map(_may_have_changed, sources[storage])):
                del sources[storage]
            else:
                self._loader.drop_pages(storage)
        return result

    def _bring_up_to_date(self, storage: int) -> None:
        """Make the copies into one storage that were held back."""
        if self._before_write:
            self._before_write(storage)
        if storage in self._pending:
            self._loader.copy(list(self._pending.pop(storage).values()))

    def _take_over_copy(self, target: Any, source: Any) -> bool:
        """Deal with `target.copy_(source)` if that can be done here, and return whether it was."""
        if source is target:
            return True
        if not is_copyable(target):
            return False
        if self._fill_meta and target.is_meta and getattr(source, "shape", None) == target.shape:
            self._fill_meta(target, source)  # Copying into it would do nothing.
            return True
        row = self._row_of(source)
        if row is None:
            return False
        if (row, id(target)) in self._assigned:
            return True
        if is_lazy(target) or target.shape != source.shape or target.is_meta:
            return False
        self.hold([(row, target)])
        return True

    def _row_of(self, tensor: Any) -> int | None:
        """Return the row whose values a tensor is known to have, or None."""
        if type(tensor) is not Tensor:
            return None
        for source in self._sources.get(storage_of(tensor), ()):
            if source.tensor is tensor or layout.identity(source.tensor) == layout.identity(tensor):
                return source.row
        return None


def _may_have_changed(source: _Source) -> bool:
    return source.version is None or source.version != private.version(source.tensor)


def _name_of(func: Any) -> str:
    """Return the name of a function, or of the attribute that it gets or sets."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(getattr(func, "__self__", None), "__name__", "data")
    return name
