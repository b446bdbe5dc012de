"""Tell whether a checkpoint is intact, without reading it again at every save."""

from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.store import fs, listing
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.reader import Reader

Stamp = list[tuple[str, int, int, int]]  # Each file's name, inode, size and time.


def passes_checks(checkpoint: Checkpoint, role: str | None = None) -> bool:
    """Read every byte of a checkpoint's files, or of those with one role.

    A file that may not be read raises an OSError, since that does not show it to be damaged.
    """
    try:
        with Reader.on_disk(checkpoint.manifest) as reader:
            files = reader.manifest.files
            wanted = None if role is None else [n for n, f in enumerate(files) if f.role == role]
            return not reader.find_damage(wanted)
    except UnreadableError:
        return False


def stamp(checkpoint: Path) -> Stamp:
    """Return a value that changes when one of a checkpoint's own files is written or removed."""
    result = []
    for name in sorted(listing.own_files(checkpoint)):
        if status := fs.stat(checkpoint / name):
            result.append((name, status.st_ino, status.st_size, status.st_mtime_ns))
    return result


class Verified:
    """The checkpoints of one run that this process wrote or checked."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}

    def trust(self, checkpoint: Path) -> None:
        """Take a checkpoint for intact, without reading it, until one of its files changes."""
        self._stamps[checkpoint.name] = stamp(checkpoint)

    def forget(self, checkpoint: Path) -> None:
        self._stamps.pop(checkpoint.name, None)

    def forget_all(self) -> None:
        self._stamps.clear()

    def is_trusted(self, checkpoint: Path) -> bool:
        known = self._stamps.get(checkpoint.name)
        return bool(known) and known == stamp(checkpoint)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint is intact. It is read only if it is new or has changed."""
        return self.is_trusted(checkpoint.path) or self.recheck(checkpoint)

    def recheck(self, checkpoint: Checkpoint) -> bool:
        """Read a checkpoint, whatever is known of it, and return whether it is intact."""
        self.forget(checkpoint.path)
        is_intact = passes_checks(checkpoint)
        if is_intact:
            self.trust(checkpoint.path)
        return is_intact
