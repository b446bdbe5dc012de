"""Turn untrusted manifest fields into records, or raise ValueError.

Whatever passes can be mapped and indexed with no further bounds checks.
"""

import re
import reprlib
from math import isnan, prod
from typing import Any, NamedTuple

from mmweights.format import records as r
from mmweights.format.records import Contents, File, Header, Manifest, Shape, Shard, TensorInfo

_LARGEST = 2**63 - 1
_INTEGER = {int}


def _wrong(what: str, expected: str, found: Any) -> ValueError:
    return ValueError(f"{what}: expected {expected}, found {reprlib.repr(found)}")


def integer(value: Any, what: str, least: int = 0, most: int = _LARGEST) -> int:
    if type(value) is not int or not least <= value <= most:
        raise _wrong(what, f"an integer from {least} to {most}", value)
    return value


def text(value: Any, what: str) -> str:
    if type(value) is not str:
        raise _wrong(what, "a string", value)
    return value


def array(value: Any, what: str, most: int = _LARGEST) -> tuple[Any, ...]:
    if type(value) is not tuple or len(value) > most:
        raise _wrong(what, f"an array of at most {most}" if most < _LARGEST else "an array", value)
    return value


def mapping(value: Any, what: str) -> dict[str, Any]:
    if type(value) is not dict or not set(map(type, value)) <= {str}:
        raise _wrong(what, "a map with string keys", value)
    return value


def sizes(value: Any, what: str) -> Shape:
    for size in array(value, what, r.MAX_DIMENSIONS):
        if type(size) is not int or not 0 <= size <= _LARGEST:
            raise _wrong(what, "sizes that are not negative", value)
    return value  # type: ignore[no-any-return]


def header(fields: dict[str, Any]) -> Header:
    if not re.fullmatch("[0-9a-f]{8}", text(fields["id"], "id")):
        raise _wrong("id", "8 hexadecimal digits", fields["id"])
    time, metric = fields["time"], fields.get("metric")
    mode, writer = fields.get("mode", "min"), fields.get("writer")
    if type(time) is not float or isnan(time) or not 0 <= time < 1e11:
        raise _wrong("time", "seconds since 1970", time)
    if metric is not None and type(metric) is not float:
        raise _wrong("metric", "a float", metric)
    if mode not in ("min", "max"):
        raise _wrong("mode", "'min' or 'max'", mode)
    if writer is not None:
        job, rank, call = array(writer, "writer")[:3]
        writer = (text(job, "job"), integer(rank, "rank"), integer(call, "call"))
    prefix, resumable = fields.get("prefix", "step"), fields.get("resumable")
    if prefix not in r.PREFIXES:  # It becomes part of a path when the checkpoint is downloaded.
        raise _wrong("prefix", "'step' or 'checkpoint'", prefix)
    pairs = array(fields.get("rollbacks", ()), "rollbacks")
    return Header(
        id=fields["id"],
        time=time,
        step=_integer_or_none(fields, "step"),
        metric=metric,
        mode=mode,
        model=_integer_or_none(fields, "model", 2**64 - 1),
        writer=writer,
        cleared=fields.get("cleared") is True,
        finite=fields.get("finite") is not False,
        nan=fields.get("nan") is True,
        milestone=fields.get("milestone") is True,
        rolling=fields.get("rolling") is True,
        resumable=None if resumable is None else resumable is True,
        keep_best=_integer_or_none(fields, "keep_best"),
        prefix=prefix,
        rollbacks=tuple((integer(back, "rollbacks"), float(when)) for back, when in pairs),
    )


def _integer_or_none(fields: dict[str, Any], key: str, most: int = _LARGEST) -> int | None:
    return None if fields.get(key) is None else integer(fields[key], key, most=most)


def manifest(head: Header, body: Any) -> Manifest:
    mapping(body, "the body")
    window = integer(body["window"], "window", least=1 << 16, most=1 << 24)
    if window & (window - 1):
        raise _wrong("window", "a power of two", window)
    files = tuple(_file(f, window) for f in array(body["files"], "files"))
    if not len({f.name for f in files}) == len({f.stored for f in files}) == len(files):
        raise ValueError("a file is listed twice")
    rows, boxes = array(body["tensors"], "tensors", r.MAX_TENSORS), _Boxes()
    tensors = tuple([_tensor(row, files, boxes) for row in rows])
    ties = [[text(n, "a tie") for n in array(tie, "a tie")] for tie in array(body["ties"], "ties")]
    return Manifest(head, files, tensors, ties, _contents(body["state"], head), window)


def _file(fields: Any, window: int) -> File:
    name = text(mapping(fields, "a file")["name"], "a file name")
    if not r.DATA_FILE.fullmatch(name):
        raise _wrong("a file name", "ROLE-ID-PART.bin", name)
    size, end, extents = integer(fields["size"], f"size of {name}"), 0, []
    what, alias = f"an extent of {name}", fields.get("alias", "")
    alignment = r.ALIGNMENT if alias == "" else 1
    if alias != "" and not is_alias(text(alias, "an alias")):
        raise _wrong("an alias", "a file within the checkpoint", alias)
    for row in array(fields["extents"], what):
        if type(row) is not tuple:
            raise _wrong(what, "an array", row)
        offset, length, sums = row[:3]
        # End to end, which rules out both overlaps and bytes that nothing accounts for.
        if type(offset) is not int or offset != end + -end % alignment:
            raise _wrong(what, f"offset {end + -end % alignment}", offset)
        if type(length) is not int or length < 1:
            raise _wrong(what, "a size above 0", length)
        end = offset + length
        count = (end - 1) // window - offset // window + 1
        if type(sums) is not tuple or len(sums) != count or {*map(type, sums)} != _INTEGER:
            raise _wrong(what, f"{count} checksums", sums)
        extents.append(r.Extent(offset, length, sums))
    if end != size or not extents:
        raise _wrong(f"size of {name}", f"{end}, the end of its last extent", size)
    return File(name, size, tuple(extents), alias=alias)


def is_alias(name: str) -> bool:
    """Whether a name stays within its folder on any system, and is none of ours."""
    inside = all(re.fullmatch(r"[^.\\:\0][^\\:\0]{0,200}", part) for part in name.split("/"))
    first = name.partition("/")[0]
    return inside and first != r.MANIFEST and not r.DATA_FILE.fullmatch(first)


class _Box(NamedTuple):
    """A shard's checked geometry, with the shape of its tensor."""

    whole: Shape
    start: Shape
    shape: Shape
    strides: Shape
    elements: int  # That it reaches over or holds, whichever is more.
    is_whole: bool


_Boxes = dict[tuple[Any, ...], _Box]  # By their fields. Many tensors are alike.


def _box(name: str, whole: Any, start: Any, shape: Any, strides: Any) -> _Box:
    ranks = {len(sizes(each, name)) for each in (whole, start, shape, strides)}
    if len(ranks) > 1 or 0 in shape:
        raise _wrong(name, f"an aligned shard of shape {whole}", (start, shape, strides))
    # The count matters too: with zero strides a few bytes could claim any amount of memory.
    elements = max(r.span(shape, strides), prod(shape))
    return _Box(whole, start, shape, strides, elements, shape == whole and not any(start))


def _tensor(fields: Any, files: tuple[File, ...], boxes: _Boxes) -> TensorInfo:
    """This runs for each tensor of each load, so it makes its own checks of types."""
    if type(fields) is not dict:
        raise _wrong("a tensor", "a map", fields)
    name, dtype, shape, rows = fields["name"], fields["dtype"], fields["shape"], fields["shards"]
    if type(name) is not str:
        raise _wrong("a tensor's name", "a string", name)
    if type(dtype) is not str or dtype not in r.ITEM_SIZES:
        raise _wrong(name, "a known dtype", dtype)
    if type(rows) is not tuple:
        raise _wrong(name, "an array", rows)
    item, shards, is_whole = r.ITEM_SIZES[dtype], [], False
    for row in rows:
        if type(row) is not tuple:
            raise _wrong(name, "an array", row)
        index, offset, start, box, strides = row[:5]
        geometry = shape, start, box, strides
        checked = boxes.get(geometry) or boxes.setdefault(geometry, _box(name, *geometry))
        shape, start, box, strides, elements, is_whole = checked
        if type(index) is not int or not 0 <= index < len(files):
            raise _wrong(name, f"an integer from 0 to {len(files) - 1}", index)
        if type(offset) is not int or offset < 0 or offset % item:
            raise _wrong(name, f"an aligned shard of shape {shape}", row)
        first, length, _ = files[index].extent_at(offset)
        if offset + elements * item > first + length:
            raise _wrong(name, f"a shard within one extent of {files[index].name}", row)
        shards.append(Shard(index, offset, start, box, strides))
    if not is_whole or len(shards) > 1:
        _check_cover(name, sizes(shape, name), shards, files)
    if "device" not in fields:
        return TensorInfo(name, dtype, shape, tuple(shards))
    device_index = fields.get("device_index")
    if device_index is not None:
        integer(device_index, name, most=127)
    return TensorInfo(name, dtype, shape, tuple(shards), text(fields["device"], name), device_index)


def _check_cover(name: str, shape: Shape, shards: list[Shard], files: tuple[File, ...]) -> None:
    if 0 in shape:
        if shards or prod(filter(None, shape)) > _LARGEST // 16:
            raise _wrong(name, "an empty tensor of a possible shape", shape)
    elif not is_grid(shape, [(s.start, s.shape) for s in shards]):
        raise ValueError(f"{name}: its shards do not cover shape {shape} exactly once")
    elif len({(s.file, files[s.file].extent_at(s.offset).offset) for s in shards}) != len(shards):
        raise ValueError(f"{name}: two of its shards are in the same extent")


def is_grid(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Whether (start, shape) boxes are the cells of a grid over the whole of `shape`."""
    cells = 1
    for dim, size in enumerate(shape):
        cuts, end = sorted({(start[dim], box[dim]) for start, box in boxes}), 0
        for first, length in cuts:
            if first != end:
                return False
            end += length
        if end != size:
            return False
        cells *= len(cuts)
    return cells == len(boxes) == len({start for start, _ in boxes})


def _contents(state: Any, head: Header) -> Contents:
    """Check the frame of the contents. The values are checked as they are decoded."""
    mapping(state, "state")
    if head.step is None:
        return Contents(is_tree=True, tree=state["tree"])
    return Contents(
        **_sections(state),
        parts=[text(part, "parts") for part in array(state.get("parts", ()), "parts")],
        step=head.step,
        converted=state.get("converted") is True,
        pretrained=_pretrained(state["pretrained"]) if "pretrained" in state else None,
        world=integer(state.get("world", 1), "world", least=1),
        ranks=tuple(map(_rank, array(state.get("ranks", ()), "ranks"))),
    )


def _pretrained(fields: Any) -> r.Pretrained:
    def texts(given: Any) -> dict[str, str]:
        return {key: text(value, key) for key, value in mapping(given, "pretrained").items()}

    files, adapter = texts(mapping(fields, "pretrained")["files"]), fields.get("adapter")
    if not all(is_alias(name) and "/" not in name and name.endswith(".json") for name in files):
        raise _wrong("pretrained", "the names of configs", [*files])
    return r.Pretrained(files, adapter and texts(adapter), fields.get("base_left_out") is True)


def _rank(fields: Any) -> r.RankContents:
    absent = mapping(mapping(fields, "a rank").get("absent", {}), "absent")
    absent = {s: [text(n, "absent") for n in array(absent.get(s, ()), s)] for s in r.SECTIONS}
    return r.RankContents(integer(fields["rank"], "rank"), _sections(fields), absent)


def _sections(fields: dict[str, Any]) -> dict[str, Any]:
    sections = {name: mapping(fields.get(name, {}), name) for name in r.SECTIONS}
    for name in ("optimizers", "objects"):
        for key, record in sections[name].items():
            text(mapping(record, key)["class"], key)
            if "state" not in record:
                raise KeyError("state")
    return sections
