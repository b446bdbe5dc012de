"""The records that make up a manifest, and their limits. docs/format.md describes each field.

The records that come by the hundred thousand are named tuples, which are cheap to make.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from mmweights.format import side_files

MANIFEST = "manifest.msgpack"
ALIGNMENT = 64  # Each extent starts at a multiple of this.
WINDOW = 4 << 20  # Each part of a file of this size has its own checksums.
DATA_FILE = re.compile(r"(model|optimizer|extra)-([0-9a-f]{8})-([a-z0-9]{1,32})\.bin")
SHAREABLE = re.compile(r".*-[0-9]+s[0-9]+\.bin")  # A data file that later checkpoints may have too.

MAX_MANIFEST_BYTES = 512 << 20
MAX_HEADER_BYTES = 4000
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 64
MAX_NESTING = 100
MAX_STEP = 2**63 - 1
OVERWRITE = "overwrite"  # As a header's origin: it may replace any earlier save of its step.

_DTYPES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    " float8_e8m0fnu float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2"
    " int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
# The bytes of one element, by the name of each dtype that a checkpoint can hold.
ITEM_SIZES = {name: size for size, names in _DTYPES_BY_SIZE.items() for name in names.split()}

Shape = tuple[int, ...]
Rollback = tuple[int, float]  # The step that a run went back to, and the time when it did.
Node = Any  # A value as the manifest holds it; see nodes.py.


class Extent(NamedTuple):
    """The bytes of one tensor, or of several that overlap, with a checksum for each piece."""

    offset: int
    size: int
    checksums: tuple[int, ...]


class Shard(NamedTuple):
    """A box of a tensor, and where its elements are. Most tensors are a single shard."""

    file: int  # A position among the manifest's files.
    offset: int  # In bytes.
    start: Shape  # The index in the tensor of the box's first element.
    shape: Shape
    strides: Shape  # In elements.


class TensorInfo(NamedTuple):
    """What the tensor table says of one tensor. Its number there is its row."""

    name: str
    dtype: str
    shape: Shape
    shards: tuple[Shard, ...]
    device: str = "cpu"
    device_index: int | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class File:
    """One data file of a checkpoint."""

    name: str
    size: int
    extents: tuple[Extent, ...]
    role: str = ""  # By default, the start of the name.
    alias: str = ""  # What other programs look for. It is stored as that, and has no padding.

    def __post_init__(self) -> None:
        object.__setattr__(self, "role", self.role or self.name.partition("-")[0])

    @property
    def stored(self) -> str:
        """The name that the file has in its directory."""
        return self.alias or self.name

    @property
    def is_side_file(self) -> bool:
        """Whether it may be edited or deleted with no harm to its checkpoint."""
        return self.role == "extra" and side_files.is_side_file(self.alias)

    def extent_at(self, offset: int) -> Extent:
        """Return the last extent that starts at or before an offset."""
        return self.extents[bisect_right(self._offsets, offset) - 1]

    @cached_property
    def _offsets(self) -> list[int]:
        return [extent.offset for extent in self.extents]


@dataclass(frozen=True)
class Header:
    """The small part of a manifest, which is enough to order and retire checkpoints."""

    id: str
    time: float
    step: int | None = None  # None for what `save` wrote.
    metric: float | None = None
    mode: str = "min"  # Whether the best metric is the lowest or the highest.
    model: int | None = None  # A checksum of the parameters' names and shapes.
    writer: tuple[str, int, int] | None = None  # The job, the rank and the call that saved it.
    cleared: bool = False  # No parameter had a gradient.
    finite: bool = True  # No NaN or infinity was found among the parameters.
    nan: bool = False  # A parameter that is trained holds NaN.
    milestone: bool = False
    rolling: bool = False  # A Checkpointer saved it of its own accord.
    resumable: bool | None = None  # It has an optimizer. Older checkpoints do not say.
    thinned: bool = False  # Its optimizer's state has been dropped since the save.
    keep_best: int | None = None  # As the save asked. Older checkpoints do not say.
    prefix: str = "step"  # Of its directory's name.
    rollbacks: tuple[Rollback, ...] = ()  # The run's last few.
    origin: str | None = None  # If it replaces a save of its step, that one's `first_id`.
    best_in_mirror: tuple[int, float] | None = None  # Its step and metric, if the disk lacked it.

    @property
    def first_id(self) -> str:
        """The same for a save of a step and for all those that were allowed to replace it."""
        return self.origin or self.id

    def is_dropped_by(self, rollback: Rollback) -> bool:
        step, time = rollback
        return (self.step or 0) > step and self.time <= time and rollback not in self.rollbacks

    def is_peer_of(self, other: Header) -> bool:
        """Return whether two ranks of one job saved these, each by itself."""
        if not (self.writer and other.writer):
            return False
        job, rank, _ = self.writer
        other_job, other_rank, _ = other.writer
        return job == other_job and rank != other_rank


SECTIONS = (
    "weights",
    "metadata",
    "optimizers",
    "objects",
    "extra",
    "rng",
    "gradients",
    "buffers",
    "info",
)
PREFIXES = ("step", "checkpoint")  # Of a checkpoint's directory. The second is the Trainer's.


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds, in whatever format it came.

    In a manifest the values are nodes. Decoded, they are as torch has them: `metadata` is a
    state_dict's `_metadata`, each optimizer is its state_dict, and the objects are in `extra`.
    """

    weights: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)  # A lone one has the empty name.
    objects: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    rng: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)  # None stands for zeros.
    buffers: dict[str, Any] = field(default_factory=dict)  # Those that are not persistent.
    info: dict[str, Any] = field(default_factory=dict)  # It is shown, and never restored.
    parts: list[str] = field(default_factory=list)  # The models' names, if there are several.
    step: int | None = None
    converted: bool = False
    labels: dict[str, str] = field(default_factory=dict)  # A safetensors file's own metadata.
    pretrained: Pretrained | None = None
    world: int = 1
    ranks: tuple[RankContents, ...] = ()
    is_tree: bool = False  # Then `tree` is all that there is: what `save` or torch.save was given.
    tree: Any = None

    @property
    def is_pipeline(self) -> bool:
        """Whether some rank lacked weights that another had, as the stages of a pipeline do."""
        return any(rank.absent.get("weights") for rank in self.ranks)

    @property
    def sections(self) -> dict[str, dict[str, Any]]:
        """The fields that map names to values, by their own names."""
        return {name: getattr(self, name) for name in SECTIONS}


