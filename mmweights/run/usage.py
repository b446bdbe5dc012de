"""How much room checkpoints take. A file that several of them share counts once."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mmweights.format.thinning import optimizer_files
from mmweights.mirror.remote import Mirror
from mmweights.store import fs, listing, spare
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.removal import Removed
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
    return Usage(sizes, of_spare(run))


def of_spare(run: Location) -> int:
    """Return the room that deleting a run's spare would free."""
    if not isinstance(run, Path):
        return 0
    return _freed_on_disk(run / spare.NAME / name for name in listing.own_files(run / spare.NAME))


def freed_by(removed: Removed) -> int:
    """Return the room that a removal in one place is going to free."""
    in_mirror = 0
    on_disk: list[Path] = []
    whole = set(removed.whole)
    for checkpoint in removed.whole + removed.thinned:
        if checkpoint.mirror:
            files = Mirror.at(checkpoint.mirror).seen_files().get(checkpoint.path.name, {})
            names = list(files) if checkpoint in whole else optimizer_files(files)
            in_mirror += sum(files[name].size for name in names)
        elif not checkpoint.is_link:
            own = listing.own_files(checkpoint.path)
            names = list(own) if checkpoint in whole else optimizer_files(own)
            on_disk += [checkpoint.path / name for name in names]
    return in_mirror + _freed_on_disk(on_disk)


def _freed_on_disk(files: Iterable[Path]) -> int:
    """Return the sizes of the files that have no hard links but these."""
    links: Counter[tuple[int, int]] = Counter()
    freed = 0
    for file in files:
        if status := fs.stat(file, follow=False):
            links[status.st_dev, status.st_ino] += 1
            if links[status.st_dev, status.st_ino] == status.st_nlink:
                freed += status.st_size
    return freed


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
