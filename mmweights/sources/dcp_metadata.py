"""Read what a folder of torch.distributed.checkpoint (DCP) says of its values. No pickle is run.

DCP flattens a nested dict to dotted keys. `.metadata` is a pickle that has each key's path in that
dict, its tensor's chunks, and the range of a file that holds each chunk or each other value.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmweights.errors import CheckpointError, DamageError
from mmweights.format import validate
from mmweights.format.records import Shape
from mmweights.ranks.job import rank_and_world_size
from mmweights.sources.index import stays_inside
from mmweights.sources.pickles import Describer
from mmweights.store import fs
from mmweights.tensors import layout

METADATA = ".metadata"
OF_ONE_RANK = re.compile(r"__([0-9]+)\.metadata")  # Each rank writes one if they did not talk.


class Location(NamedTuple):
    """The range of a file that holds a chunk, or a value that is no tensor."""

    file: str
    offset: int
    size: int
    transforms: tuple[str, ...]  # Such as a compression.


@dataclass
class Item:
    """One key's value. One that is no tensor has no dtype, and a single chunk that starts at ()."""

    path: tuple[str | int, ...]  # A number is a position in a list.
    dtype: torch.dtype | None = None
    shape: Shape = ()
    chunks: dict[Shape, tuple[Shape, Location]] = field(default_factory=dict)  # By their starts.


def read(folder: Path) -> dict[str, Item]:
    """Return the items by key. Where several ranks have one chunk, this rank's own counts."""
    items: dict[str, Item] = {}
    for file in _metadata_files(folder):
        try:
            with open(file, "rb") as stream:
                _add_items(Describer(stream).load().state, items)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A pickle that is cut short raises nearly anything.
            raise DamageError(
                f"cannot read {file}: it is damaged, or not from torch.distributed.checkpoint "
                f"({type(error).__name__}: {str(error)[:200]})"
            ) from None
    return items


def _metadata_files(folder: Path) -> list[Path]:
    names = fs.list_directory(folder)
    if METADATA in names:
        return [folder / METADATA]
    ranks = {int(match[1]) for match in map(OF_ONE_RANK.fullmatch, names) if match}
    if not ranks:
        raise CheckpointError(
            f"{folder / METADATA} is missing. Its name begins with a dot, so `cp *` leaves it out; "
            "or the save did not finish."
        )
    writers = {int(match[1]) for name in names if (match := re.match(r"__([0-9]+)_", name))}
    if absent := sorted(writers - ranks):
        raise CheckpointError(f"{folder}/__{absent[0]}{METADATA} is missing")
    own_rank, _ = rank_and_world_size()
    in_order = sorted(ranks, key=lambda rank: (rank != own_rank, rank))
    return [folder / f"__{rank}{METADATA}" for rank in in_order]


def _add_items(metadata: dict[str, Any], items: dict[str, Item]) -> None:
    locations = {}
    for index, info in metadata["storage_data"].items():
        start = _shape(index.state.get("offset"))
        locations[index.state["fqn"], start] = _location(info.state)
    paths = metadata.get("planner_data") or {}
    for key, described in metadata["state_dict_metadata"].items():
        item = items.setdefault(validate.text(key, "a key"), Item(_path(paths.get(key, (key,)))))
        if described.name.endswith("BytesStorageMetadata"):
            item.chunks.setdefault((), ((), locations[key, ()]))
            continue
        item.dtype = _dtype(described.state["properties"].state)
        item.shape = _shape(described.state["size"])
        for chunk in described.state["chunks"]:
            start = _shape(chunk.state["offsets"])
            shape = _shape(chunk.state["sizes"])
            if 0 not in shape:
                item.chunks.setdefault(start, (shape, locations[key, start]))


def _shape(described: Any) -> Shape:
    """Return the sizes of a torch.Size that a pickle describes. None has none."""
    sizes = getattr(described, "args", [described])[0]
    return validate.sizes(tuple(sizes or ()), "a shape")


def _dtype(properties: Any) -> torch.dtype:
    described = properties["dtype"] if type(properties) is dict else properties[0]
    return layout.DTYPES[described.name.removeprefix("torch.")]


def _path(path: Any) -> tuple[str | int, ...]:
    if not path or not all(type(part) in (str, int) for part in path):
        raise ValueError(f"expected a path of keys; found {path!r}")
    return tuple(path)


def _location(fields: dict[str, Any]) -> Location:
    file = fields["relative_path"]
    if not stays_inside(file):
        raise ValueError(f"expected a file inside the folder; found {file!r}")
    offset, size = validate.sizes((fields["offset"], fields["length"]), file)
    return Location(file, offset, size, tuple(fields.get("transform_descriptors") or ()))
