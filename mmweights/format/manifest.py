"""Encode a manifest as bytes, and decode it again.

The file is an envelope around a small header and a body, each with a checksum. docs/format.md
describes it, and validate.py checks the fields that come out.
"""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import msgpack
from xxhash import xxh3_64_intdigest

from mmweights.errors import CheckpointError, DamageError, ManifestError
from mmweights.format import magic, nodes, records, validate
from mmweights.format.magic import MAGIC
from mmweights.format.records import Contents, File, Header, Manifest, RankContents, TensorInfo
from mmweights.format.values import NEW_TAGS

checksum = xxh3_64_intdigest

VERSION = 3  # The newest. A manifest is written in the oldest that can hold it.
HEAD_BYTES = records.MAX_HEADER_BYTES + 96  # This much of the file always holds the header.

# What msgpack and the checks raise for bytes that are not what they should be.
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException)


def pack(value: Any) -> bytes:
    """Return a value as msgpack's bytes."""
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
    """Return the bytes of a manifest's file, or raise if there would be too many."""
    body = pack(
        {
            "window": manifest.window,
            "files": list(map(_file_fields, manifest.files)),
            "tensors": list(map(_tensor_fields, manifest.tensors)),
            "ties": manifest.ties,
            "state": _state_fields(manifest.contents),
        }
    )
    data = seal(asdict(manifest.header), body, _oldest_version_for(manifest, body))
    if len(data) > records.MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"the manifest would take {len(data):,} bytes, over the limit of "
            f"{records.MAX_MANIFEST_BYTES:,}. Keep bulk data in tensors or NumPy arrays."
        )
    return data


def _file_fields(file: File) -> dict[str, Any]:
    fields = {"name": file.name, "size": file.size, "extents": file.extents}
    if file.alias:
        fields["alias"] = file.alias
    return fields


def _tensor_fields(info: TensorInfo) -> dict[str, Any]:
    name, dtype, shape, shards, device, device_index = info
    fields: dict[str, Any] = {"name": name, "dtype": dtype, "shape": shape, "shards": shards}
    if device != "cpu":
        fields["device"] = device
    if device_index is not None:
        fields["device_index"] = device_index
    return fields


def _state_fields(contents: Contents) -> dict[str, Any]:
    if contents.is_tree:
        return {"tree": contents.tree}
    fields: dict[str, Any] = {"converted": True} if contents.converted else {}
    fields["parts"] = contents.parts
    fields.update(contents.sections)
    fields["world"] = contents.world
    fields["ranks"] = list(map(_rank_fields, contents.ranks))
    if contents.pretrained:
        fields["pretrained"] = contents.pretrained._asdict()
    return fields


def _rank_fields(saver: RankContents) -> dict[str, Any]:
    fields: dict[str, Any] = {"rank": saver.rank, **saver.own}
    if saver.absent:
        fields["absent"] = saver.absent
    return fields


def _oldest_version_for(manifest: Manifest, body: bytes) -> int:
    """Return the oldest version of the format whose readers would get all of a manifest right."""
    contents = manifest.contents
    all_sections = [contents.sections, *(saver.own for saver in contents.ranks)]
    if any(map(_needs_version_3, all_sections)):
        return 3
    if manifest.aliases:
        return 2
    if not any(pack(tag) in body for tag in NEW_TAGS):  # Far quicker than the walk below.
        return 1
    has_new_tags = any(nodes.tags(node) & NEW_TAGS for node in (contents.tree, *all_sections))
    return 2 if has_new_tags else 1


def _needs_version_3(sections: dict[str, dict[str, Any]]) -> bool:
    """Return whether a reader of version 2 would skip something, and so resume another run."""
    objects = sections.get("objects", {}).values()
    optimizers = sections.get("optimizers", {}).values()
    has_gradients = any(sections.get("gradients", {}).values())
    has_held_optimizer = any(
        "inner" in record and record["kind"] != "optimizer" for record in objects
    )
    has_mode = any(any(record.get("modes", {}).values()) for record in (*optimizers, *objects))
    return has_gradients or has_held_optimizer or has_mode


def seal(header: dict[str, Any], body: bytes, version: int = 1) -> bytes:
    """Return the envelope around a header's fields and a packed body, with their checksums."""
    head = pack({**header, "body": checksum(body)})
    return pack(["mmweights", version, head, checksum(head, seed=version), body])


class _Envelope(NamedTuple):
    """What the start of a manifest's file says."""

    header_fields: dict[str, Any]
    body_offset: int
    version: int


def _open_envelope(data: bytes, where: str) -> _Envelope:
    if not data.startswith(MAGIC):
        raise DamageError(f"{where} is not an mmweights manifest: {magic.describe(data)}")
    reader = msgpack.Unpacker(max_buffer_size=HEAD_BYTES, max_array_len=0, max_map_len=0)
    reader.feed(data[len(MAGIC) : HEAD_BYTES])
    version = reader.unpack()
    head = reader.unpack()
    expected_checksum = reader.unpack()
    validate.integer(version, "the format version", least=1)
    # The version seeds the checksum, so that a flipped bit never passes for a newer format.
    if type(head) is not bytes or checksum(head, seed=version) != expected_checksum:
        raise ValueError(f"its header (format version {version}) fails its checksum")
    if version > VERSION:
        raise CheckpointError(
            f"{where} has format version {version}, and this mmweights reads up to version "
            f"{VERSION}. Upgrade mmweights to open it."
        )
    header_fields = validate.mapping(_unpack(head), "the header")
    return _Envelope(header_fields, len(MAGIC) + reader.tell(), version)


def decode_header(data: bytes, where: str) -> Header:
    """Read the header from the first HEAD_BYTES of a manifest. `where` names it in errors."""
    try:
        return validate.header(_open_envelope(data, where).header_fields)
    except _MALFORMED as error:
        raise _damaged(where, error) from None


def decode(data: bytes, where: str) -> Manifest:
    """Read and check a whole manifest. `where` names it in errors."""
    try:
        envelope = _open_envelope(data, where)
        body = _unpack(data[envelope.body_offset :])
        if type(body) is not bytes or checksum(body) != envelope.header_fields["body"]:
            raise ValueError("its body fails its checksum")
    except _MALFORMED as error:
        raise _damaged(where, error) from None
    try:
        manifest = validate.manifest(validate.header(envelope.header_fields), _unpack(body))
    except _MALFORMED as error:  # It passed its checksums, so an older one is no substitute.
        raise ManifestError(f"{where} cannot be read: {_reason(error)}") from None
    return replace(manifest, version=envelope.version)


def _damaged(where: str, error: Exception) -> DamageError:
    return DamageError(f"{where} is damaged: {_reason(error)}")


def _reason(error: Exception) -> str:
    """Return what an error from msgpack or from the checks means, in a message's words."""
    if isinstance(error, msgpack.OutOfData):
        return "it is cut short"
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    return str(error)[:300] or type(error).__name__
