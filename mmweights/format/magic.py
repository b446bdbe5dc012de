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
    if not head:
        return "it is empty"
    if MAGIC.startswith(head):
        return "it is cut short"
    return f"it starts with {head[:16]!r}"
