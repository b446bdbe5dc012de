"""Write the files of torch.save."""

from pathlib import Path
from typing import Any, BinaryIO

import torch

from mmweights.errors import CheckpointError, some
from mmweights.format.records import Contents
from mmweights.sources.keys import LIGHTNING, as_step
from mmweights.state.decode import state_dict
from mmweights.store.windows import Progress
from mmweights.tensors import layout


def as_tree(contents: Contents) -> Any:
    """A bare state_dict if that is all there is; otherwise the dict that a loop would save."""
    if contents.is_tree:
        return contents.tree
    model, optimizers, extra = state_dict(contents), contents.optimizers, contents.extra
    if LIGHTNING in extra:
        states = {"optimizer_states": list(optimizers.values())} if optimizers else {}
        return {**extra, "state_dict": model, **states}
    if not optimizers and not extra:
        return model
    whole = {"model": model}
    if optimizers:
        whole["optimizer"] = optimizers.get("", optimizers)
    if contents.step is not None:
        whole["step"] = contents.step
    if as_step(extra.get("step")) == contents.step:
        extra = {key: value for key, value in extra.items() if key != "step"}
    return {**whole, **({"extra": extra} if whole.keys() & extra.keys() else extra)}


class _Counted:
    """Reports progress, and keeps the system's error, which torch turns into a RuntimeError."""

    def __init__(self, file: BinaryIO, total: int, progress: Progress | None) -> None:
        self.file, self.total, self.progress, self.flush = file, total, progress, file.flush
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            count = self.file.write(data)
            if self.progress:
                self.progress(min(self.file.tell(), self.total), self.total)
        except BaseException as error:
            self.error = self.error or error
            raise
        return count


def write(
    contents: Contents, path: Path, progress: Progress | None, notes: list[str]
) -> list[Path]:
    dense = filter(layout.is_strided, layout.tensors_in(tree := as_tree(contents)))
    size = sum({layout.identity(tensor): tensor.nbytes for tensor in dense}.values())
    with open(path, "wb") as file:
        counted: Any = _Counted(file, size, progress)
        try:
            torch.save(tree, counted)
        except RuntimeError as error:
            raise counted.error or CheckpointError(f"torch.save failed: {error}") from None
    if unusual := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        notes.append(f"torch.load will need weights_only=False for {some(unusual)}.")
    return [path]
