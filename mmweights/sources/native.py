"""Read mmweights checkpoints, with no live model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmweights.format.records import Contents
from mmweights.run import Run
from mmweights.state.decode import decoded
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress
from mmweights.tensors import codec
from mmweights.tensors.loader import Loader


def read(
    run: Run,
    step: int | str | None,
    with_optimizer: bool = True,
    mapped: bool = True,
    progress: Progress | None = None,
    verify: bool = True,
) -> tuple[Location, Contents]:
    """The checkpoint chosen, and its decoded contents, mapped or in memory of their own."""

    def attempt(reader: Reader) -> Contents:
        loader = Loader(reader, verify, progress)
        storages: dict[tuple[int, int], torch.UntypedStorage] = {}

        def tensor_for(row: int) -> Tensor:
            # torch.save sees that tensors overlap only if they have the same storage object.
            tensor: Any = loader.mapped(row)
            if tensor.numel():
                own = tensor.untyped_storage()
                storage = storages.setdefault((own.data_ptr(), own.nbytes()), own)
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            return tensor  # type: ignore[no-any-return]

        decode = partial(codec.decode, tensor=tensor_for if mapped else loader.owned)
        contents = decoded(
            reader.manifest.contents, partial(decode, ready=loader.check), with_optimizer
        )
        loader.check()
        return contents

    found = run.checkpoints() if step is not None else []
    is_tree = bool(found and found[0].header and found[0].header.step is None)
    opened = run.open(None if is_tree else step, attempt)
    opened.reader.close()
    return opened.reader.path, opened.result
