"""Put a whole checkpoint from a mirror into a run, for those who need its files on a disk."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from mmweights.errors import UnreadableError
from mmweights.format.records import MANIFEST, WINDOW
from mmweights.mirror import fetch
from mmweights.store import fs, windows
from mmweights.store.commit import Packed
from mmweights.store.draft import Request, StepDraft
from mmweights.store.listing import Checkpoint
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress, Task


def download(checkpoint: Checkpoint, run: Path, progress: Progress | None = None) -> Path:
    """Ranks that share a disk may all call this. The first does the work."""
    assert checkpoint.header
    with StepDraft(run.absolute()) as draft:
        draft.follow(Request(), checkpoint.header)
        with suppress(UnreadableError), Reader(draft.target / MANIFEST) as there:
            if there.manifest.header.id == checkpoint.header.id and not there.find_damage():
                return draft.target
        with fetch.open_checkpoint(checkpoint) as reader:
            for index, file in enumerate(reader.manifest.files):
                with open(draft.path / file.name, "wb") as target:
                    bad: set[tuple[int, int]] = set()
                    checks = reader.checks(((index, extent) for extent in file.extents), bad)
                    tasks = [t._replace(action=partial(_copy, target.fileno(), t)) for t in checks]
                    windows.run(reader.fetch(tasks, progress, keep=False), WINDOW)
                    if bad:
                        raise reader.damage(bad)
                    fs.sync_file(target.fileno())
            draft.commit(Packed.of(reader.manifest))
    return draft.target


def _copy(fd: int, check: Task, data: memoryview, *args: object) -> None:
    check.action(data, *args)
    fs.write(fd, data, check.start)
