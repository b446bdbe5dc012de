"""Write files in a hidden folder, and move them into place once all of them are durable."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmweights.export.destination import Destination, check_replaceable
from mmweights.store import fs


@contextmanager
def hidden_folder(destination: Destination) -> Iterator[Path]:
    """Give a new folder beside a destination, and remove it at the end with all that it holds."""
    folder = destination.path.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".convert-", dir=folder) as hidden:
        yield Path(hidden)


def publish(hidden: Path, drafts: list[Path], destination: Destination, force: bool) -> list[Path]:
    """Move drafts into place in their order, remove what they replace, and return their paths."""
    for draft in drafts:
        fs.sync_path(draft)
    old_files = check_replaceable(destination, force)  # Again: the writing may have taken minutes.
    folder = destination.path.parent
    files = [folder / draft.relative_to(hidden) for draft in drafts]
    for draft, file in zip(drafts, files):
        # A shard with a new name stands in for the file or the shards that were there.
        _take_mode(draft, [file, *old_files])
    if len(files) > 1 and files[-1] in old_files:
        fs.unlink(files[-1])  # Or a crash would leave an index over old and new shards mixed.
    for draft, file in zip(drafts, files):
        file.parent.mkdir(exist_ok=True)
        fs.rename(draft, file)
    fs.sync_directory(folder)
    for old_file in old_files:
        if old_file not in files:
            fs.unlink(old_file)
    return files


def _take_mode(draft: Path, predecessors: list[Path]) -> None:
    """Give a draft the permissions of the first of some files that exists."""
    for path in predecessors:
        mode = fs.mode_of(path)
        if mode is not None:
            fs.set_mode(draft, mode)
            return
