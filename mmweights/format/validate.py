"""Turn untrusted manifest fields into records, or raise ValueError.

Whatever passes can be mapped and indexed with no further bounds checks. In each function, `what`
or `name` says what is being checked, for the message.
"""

import re
import reprlib
from math import isnan, prod
from typing import Any, NamedTuple

from mmweights.format import records
from mmweights.format.records import (
    ITEM_SIZES,
    Contents,
    Extent,
    File,
    Header,
    Manifest,
    Pretrained,
    RankContents,
    Shape,
    Shard,
    TensorInfo,
)

_LARGEST = 2**63 - 1
_ONLY_INTEGERS = {int}
# One part of a relative path: not hidden, and with no drive or folder of Windows in it.
_PATH_PART = re.compile(r"[^.\\:\0][^\\:\0]{0,200}")


def _wrong(what: str, expected: str, found: Any) -> ValueError:
    return ValueError(f"{what}: expected {expected}, found {reprlib.repr(found)}")


def integer(value: Any, what: str, least: int = 0, most: int = _LARGEST) -> int:
    """Return a value if it is an integer within bounds."""
    if type(value) is not int or not least <= value <= most:
        raise _wrong(what, f"an integer from {least} to {most}", value)
    return value


def text(value: Any, what: str) -> str:
    """Return a value if it is a string."""
    if type(value) is not str:
        raise _wrong(what, "a string", value)
    return value


def array(value: Any, what: str, most: int = _LARGEST) -> tuple[Any, ...]:
    """Return a value if it is an array of at most so many items."""
    if type(value) is not tuple or len(value) > most:
        raise _wrong(what, f"an array of at most {most}" if most < _LARGEST else "an array", value)
    return value


def mapping(value: Any, what: str) -> dict[str, Any]:
    """Return a value if it is a map with string keys."""
    if type(value) is not dict or not set(map(type, value)) <= {str}:
        raise _wrong(what, "a map with string keys", value)
    return value


def sizes(value: Any, what: str) -> Shape:
    """Return a value if it could be a tensor's shape or strides."""
    checked = array(value, what, records.MAX_DIMENSIONS)
    for size in checked:
        if type(size) is not int or not 0 <= size <= _LARGEST:
            raise _wrong(what, "sizes that are not negative", value)
    return checked


def _texts(value: Any, what: str) -> list[str]:
    return [text(item, what) for item in array(value, what)]


def header(fields: dict[str, Any]) -> Header:
    """Return the header with these fields. Those that older checkpoints lack get defaults."""
    if not re.fullmatch("[0-9a-f]{8}", text(fields["id"], "id")):
        raise _wrong("id", "8 hexadecimal digits", fields["id"])
    metric = fields.get("metric")
    if metric is not None and type(metric) is not float:
        raise _wrong("metric", "a float", metric)
    resumable = fields.get("resumable")
    origin = fields.get("origin")
    rollbacks = array(fields.get("rollbacks", ()), "rollbacks")
    return Header(
        id=fields["id"],
        time=_time(fields["time"], "time"),
        step=_integer_or_none(fields, "step"),
        metric=metric,
        mode=_one_of(fields, "mode", ("min", "max")),
        model=_integer_or_none(fields, "model", 2**64 - 1),
        writer=_writer(fields.get("writer")),
        cleared=fields.get("cleared") is True,
        finite=fields.get("finite") is not False,
        nan=fields.get("nan") is True,
        milestone=fields.get("milestone") is True,
        rolling=fields.get("rolling") is True,
        resumable=None if resumable is None else resumable is True,
        thinned=fields.get("thinned") is True,
        keep_best=_integer_or_none(fields, "keep_best"),
        # This becomes part of a path when the checkpoint is downloaded.
        prefix=_one_of(fields, "prefix", records.PREFIXES),
        rollbacks=tuple(map(_rollback, rollbacks)),
        origin=None if origin is None else text(origin, "origin")[:16],
        best_in_mirror=_best_in_mirror(fields.get("best_in_mirror")),
    )


def _best_in_mirror(value: Any) -> tuple[int, float] | None:
    if value is None:
        return None
    step, metric = value
    if type(metric) is not float:
        raise _wrong("best_in_mirror", "a step and a float", value)
    return integer(step, "best_in_mirror"), metric


def _time(value: Any, name: str) -> float:
    if type(value) is not float or isnan(value) or not 0 <= value < 1e11:
        raise _wrong(name, "seconds since 1970", value)
    return value


def _rollback(value: Any) -> records.Rollback:
    step, time = value
    return integer(step, "rollbacks"), _time(time, "rollbacks")


def _integer_or_none(fields: dict[str, Any], key: str, most: int = _LARGEST) -> int | None:
    return None if fields.get(key) is None else integer(fields[key], key, most=most)


def _one_of(fields: dict[str, Any], key: str, choices: tuple[str, ...]) -> str:
    """Return a field if it is one of some strings. The first of them is the default."""
    choice: str = fields.get(key, choices[0])
    if choice not in choices:
        raise _wrong(key, " or ".join(map(repr, choices)), choice)
    return choice


