"""Choose the weights that go into safetensors files, which make a checkpoint a model folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import safetensors
from mmweights.format.records import Contents, TensorInfo
from mmweights.format.values import tensor_row
from mmweights.ranks import shards
from mmweights.tensors import layout
from mmweights.tensors.table import Table


@dataclass(frozen=True)
class ModelFolder:
    """The part of a checkpoint that other programs read. By default there is none."""

    tensors: dict[int, TensorInfo] = field(default_factory=dict)  # By row, as they are named there.
    ties: dict[str, str] = field(default_factory=dict)  # For each name left out, the name kept.
    stem: str = "model"  # Of the safetensors files' names.
    added: Mapping[str, bytes | Path] = field(default_factory=dict)  # Other files, by name.

    def header(self, rows: Iterable[int]) -> bytes:
        """Return the header of a safetensors file that has these rows, in this order."""
        infos = [self.tensors[row] for row in rows]
        return safetensors.build([(info.name, info.dtype, info.shape) for info in infos], self.ties)

    def file_names(self, count: int) -> list[str]:
        """Return the names that transformers expects for this many safetensors files."""
        if count == 1:
            return [f"{self.stem}.safetensors"]
        return [safetensors.shard_name(self.stem, number, count) for number in range(1, count + 1)]

    def other_files(self, rows_by_file: Mapping[str, list[int]]) -> dict[str, bytes | Path]:
        """Return the files that hold no weights: the added ones, and an index if one is needed."""
        files = dict(self.added)
        if len(rows_by_file) > 1:
            file_of_weight = {}
            for file_name, rows in rows_by_file.items():
                for row in rows:
                    file_of_weight[self.tensors[row].name] = file_name
            size = sum(info.nbytes for info in self.tensors.values())
            files[f"{self.stem}.safetensors.index.json"] = safetensors.index(file_of_weight, size)
        return files


def refusal(reason: str, target: str = "FOLDER --pretrained") -> CheckpointError:
    """Return the error for a state that cannot be a model folder, with the way round it."""
    return CheckpointError(
        f"cannot save with safetensors=True: {reason}. Save without it, and then run: "
        f"mmweights convert RUN {target}"
    )


def plan(contents: Contents, table: Table) -> ModelFolder:
    """Return the model folder for a save, and mark in the table how its rows must be stored."""
    adapter_names = contents.pretrained.adapter if contents.pretrained else None
    names = adapter_names or {name: name for name in contents.weights}
    tensors, ties = _choose_weights(names, contents, table)
    _check_storable(tensors, table)
    table.row_major.update(tensors)
    if adapter_names:
        # PEFT reads only one file, so nothing may set some of these rows apart from the others.
        table.late.difference_update(tensors)
        for row in tensors:
            table.change(row, steady=None)
    configs = contents.pretrained.files if contents.pretrained else {}
    added = {name: text.encode() for name, text in configs.items()}
    return ModelFolder(tensors, ties, "adapter_model" if adapter_names else "model", added)


def _choose_weights(
    names: Mapping[str, str], contents: Contents, table: Table
) -> tuple[dict[int, TensorInfo], dict[str, str]]:
    """Return the folder's tensors and ties. `names` maps the folder's names to the model's."""
    tensors: dict[int, TensorInfo] = {}
    ties = {}
    for name, name_in_model in names.items():
        row = tensor_row(contents.weights[name_in_model])
        if row is None:
            if not name_in_model.endswith("_extra_state"):  # That stays in the manifest.
                raise refusal(f"{name_in_model} is not a dense tensor", "FILE.pt")
        elif row in tensors:
            ties[name] = tensors[row].name
        else:
            tensors[row] = table.entries[row].info._replace(name=name)
    return tensors, ties


def _check_storable(tensors: dict[int, TensorInfo], table: Table) -> None:
    """Raise unless one rank can write each of these tensors into a safetensors file."""
    sharded = [info.name for row, info in tensors.items() if shards.is_sharded(table.wholes[row])]
    if sharded:
        raise refusal(f"several ranks hold shards of {join_first_few(sharded)}")
    unusual = [info.name for info in tensors.values() if info.dtype not in safetensors.CODES]
    if unusual:
        raise refusal(f"that format lacks the dtype of {join_first_few(unusual)}", "FILE.pt")
    for rows in layout.overlaps(table.parts):
        if any(row in tensors for row in rows):
            raise refusal(f"{join_first_few(table.names(row)[0] for row in rows)} overlap in part")
