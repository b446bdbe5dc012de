"""Tell a file's format from its first bytes, since names such as .bin and .ckpt say little."""

MAGIC = b"\x95\xa9mmweights"  # A msgpack array of five, and its first item.
ZIP = b"PK\x03\x04"
PICKLE = b"\x80"  # Of protocol 2 or later.
# Only for pointing people to files that look like checkpoints.
OTHER_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", "pytorch_model.bin")

_DESCRIPTIONS = {  # By the names that `sniff` returns.
    "lfs": "it is a Git LFS pointer. Fetch the real files with `git lfs pull`",
    "torch": "it looks like a torch.save (.pt) file",
    "safetensors": "it looks like a .safetensors file",
}
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
HEAD_BYTES = 264  # Enough to tell each format. A tar archive has its mark last.


def sniff(head: bytes) -> str | None:
    """Return the key in `_DESCRIPTIONS` of the other format that a file begins like, if any."""
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    # This goes before the others, as it begins with a length, which may look like any magic.
    if head[5:9] == b"\0\0\0{":
        return "safetensors"
    if head.startswith((ZIP, PICKLE)):
        return "torch"
    return None


def describe(head: bytes) -> str:
    """Say what a file that could not be read looks like, and what to do about it."""
    if format_name := sniff(head):
        return _DESCRIPTIONS[format_name]
    for start, compression in _COMPRESSIONS.items():
        if head.startswith(start):
            return f"it is compressed with {compression}. Unpack it first"
    if head[257:262] == b"ustar":
        return "it is a tar archive. Unpack it first"
    if not head:
        return "it is empty"
    if MAGIC.startswith(head):
        return "it is cut short"
    return f"it starts with {head[:16]!r}"
