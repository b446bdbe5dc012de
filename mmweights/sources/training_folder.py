"""Read a folder from Accelerate's `save_state`, or a checkpoint-N of Hugging Face's Trainer.

Both have a file for each object. Further objects of one kind have _1, _2 and so on in their names.
Under FSDP, a model or an optimizer may be a folder of torch.distributed.checkpoint instead.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError, DamageError, join_first_few
from mmweights.format.safetensors import MODEL_FILE
from mmweights.format.side_files import TRAINER_STATE, is_cut_off
from mmweights.ranks.job import rank_and_world_size
from mmweights.sources import keys, model_folder, random_states
from mmweights.sources.recognize import is_optimizer
from mmweights.state.decode import Decoded
from mmweights.store import fs

_NUMBER = r"(?:_(?P<number>[0-9]{1,9}))?"
_MODEL = re.compile(rf"(?:pytorch_)?model(?:_fsdp)?{_NUMBER}(?:\.safetensors|\.bin|)")
_OPTIMIZER = re.compile(rf"optimizer{_NUMBER}(?:\.bin|\.pt|)")
OBJECT_KINDS = "scheduler|scaler|sampler|dl_state_dict|custom_checkpoint"  # As their files begin.
_OBJECT = re.compile(rf"(?:{OBJECT_KINDS}){_NUMBER}\.(?:bin|pt|pkl)")
_RANDOM_STATES = re.compile(rf"(?:random_states|rng_state){_NUMBER}\.(?:pkl|pth)")
_TELLING = re.compile(r"trainer_state\.json|optimizer\.bin|random_states_[0-9]+\.pkl")
# State that only the library which wrote it can put together.
_UNREAD = re.compile(
    r"global_step[0-9]+|rank[0-9]+-of-[0-9]+-optimizer\.pt|optimizer.*_rank.*\.bin"
)

Read = Callable[[Path], Decoded]  # Reads one file or folder in any other format.


def is_folder(names: Iterable[str]) -> bool:
    """Return whether a folder with these files is one of the two kinds, be it whole or not."""
    names = set(names)
    is_trainers = "optimizer.pt" in names and not names.isdisjoint(
        {"scheduler.pt", "rng_state.pth"}
    )
    return is_trainers or any(map(_TELLING.fullmatch, names))


def read(folder: Path, read_file: Read, weights_only: bool) -> Decoded:
    """Return a folder's contents. With `weights_only`, the other objects' files are not opened."""
    names = fs.list_directory(folder)
    contents = replace(_read_models(folder, names, read_file), step=None, folder=folder.name)
    if TRAINER_STATE in names:
        state = read_trainer_state(folder)
        contents = replace(contents, step=keys.as_step(state.get("global_step")))
    if weights_only:
        return keys.with_step_of_folder(contents)
    read_files: list[Decoded] = []

    def tree_in(name: str) -> Any:
        read_files.append(read_file(folder / name))
        return read_files[-1].tree

    extra = {Path(name).stem: tree_in(name) for name in filter(_OBJECT.fullmatch, names)}
    optimizers = {}
    optimizer_files = _numbered(_OPTIMIZER, names)
    for number, name in optimizer_files.items():
        key = str(number) if optimizer_files.keys() != {0} else ""
        state_dict = _optimizer_in(tree_in(name), folder / name)
        if is_optimizer(state_dict):
            optimizers[key] = state_dict
        else:  # A wrapper's own layout. A load looks for it under these keys.
            extra[key or "optimizer"] = state_dict
    contents = replace(
        contents,
        optimizers=optimizers,
        extra=extra,
        absent=_absent_files(names),
    )
    contents = _with_generators(contents, folder, names, tree_in)
    if unread := list(filter(_UNREAD.fullmatch, names)):
        contents = contents.with_note(
            f"Left out, as only its writer reads it: {join_first_few(unread)}."
        )
    placeholders = [name for file in read_files for name in file.placeholders]
    contents = replace(contents, placeholders=(*contents.placeholders, *placeholders))
    return keys.with_step_of_folder(contents)


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """Return a folder's trainer_state.json, which the Trainer writes last."""
    file = folder / TRAINER_STATE
    data = file.read_bytes() if fs.is_file(file) else b""
    if is_cut_off(TRAINER_STATE, data):
        raise DamageError(f"{folder} is half written: it has no whole {TRAINER_STATE}")
    try:
        state = json.loads(data)
    except ValueError as error:
        raise CheckpointError(f"{file} has been edited, and is no longer JSON: {error}") from None
    if not isinstance(state, dict):
        raise CheckpointError(f"{file} does not hold a Trainer's state")
    return state


