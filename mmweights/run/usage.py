"""How much room checkpoints take. A file that several of them share counts once."""

from pathlib import Path
from typing import NamedTuple

from mmweights.mirror.remote import Mirror
from mmweights.store import fs, listing, spare
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.url import Location


class Size(NamedTuple):
    total: int  # The sum of its files' lengths.
    on_disk: int  # The room that it takes, beyond the files that were counted before it.


class Usage(NamedTuple):
    sizes: list[Size]  # Of each checkpoint.
    spare: int


def measure(run: Location, checkpoints: list[Checkpoint]) -> Usage:
    counted: set[tuple[int, int]] = set()
    sizes = []
    for checkpoint in checkpoints:
        if checkpoint.mirror:
            files = Mirror.at(checkpoint.mirror).seen_files().get(checkpoint.path.name, {})
            total = sum(item.size for item in files.values())
            sizes.append(Size(total, total))
        else:
            sizes.append(_size_of(checkpoint.path, counted))
    spare_size = _size_of(run / spare.NAME, counted).on_disk if isinstance(run, Path) else 0
    return Usage(sizes, spare_size)


def _size_of(directory: Path, counted: set[tuple[int, int]]) -> Size:
    """Return a directory's size, and add its files to `counted`, by device and inode."""
    total = 0
    on_disk = 0
    for name in listing.own_files(directory):
        status = fs.stat(directory / name)
        if not status:
            continue
        total += status.st_size
        if (status.st_dev, status.st_ino) not in counted:
            counted.add((status.st_dev, status.st_ino))
            on_disk += status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size
    return Size(total, on_disk)
