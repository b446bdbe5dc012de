"""Write the files of torch.save."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from mmweights.errors import CheckpointError, join_first_few
from mmweights.export.output import Exported, ReportingFile
from mmweights.format import plain
from mmweights.format.lightning import CONFIGS_KEY, VERSION_KEY
from mmweights.sources.keys import as_step
from mmweights.state.decode import Decoded
from mmweights.store.windows import Progress
from mmweights.tensors import layout


def write(contents: Decoded, path: Path, progress: Progress | None) -> Exported:
    """Write the contents to one file, as `as_tree` arranges them."""
    tree = as_tree(contents)
    with open(path, "wb") as file:
        output: Any = ReportingFile(file, progress, total=_bytes_in(tree))
        try:
            torch.save(tree, output)
        except RuntimeError as error:
            raise output.error or CheckpointError(f"torch.save failed: {error}") from None
    notes = []
    if unusual := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        notes.append(f"torch.load will need weights_only=False for {join_first_few(unusual)}.")
    return Exported([path], notes)


def _bytes_in(tree: Any) -> int:
    """Return the size of a tree's dense tensors. Tied ones count once."""
    dense = filter(layout.is_strided, layout.tensors_in(tree))
    sizes = {layout.identity(tensor): tensor.nbytes for tensor in dense}
    return sum(sizes.values())


def as_tree(contents: Decoded) -> Any:
    """Return what torch.save would have been given: by Lightning, or else by a training loop.

    That is a bare state_dict if there is nothing but weights.
    """
    if contents.is_tree:
        return _with_configs(contents.tree)
    if VERSION_KEY in contents.extra:
        return _with_configs(_as_lightning_saves(contents))
    if contents.optimizers or contents.extra or contents.info:
        return _as_a_loop_saves(contents)
    return contents.state_dict()


def _as_lightning_saves(contents: Decoded) -> dict[str, Any]:
    tree = {**contents.extra, "state_dict": contents.state_dict()}
    if contents.optimizers:
        tree["optimizer_states"] = list(contents.optimizers.values())
    return tree


def _as_a_loop_saves(contents: Decoded) -> dict[str, Any]:
    """Return "model", "optimizer", "step" and "info", and beside them `extra` unless it clashes."""
    tree = {"model": contents.state_dict()}
    if contents.optimizers:
        tree["optimizer"] = contents.optimizer_state()
    if contents.step is not None:
        tree["step"] = contents.step
    if contents.info:
        tree["info"] = contents.info
    extra = dict(contents.extra)
    if as_step(extra.get("step")) == contents.step:
        extra.pop("step", None)
    if tree.keys() & extra.keys():
        return {**tree, "extra": extra}
    return {**tree, **extra}


def _with_configs(tree: Any) -> Any:
    """Give Lightning's hyperparameters back the types of OmegaConf that they are read through."""
    if not isinstance(tree, dict) or CONFIGS_KEY not in tree or not find_spec("omegaconf"):
        return tree
    from omegaconf import DictConfig, ListConfig

    def rebuild(data: Any) -> Any:
        return plain.rebuild(DictConfig if isinstance(data, dict) else ListConfig, data)

    tree = dict(tree)
    for key, names in tree.pop(CONFIGS_KEY).items():
        if names is None:
            tree[key.replace("hyper_parameters", "hparams_type")] = DictConfig
            tree[key] = rebuild(tree[key])
        else:
            tree[key] = {
                name: rebuild(value) if name in names else value
                for name, value in tree[key].items()
            }
    return tree
