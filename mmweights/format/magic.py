"""Tell a file's format from its first bytes, since names such as .bin and .ckpt say little."""

MAGIC = b"\x95\xa9mmweights"  # A msgpack array of five, and its first item.
ZIP = b"PK\x03\x04"
# Only for pointing people to files that look like checkpoints.
OTHER_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", "pytorch_model.bin")

_DESCRIPTIONS = {
    "lfs": "it is a Git LFS pointer. Fetch the real files with `git lfs pull`",
    "torch": "it looks like a torch.save (.pt) file",
    "safetensors": "it looks like a .safetensors file",
    "index": "it looks like JSON",
}


def sniff(head: bytes) -> str | None:
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    if head[5:9] == b"\0\0\0{":  # Its header follows a length, which may look like any other magic.
        return "safetensors"
    if head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(
        b"{"
    ):  # In any of Unicode's encodings.
        return "index"
    return "torch" if head.startswith((ZIP, b"\x80")) else None


def describe(head: bytes) -> str:
    """Say what a file that could not be read looks like, and what to do about it."""
    if kind := sniff(head):
        return _DESCRIPTIONS[kind]
    if MAGIC.startswith(head):
        return "it is cut short" if head else "it is empty"
    return f"it starts with {head[:16]!r}"
