"""Read a checkpoint of mmweights as decoded contents, with no live model."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmweights.format import contents
from mmweights.format.safetensors import ADAPTER_FILE
from mmweights.run import Run
from mmweights.sources.model_folder import is_companion
from mmweights.state import decode
from mmweights.state.decode import Decoded
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress
from mmweights.tensors import codec
from mmweights.tensors.loader import Loader


class DecodedCheckpoint(NamedTuple):
    """The checkpoint that `read` chose, and what it holds."""

    location: Location
    contents: Decoded
    has_optimizer: bool  # Even if that was not read.
    files: dict[str, bytes]  # What serving needs beside the weights, if that was asked for.


def read(
    run: Run,
    step: int | str | None,
    with_optimizer: bool = True,
    *,
    mapped: bool = True,
    progress: Progress | None = None,
    verify: bool = True,
    with_files: bool = False,
) -> DecodedCheckpoint:
    """Read a run's wanted checkpoint. Its tensors are mapped, or have memory of their own."""

    def decode_and_verify(reader: Reader) -> tuple[Decoded, dict[str, bytes]]:
        loader = Loader(reader, verify, progress)
        tensor_of_row = _MappedTensors(loader).get if mapped else loader.owned
        decode_node = partial(codec.decode, tensor=tensor_of_row, ready=loader.check)
        decoded = decode.of_manifest(reader.manifest, decode_node, with_optimizer)
        loader.check()
        return decoded, _files_for_serving(reader) if with_files else {}

    if step is not None and _is_tree(run):
        step = None  # There is nothing to choose from. The caller may record the step instead.
    opened = run.open(step, decode_and_verify)
    opened.reader.close()
    has_optimizer = contents.has_optimizer(opened.reader.manifest.contents)
    decoded, files = opened.result
    return DecodedCheckpoint(opened.reader.path, decoded, has_optimizer, files)


def _files_for_serving(reader: Reader) -> dict[str, bytes]:
    """Return the configs, the tokenizer and the adapter that a Trainer has put in a checkpoint."""
    files = {}
    for index, file in enumerate(reader.manifest.files):
        if file.role == "extra" and (is_companion(file.alias) or file.alias == ADAPTER_FILE):
            damage = set() if file.is_side_file else reader.find_damage([index])
            if damage:
                raise reader.damage(damage)
            data = reader.read_as_it_is(index)
            if data is not None:
                files[file.alias] = data
    return files


def _is_tree(run: Run) -> bool:
    """Return whether a run's path names what `save` wrote, which has no step."""
    checkpoints = run.checkpoints()
    header = checkpoints[0].header if checkpoints else None
    return header is not None and header.step is None


class _MappedTensors:
    """A loader's mapped tensors, with one storage object for all those that share memory.

    torch.save sees that tensors overlap only if they have the same storage object.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._storages: dict[tuple[int, int], torch.UntypedStorage] = {}  # By address and size.

    def get(self, row: int) -> Tensor:
        tensor = self._loader.mapped(row)
        if tensor.numel():
            storage = tensor.untyped_storage()
            shared: Any = self._storages.setdefault((storage.data_ptr(), storage.nbytes()), storage)
            tensor.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor
