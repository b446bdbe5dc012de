"""A manifest to bytes and back."""

from dataclasses import asdict, replace
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from mmweights.errors import CheckpointError, DamageError, ManifestError
from mmweights.format import magic, records, validate
from mmweights.format.contents import tags
from mmweights.format.magic import MAGIC
from mmweights.format.records import Contents, Header, Manifest
from mmweights.format.values import NEW_TAGS

checksum = xxh3_64_intdigest

VERSION = 3  # The newest. A manifest is written in the oldest that can hold it.
HEAD_BYTES = records.MAX_HEADER_BYTES + 96  # This much of the file always holds the header.

# What msgpack and the checks raise for bytes that are not what they should be.
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException)


def pack(value: Any) -> bytes:
    # Python strings may hold lone surrogates, for example from undecodable file names.
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def _unpack(data: bytes) -> Any:
    # Walk it first without building anything: msgpack allocates what an array claims to hold.
    walker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    walker.feed(data)
    walker.skip()
    del walker
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def encode(manifest: Manifest) -> bytes:
    tensors = []
    for name, dtype, shape, shards, device, device_index in manifest.tensors:
        row: dict[str, Any] = {"name": name, "dtype": dtype, "shape": shape, "shards": shards}
        if device != "cpu":
            row["device"] = device
        if device_index is not None:
            row["device_index"] = device_index
        tensors.append(row)
    files = [
        {
            "name": f.name,
            "size": f.size,
            "extents": f.extents,
            **({"alias": f.alias} if f.alias else {}),
        }
        for f in manifest.files
    ]
    body = {"window": manifest.window, "files": files, "tensors": tensors, "ties": manifest.ties}
    packed = pack({**body, "state": _state(manifest.contents)})
    data = seal(asdict(manifest.header), packed, _version(manifest, packed))
    if len(data) > records.MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"the manifest would take {len(data):,} bytes, over the limit of "
            f"{records.MAX_MANIFEST_BYTES:,}. Keep bulk data in tensors or NumPy arrays."
        )
    return data


def _version(manifest: Manifest, packed: bytes) -> int:
    saved = manifest.contents
    if any(map(_needs_version_3, (saved.sections, *(rank.own for rank in saved.ranks)))):
        return 3
    if manifest.aliases:
        return 2
    if not any(pack(tag) in packed for tag in NEW_TAGS):  # Far quicker than the walk.
        return 1
    nodes = saved.tree, saved.sections, *(rank.own for rank in saved.ranks)
    return 2 if any(tags(node) & NEW_TAGS for node in nodes) else 1


def _needs_version_3(sections: dict[str, dict[str, Any]]) -> bool:
    """Return whether a reader of version 2 would skip something, and so resume another run."""
    objects = sections.get("objects", {}).values()
    stepping = (*sections.get("optimizers", {}).values(), *objects)
    return (
        any(sections.get("gradients", {}).values())
        or any("inner" in record and record["kind"] != "optimizer" for record in objects)
        or any(any(record.get("modes", {}).values()) for record in stepping)
    )


def _state(contents: Contents) -> dict[str, Any]:
    if contents.is_tree:
        return {"tree": contents.tree}
    ranks = [
        {"rank": rank, **own, **({"absent": absent} if absent else {})}
        for rank, own, absent in contents.ranks
    ]
    state = {"parts": contents.parts, **contents.sections, "world": contents.world, "ranks": ranks}
    state |= {"pretrained": contents.pretrained._asdict()} if contents.pretrained else {}
    return {"converted": True, **state} if contents.converted else state


def seal(header: dict[str, Any], body: bytes, version: int = 1) -> bytes:
    head = pack({**header, "body": checksum(body)})
    return pack(["mmweights", version, head, checksum(head, seed=version), body])


def _open_envelope(data: bytes, where: str) -> tuple[dict[str, Any], int, int]:
    """Return the header's fields, the offset of the body, and the format version."""
    if not data.startswith(MAGIC):
        raise DamageError(f"{where} is not an mmweights manifest: {magic.describe(data)}")
    reader = msgpack.Unpacker(max_buffer_size=HEAD_BYTES, max_array_len=0, max_map_len=0)
    reader.feed(data[len(MAGIC) : HEAD_BYTES])
    version, head, expected = reader.unpack(), reader.unpack(), reader.unpack()
    validate.integer(version, "the format version", least=1)
    # The version seeds the checksum, so that a flipped bit never passes for a newer format.
    if type(head) is not bytes or checksum(head, seed=version) != expected:
        raise ValueError(f"its header (format version {version}) fails its checksum")
    if version > VERSION:
        raise CheckpointError(
            f"{where} has format version {version}, and this mmweights reads up to version "
            f"{VERSION}. Upgrade mmweights to open it."
        )
    return validate.mapping(_unpack(head), "the header"), len(MAGIC) + reader.tell(), version


def decode_header(data: bytes, where: str) -> Header:
    """Read the header from the first HEAD_BYTES of a manifest."""
    try:
        return validate.header(_open_envelope(data, where)[0])
    except _MALFORMED as error:
        raise _damaged(where, error) from None


def decode(data: bytes, where: str) -> Manifest:
    try:
        fields, offset, version = _open_envelope(data, where)
        body = _unpack(data[offset:])
        if type(body) is not bytes or checksum(body) != fields["body"]:
            raise ValueError("its body fails its checksum")
    except _MALFORMED as error:
        raise _damaged(where, error) from None
    try:
        return replace(validate.manifest(validate.header(fields), _unpack(body)), version=version)
    except _MALFORMED as error:  # It passed its checksums, so an older one is no substitute.
        raise ManifestError(f"{where} cannot be read: {_reason(error)}") from None


def _damaged(where: str, error: Exception) -> DamageError:
    return DamageError(f"{where} is damaged: {_reason(error)}")


def _reason(error: Exception) -> str:
    if isinstance(error, msgpack.OutOfData):
        return "it is cut short"
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return str(error)[:300] or type(error).__name__
