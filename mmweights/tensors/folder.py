"""Which weights go into safetensors files, so that a checkpoint is also a model's folder."""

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
    tensors: dict[int, TensorInfo] = field(default_factory=dict)  # By row, as they are named there.
    ties: dict[str, str] = field(default_factory=dict)
    stem: str = "model"
    added: Mapping[str, bytes | Path] = field(default_factory=dict)  # Other files, by name.

    def header(self, rows: Iterable[int]) -> bytes:
        return safetensors.build((self.tensors[row][:3] for row in rows), self.ties)


def refusal(reason: str, target: str = "FOLDER --pretrained") -> CheckpointError:
    return CheckpointError(
        f"cannot save with safetensors=True: {reason}. Save without it, and then run: "
        f"mmweights convert RUN {target}"
    )


def plan(contents: Contents, table: Table) -> ModelFolder:
    """Also marks the rows that are to be stored in row-major order."""
    adapter = contents.pretrained and contents.pretrained.adapter
    names = adapter or {name: name for name in contents.weights}
    tensors: dict[int, TensorInfo] = {}
    ties = {}
    for name, own in names.items():
        if (row := tensor_row(contents.weights[own])) is None:
            if not own.endswith("_extra_state"):  # That stays in the manifest.
                raise refusal(f"{own} is not a dense tensor", "FILE.pt")
        elif row in tensors:
            ties[name] = tensors[row].name
        else:
            tensors[row] = table.entries[row].info._replace(name=name)
    if spread := [t.name for row, t in tensors.items() if shards.is_sharded(table.wholes[row])]:
        raise refusal(f"several ranks hold shards of {join_first_few(spread)}")
    if unusual := [t.name for t in tensors.values() if t.dtype not in safetensors.CODES]:
        raise refusal(f"that format lacks the dtype of {join_first_few(unusual)}", "FILE.pt")
    for group in layout.overlaps(table.parts):
        if not tensors.keys().isdisjoint(group):
            raise refusal(f"{join_first_few(table.names(row)[0] for row in group)} overlap in part")
    table.row_major.update(tensors)
    if adapter:  # PEFT reads only one file.
        table.late.difference_update(tensors)
        for row in tensors:
            table.change(row, steady=None)
    files = contents.pretrained.files if contents.pretrained else {}
    added = {name: text.encode() for name, text in files.items()}
    return ModelFolder(tensors, ties, "adapter_model" if adapter else "model", added)