def missing_files(folder: Path) -> list[str]:
    """Return the files that a folder lacks for a resume, but for those that not every run has."""
    names = fs.list_directory(folder)
    absent = _absent_files(names)
    is_trainers = absent.get("scheduler", "").endswith(".pt") or "scheduler.pt" in names
    kinds = ("optimizer", "scheduler") if is_trainers else ("optimizer",)
    missing = [absent[kind] for kind in kinds if kind in absent]
    if not _numbered(_RANDOM_STATES, names):
        missing.append("rng_state.pth" if is_trainers else "random_states_0.pkl")
    if is_trainers and TRAINER_STATE not in names:
        missing.append(TRAINER_STATE)
    return missing


def has_optimizer(folder: Path) -> bool:
    return any(map(_OPTIMIZER.fullmatch, fs.list_directory(folder)))


def _numbered(pattern: re.Pattern[str], names: list[str]) -> dict[int, str]:
    """Return the names that match, by their numbers and in that order."""
    matches = [match for match in map(pattern.fullmatch, names) if match]
    return dict(sorted((int(match["number"] or 0), match[0]) for match in matches))


def _read_models(folder: Path, names: list[str], read_file: Read) -> Decoded:
    paths = {number: folder / name for number, name in _numbered(_MODEL, names).items()}
    if first := model_folder.weights_in(folder):
        paths[0] = first
    if 0 not in paths:
        raise DamageError(f"{folder / MODEL_FILE} is missing, and no other file has the weights")
    models = {}
    for number, path in sorted(paths.items()):
        contents = read_file(path)
        if contents.is_tree:
            contents = replace(keys.split(contents.tree), placeholders=contents.placeholders)
        models[number] = contents
    if len(models) == 1:
        return models[0]
    return keys.as_several_models({number: model.state_dict() for number, model in models.items()})


def _optimizer_in(tree: Any, path: Path) -> Any:
    """Return the state_dict in an optimizer's file. DCP's folder has it under a key."""
    return tree["optimizer"] if path.is_dir() and "optimizer" in tree else tree


def _absent_files(names: list[str]) -> dict[str, str]:
    """Return, by the kind of object, the file that would hold the first one and is not there."""
    is_accelerates = any(
        name.startswith("random_states") or name == "optimizer.bin" for name in names
    )
    suffix = ".bin" if is_accelerates and TRAINER_STATE not in names else ".pt"
    usual = {
        "optimizer": f"optimizer{suffix}",
        "scheduler": f"scheduler{suffix}",
        "scaler": "scaler.pt",
    }
    stems = {re.sub(r"(_0)?(\..*)?$", "", name, count=1) for name in names}
    return {kind: file for kind, file in usual.items() if kind not in stems}


def _with_generators(
    contents: Decoded, folder: Path, names: list[str], tree_in: Callable[[str], Any]
) -> Decoded:
    """Add the global generators of the process that had this one's rank."""
    files = _numbered(_RANDOM_STATES, names)
    rank, _ = rank_and_world_size()
    if rank not in files:
        name = "rng_state.pth" if TRAINER_STATE in names else f"random_states_{rank}.pkl"
        return replace(contents, absent={**contents.absent, "generators": name})
    if len(files) > 1:
        contents = contents.with_note(f"Left out the generators of all ranks but rank {rank}.")
    return replace(contents, rng=random_states.of(tree_in(files[rank]), folder / files[rank]))
