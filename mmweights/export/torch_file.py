"""Write the files of torch.save."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import torch

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format.lightning import CONFIGS_KEY, VERSION_KEY
from mmweights.format.records import Contents
from mmweights.sources.keys import as_step
from mmweights.state.decode import state_dict
from mmweights.store.windows import Progress
from mmweights.tensors import layout


def as_tree(contents: Contents) -> Any:
    """A bare state_dict if that is all there is; otherwise the dict that a loop would save."""
    if contents.is_tree:
        return _with_configs(contents.tree)
    model, optimizers, extra = state_dict(contents), contents.optimizers, contents.extra
    if VERSION_KEY in extra:
        states = {"optimizer_states": list(optimizers.values())} if optimizers else {}
        return _with_configs({**extra, "state_dict": model, **states})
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


def _with_configs(tree: Any) -> Any:
    """Give Lightning's hyperparameters back the types that they are read through."""
    if not isinstance(tree, dict) or CONFIGS_KEY not in tree or not find_spec("omegaconf"):
        return tree
    from omegaconf import DictConfig, OmegaConf

    tree = dict(tree)
    for key, names in tree.pop(CONFIGS_KEY).items():
        if names is None:
            tree[key.replace("hyper_parameters", "hparams_type")] = DictConfig
            tree[key] = OmegaConf.create(tree[key])
        else:
            tree[key] = {n: OmegaConf.create(v) if n in names else v for n, v in tree[key].items()}
    return tree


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
        notes.append(f"torch.load will need weights_only=False for {join_first_few(unusual)}.")
    return [path]