def _writer(value: Any) -> tuple[str, int, int] | None:
    if value is None:
        return None
    job, rank, call = array(value, "writer")[:3]
    return text(job, "job"), integer(rank, "rank"), integer(call, "call")


def manifest(head: Header, body: Any) -> Manifest:
    """Return the manifest with this header and the fields of this body."""
    mapping(body, "the body")
    window = integer(body["window"], "window", least=1 << 16, most=1 << 24)
    if window.bit_count() != 1:
        raise _wrong("window", "a power of two", window)
    files = tuple(_file(fields, window) for fields in array(body["files"], "files"))
    names = {file.name for file in files}
    stored_names = {file.stored for file in files}
    if not len(names) == len(stored_names) == len(files):
        raise ValueError("a file is listed twice")
    rows = array(body["tensors"], "tensors", records.MAX_TENSORS)
    known_boxes = _KnownBoxes()
    tensors = tuple([_tensor(row, files, known_boxes) for row in rows])
    ties = [_texts(tie, "a tie") for tie in array(body["ties"], "ties")]
    return Manifest(head, files, tensors, ties, _contents(body["state"], head), window)


def _file(fields: Any, window: int) -> File:
    name = text(mapping(fields, "a file")["name"], "a file name")
    if not records.DATA_FILE.fullmatch(name):
        raise _wrong("a file name", "ROLE-ID-PART.bin", name)
    size = integer(fields["size"], f"size of {name}")
    alias = text(fields.get("alias", ""), "an alias")
    if alias and not is_alias(alias):
        raise _wrong("an alias", "a file within the checkpoint", alias)
    alignment = 1 if alias else records.ALIGNMENT
    extents = _extents(fields["extents"], f"an extent of {name}", alignment, window)
    end = extents[-1].offset + extents[-1].size if extents else 0
    if end != size or not extents:
        raise _wrong(f"size of {name}", f"{end}, the end of its last extent", size)
    return File(name, size, extents, alias=alias)


def _extents(rows: Any, what: str, alignment: int, window: int) -> tuple[Extent, ...]:
    """Return a file's extents, if they lie end to end.

    That rules out both overlaps and bytes that nothing accounts for.
    """
    extents = []
    end = 0
    for row in array(rows, what):
        if type(row) is not tuple:
            raise _wrong(what, "an array", row)
        offset, size, checksums = row[:3]
        padding = -end % alignment
        if type(offset) is not int or offset != end + padding:
            raise _wrong(what, f"offset {end + padding}", offset)
        if type(size) is not int or size < 1:
            raise _wrong(what, "a size above 0", size)
        end = offset + size
        window_count = (end - 1) // window - offset // window + 1
        if (
            type(checksums) is not tuple
            or len(checksums) != window_count
            or set(map(type, checksums)) != _ONLY_INTEGERS
        ):
            raise _wrong(what, f"{window_count} checksums", checksums)
        extents.append(Extent(offset, size, checksums))
    return tuple(extents)


def is_alias(name: str) -> bool:
    """Return whether a name stays within its folder on any system, and is none of ours."""
    parts = name.split("/")
    is_ours = parts[0] == records.MANIFEST or records.DATA_FILE.fullmatch(parts[0])
    return not is_ours and all(map(_PATH_PART.fullmatch, parts))


class _Box(NamedTuple):
    """A shard's checked geometry, with the shape of its tensor."""

    tensor_shape: Shape
    start: Shape
    shape: Shape
    strides: Shape
    elements: int  # That it reaches over or holds, whichever is more.
    is_whole: bool


_KnownBoxes = dict[tuple[Any, ...], _Box]  # By their first four fields. Many tensors are alike.


def _box(name: str, tensor_shape: Any, start: Any, shape: Any, strides: Any) -> _Box:
    dimensions = {len(sizes(each, name)) for each in (tensor_shape, start, shape, strides)}
    if len(dimensions) > 1 or 0 in shape:
        raise _wrong(name, f"an aligned shard of shape {tensor_shape}", (start, shape, strides))
    # The count matters too: with zero strides a few bytes could claim any amount of memory.
    elements = max(records.span(shape, strides), prod(shape))
    is_whole = shape == tensor_shape and not any(start)
    return _Box(tensor_shape, start, shape, strides, elements, is_whole)


