"""Choose the weights that go into safetensors files, which make a checkpoint a model folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mmweights.errors import CheckpointError, join_first_few
from mmweights.format import nodes, safetensors
from mmweights.format.records import Contents, TensorInfo
from mmweights.ranks import shards
from mmweights.tensors import layout
from mmweights.tensors.table import Table


@dataclass(frozen=True)
class ModelFolder:
    """The part of a checkpoint that other programs read. By default there is none."""

    tensors: dict[int, TensorInfo] = field(default_factory=dict)  # By row, as they are named there.
    ties: dict[str, str] = field(default_factory=dict)  # For each name left out, the name kept.
    file_name: str = safetensors.MODEL_FILE  # Several files are named as its shards.
    added: Mapping[str, bytes | Path] = field(default_factory=dict)  # Other files, by name.

    def header(self, rows: Iterable[int]) -> bytes:
        """Return the header of a safetensors file that has these rows, in this order."""
        return safetensors.build_header(self._infos(rows), self.ties)

    def file_names(self, count: int) -> list[str]:
        """Return the names that transformers expects for this many safetensors files."""
        return [self.file_name] if count == 1 else safetensors.shard_names(self.file_name, count)

    def other_files(self, rows_by_file: Mapping[str, list[int]]) -> dict[str, bytes | Path]:
        """Return the files that hold no weights: the added ones, and an index if one is needed."""
        files = dict(self.added)
        if len(rows_by_file) > 1:
            by_file = {name: self._infos(rows) for name, rows in rows_by_file.items()}
            files[self.file_name + safetensors.INDEX_SUFFIX] = safetensors.build_index(by_file)
        return files

    def _infos(self, rows: Iterable[int]) -> list[TensorInfo]:
        return [self.tensors[row] for row in rows]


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
    _check_in_one_piece(tensors, table)
    table.row_major.update(tensors)
    if adapter_names:
        # PEFT reads only one file, so nothing may set some of these rows apart from the others.
        table.late.difference_update(tensors)
        for row in tensors:
            table.change(row, steady=None)
    configs = contents.pretrained.files if contents.pretrained else {}
    added = {name: text.encode() for name, text in configs.items()}
    file_name = safetensors.ADAPTER_FILE if adapter_names else safetensors.MODEL_FILE
    return ModelFolder(tensors, ties, file_name, added)


def _choose_weights(
    names: Mapping[str, str], contents: Contents, table: Table
) -> tuple[dict[int, TensorInfo], dict[str, str]]:
    """Return the folder's tensors and ties. `names` maps the folder's names to the model's."""
    tensors: dict[int, TensorInfo] = {}
    ties = {}
    not_dense = []
    for name, name_in_model in names.items():
        row = nodes.tensor_row(contents.weights[name_in_model])
        if row is None:
            if not name_in_model.endswith("_extra_state"):  # That stays in the manifest.
                not_dense.append(name_in_model)
        elif row in tensors:
            ties[name] = tensors[row].name
        else:
            tensors[row] = table.entries[row].info._replace(name=name)
    by_name = {info.name: info for info in tensors.values()}
    if reason := safetensors.why_refused(by_name | dict.fromkeys(not_dense)):
        raise refusal(reason, "FILE.pt")
    return tensors, ties


def _check_in_one_piece(tensors: dict[int, TensorInfo], table: Table) -> None:
    """Raise unless each of these tensors is whole on this rank, and has its memory to itself.

    Only a save needs that. `convert` joins shards, and separates tensors that overlap.
    """
    sharded = [info.name for row, info in tensors.items() if shards.is_sharded(table.wholes[row])]
    if sharded:
        raise refusal(f"several ranks hold shards of {join_first_few(sharded)}")
    for rows in layout.overlaps(table.parts):
        if any(row in tensors for row in rows):
            raise refusal(f"{join_first_few(table.names(row)[0] for row in rows)} overlap in part")
