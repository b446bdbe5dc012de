"""Put a whole checkpoint from a mirror into a run, for those who need its files on a disk."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.format.records import MANIFEST, WINDOW
from mmweights.run import places
from mmweights.store import fs, windows
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.commit import Packed
from mmweights.store.draft import StepDraft
from mmweights.store.files import Damage
from mmweights.store.reader import Reader
from mmweights.store.request import SaveRequest
from mmweights.store.transaction import write_file
from mmweights.store.windows import Progress, Task


def download(checkpoint: Checkpoint, run: Path, progress: Progress | None) -> Path:
    """Return the checkpoint's directory in the run, with every byte checked.

    Ranks that share a disk may all call this. The first to get the lock does the work.
    """
    assert checkpoint.header
    with StepDraft(run) as draft:
        draft.begin_on_other_disk(SaveRequest(), checkpoint.header)
        if _is_intact_copy(draft.target, checkpoint):
            return draft.target
        with places.open_checkpoint(checkpoint, "auto", None) as reader:
            for index, file in enumerate(reader.manifest.files):
                if not file.is_side_file:
                    _copy_file(reader, index, draft.path / file.name, progress)
                    continue
                data = reader.read_as_it_is(index)
                if data is not None:
                    write_file(draft.path / file.name, data, sync=True)
            draft.publish(Packed.of(reader.manifest))
        draft.retire_expired(is_in_use=lambda _: False)
    return draft.target


def _is_intact_copy(directory: Path, checkpoint: Checkpoint) -> bool:
    with suppress(UnreadableError), Reader.on_disk(directory / MANIFEST) as reader:
        return reader.manifest.header.id == checkpoint.id and not reader.find_damage()
    return False


def _copy_file(reader: Reader, index: int, path: Path, progress: Progress | None) -> None:
    """Check each range of a file, and write it to `path` from the same read."""
    extents = [(index, extent) for extent in reader.manifest.files[index].extents]
    damage: Damage = set()
    with open(path, "wb") as target:
        tasks = []
        for check in reader.checks(extents, damage):
            tasks.append(check._replace(action=partial(_check_and_write, check, target.fileno())))
        local_tasks = reader.fetch(tasks, progress, keep=False)
        windows.run(local_tasks, WINDOW)
        if damage:
            raise reader.damage(damage)
        fs.sync_file(target.fileno())


def _check_and_write(check: Task, fd: int, data: memoryview, *args: object) -> None:
    check.action(data, *args)
    fs.write(fd, data, check.start)