def _tensor(fields: Any, files: tuple[File, ...], known_boxes: _KnownBoxes) -> TensorInfo:
    """Return one row of the tensor table.

    This and `_shard` run for each tensor of each load, so they make their own checks of types.
    """
    if type(fields) is not dict:
        raise _wrong("a tensor", "a map", fields)
    name = fields["name"]
    dtype = fields["dtype"]
    shape = fields["shape"]
    if type(name) is not str:
        raise _wrong("a tensor's name", "a string", name)
    if type(dtype) is not str or dtype not in ITEM_SIZES:
        raise _wrong(name, "a known dtype", dtype)
    if type(fields["shards"]) is not tuple:
        raise _wrong(name, "an array", fields["shards"])
    shards = []
    for row in fields["shards"]:
        shard, box = _shard(row, name, shape, ITEM_SIZES[dtype], files, known_boxes)
        shards.append(shard)
        shape = box.tensor_shape  # This one was checked. An equal one could hold floats.
    if len(shards) != 1 or not box.is_whole:
        _check_cover(name, sizes(shape, name), shards, files)
    if "device" not in fields:
        return TensorInfo(name, dtype, shape, tuple(shards))
    device_index = fields.get("device_index")
    if device_index is not None:
        integer(device_index, name, most=127)
    return TensorInfo(name, dtype, shape, tuple(shards), text(fields["device"], name), device_index)


def _shard(
    row: Any,
    name: str,
    tensor_shape: Any,
    item_size: int,
    files: tuple[File, ...],
    known_boxes: _KnownBoxes,
) -> tuple[Shard, _Box]:
    """Return a shard and its geometry, if it lies within one extent of a file."""
    if type(row) is not tuple:
        raise _wrong(name, "an array", row)
    index, offset, start, shape, strides = row[:5]
    geometry = tensor_shape, start, shape, strides
    box = known_boxes.get(geometry)
    if box is None:
        box = known_boxes[geometry] = _box(name, *geometry)
    if type(index) is not int or not 0 <= index < len(files):
        raise _wrong(name, f"an integer from 0 to {len(files) - 1}", index)
    if type(offset) is not int or offset < 0 or offset % item_size:
        raise _wrong(name, f"an aligned shard of shape {box.tensor_shape}", row)
    extent = files[index].extent_at(offset)
    if offset + box.elements * item_size > extent.offset + extent.size:
        raise _wrong(name, f"a shard within one extent of {files[index].name}", row)
    return Shard(index, offset, box.start, box.shape, box.strides), box


def _check_cover(name: str, shape: Shape, shards: list[Shard], files: tuple[File, ...]) -> None:
    """Raise unless the shards hold each element of a tensor once, in extents of their own."""
    if 0 in shape:
        if shards or prod(size for size in shape if size) > _LARGEST // 16:
            raise _wrong(name, "an empty tensor of a possible shape", shape)
        return
    if not is_grid(shape, [(shard.start, shard.shape) for shard in shards]):
        raise ValueError(f"{name}: its shards do not cover shape {shape} exactly once")
    extents = {(shard.file, files[shard.file].extent_at(shard.offset).offset) for shard in shards}
    if len(extents) != len(shards):
        raise ValueError(f"{name}: two of its shards are in the same extent")


def is_grid(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Return whether (start, shape) boxes are the cells of a grid over the whole of `shape`."""
    cell_count = 1
    for dim, size in enumerate(shape):
        intervals = sorted({(start[dim], box_shape[dim]) for start, box_shape in boxes})
        end = 0
        for first, length in intervals:
            if first != end:
                return False
            end += length
        if end != size:
            return False
        cell_count *= len(intervals)
    return cell_count == len(boxes) == len({start for start, _ in boxes})


def _contents(state: Any, head: Header) -> Contents:
    """Return the contents, with their frame checked. The values are checked as they are decoded."""
    mapping(state, "state")
    if head.step is None:
        return Contents(is_tree=True, tree=state["tree"])
    return Contents(
        **_sections(state),
        parts=_texts(state.get("parts", ()), "parts"),
        step=head.step,
        converted=state.get("converted") is True,
        pretrained=_pretrained(state["pretrained"]) if "pretrained" in state else None,
        world=integer(state.get("world", 1), "world", least=1),
        ranks=tuple(map(_rank, array(state.get("ranks", ()), "ranks"))),
    )


def _pretrained(fields: Any) -> Pretrained:
    def texts_by_key(value: Any) -> dict[str, str]:
        return {key: text(item, key) for key, item in mapping(value, "pretrained").items()}

    files = texts_by_key(mapping(fields, "pretrained")["files"])
    if not all(is_alias(name) and "/" not in name and name.endswith(".json") for name in files):
        raise _wrong("pretrained", "the names of configs", list(files))
    adapter = fields.get("adapter")
    if adapter:
        adapter = texts_by_key(adapter)
    return Pretrained(files, adapter, base_left_out=fields.get("base_left_out") is True)


def _rank(fields: Any) -> RankContents:
    listed = mapping(mapping(fields, "a rank").get("absent", {}), "absent")
    absent = {section: _texts(listed.get(section, ()), "absent") for section in records.SECTIONS}
    return RankContents(integer(fields["rank"], "rank"), _sections(fields), absent)


def _sections(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the sections by name, if each record in them has a class and a state."""
    sections = {name: mapping(fields.get(name, {}), name) for name in records.SECTIONS}
    for name in ("optimizers", "objects"):
        for key, record in sections[name].items():
            text(mapping(record, key)["class"], key)
            if "state" not in record:
                raise KeyError("state")
    return sections