class Pretrained(NamedTuple):
    """What makes a model folder of the weights, for transformers or PEFT."""

    files: dict[str, str]  # The configs, by file name.
    adapter: dict[str, str] | None = None  # PEFT's name for each of its weights, and the model's.
    base_left_out: bool = False  # The checkpoint has no frozen parameters.


class RankContents(NamedTuple):
    """What one rank has in place of the common sections, and the names in them that it lacks."""

    rank: int
    own: dict[str, dict[str, Any]]
    absent: dict[str, list[str]]


@dataclass(frozen=True)
class Manifest:
    """All that a checkpoint says of itself: where its tensors lie, and what they mean."""

    header: Header
    files: tuple[File, ...]
    tensors: tuple[TensorInfo, ...]
    ties: list[list[str]]
    contents: Contents
    window: int = WINDOW
    version: int | None = None  # That of the bytes it was read from.

    @property
    def aliases(self) -> dict[str, str]:
        """The name of each file that is stored under another, by that other."""
        return {file.alias: file.name for file in self.files if file.alias}

    @property
    def vital_files(self) -> list[File]:
        """The files without which the checkpoint is damaged."""
        return [file for file in self.files if not file.is_side_file]

    @property
    def size(self) -> int:
        """The bytes in all data files."""
        return sum(file.size for file in self.files)


def span(shape: Shape, strides: Shape) -> int:
    """Return how many elements a box that is not empty reaches over, gaps included."""
    total = 1
    for size, stride in zip(shape, strides):
        total += (size - 1) * stride
    return total


def pieces(offset: int, size: int, window: int) -> list[tuple[int, int]]:
    """Cut a range of a file at each multiple of the window size. Return (start, end) pairs."""
    end = offset + size
    next_window = offset - offset % window + window
    if end <= next_window:
        return [(offset, end)] if size else []
    return list(pairwise([offset, *range(next_window, end, window), end]))
