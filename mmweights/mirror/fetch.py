"""Find and open checkpoints in a mirror, or in a run and its mirror together."""

import tempfile
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mmweights.errors import DamageError, UnreadableError
from mmweights.format.records import MANIFEST
from mmweights.mirror.backend import with_retries
from mmweights.mirror.remote import THREADS, Mirror, key_of
from mmweights.store import fs, listing, retention, windows
from mmweights.store.listing import Checkpoint
from mmweights.store.reader import Reader, read_header
from mmweights.store.url import Location, Url
from mmweights.store.windows import DataFile, Progress, Task

_REQUEST, _GAP = 8 << 20, 64 << 10  # The most to ask for at once, and to fetch without need.


def locate(
    where: Location, step: int | str | None = "all", mirror: Location | None = None
) -> list[Checkpoint]:
    """Like listing.locate. One that is in both places comes with local files, and then without."""
    most = None if step is not None else listing.RECENT
    if isinstance(where, Url):
        return retention.not_rolled_back(Mirror.at(where).scan(most))
    local = listing.locate(where, step)
    if not mirror or listing.is_checkpoint(where) or fs.is_file(where):
        return local
    remote = Mirror.at(mirror).scan(most)
    mirrored = {c.header.id: c for c in remote if c.header}
    found = [
        replace(mirrored[c.header.id], may_be_local=True)
        if c.header and c.header.id in mirrored
        else c
        for c in local
    ]
    return listing.newest_first(retention.not_rolled_back(found + remote))


def open_checkpoint(checkpoint: Checkpoint, io: str = "auto", run: Path | None = None) -> Reader:
    """`run` is this process's own, which under a mirror need not be that of other ranks."""
    if not checkpoint.mirror:
        is_step = run and listing.STEP_NAME.fullmatch(checkpoint.path.name)
        own = run / checkpoint.path.name / MANIFEST if run and is_step else checkpoint.manifest
        return Reader(own if fs.stat(own) else checkpoint.manifest, io)
    local = run / checkpoint.path if run and checkpoint.may_be_local else None
    with suppress(UnreadableError), ExitStack() as unless_whole:
        if local and checkpoint.header and read_header(local).id == checkpoint.header.id:
            reader = unless_whole.enter_context(Reader(local / MANIFEST, io))
            if all(fs.stat(local / file.stored) for file in reader.manifest.files):
                unless_whole.pop_all()
                return reader
    if isinstance(checkpoint.mirror, Url):
        return _Fetching(checkpoint, io, local, run)
    return Reader(checkpoint.mirror / checkpoint.manifest, io)


_Request = tuple[int, int, list[Task]]  # A range of one file, and the tasks within it.


def _requests(tasks: list[Task]) -> list[_Request]:
    """Group tasks that lie close together, or one within another."""
    requests: list[_Request] = []
    for task in sorted(tasks, key=lambda task: (task.file.fd, task.start)):
        if requests:
            start, stop, held = requests[-1]
            is_near = held[0].file is task.file and task.start - stop <= _GAP
            if is_near and task.stop - start <= _REQUEST:
                held.append(task)
                requests[-1] = start, max(stop, task.stop), held
                continue
        requests.append((task.start, task.stop, [task]))
    return requests


class _Fetching(Reader):
    """Fetches ranges into sparse files with no names, since all is checked before any is used."""

    must_check = True

    def __init__(
        self, checkpoint: Checkpoint, io: str, local: Path | None, run: Path | None
    ) -> None:
        ExitStack.__init__(self)
        assert checkpoint.mirror
        self._mirror, self._folder = Mirror.at(checkpoint.mirror), checkpoint.path.name
        self.path, self.io, self._files = checkpoint.location, io, {}
        self.manifest = self._mirror.read_manifest(self._folder)
        self._sizes = {n: item.size for n, item in self._mirror.folders[self._folder].items()}
        self._local, self._keys = local, dict[DataFile, str]()
        # On the run's disk, as the system's temporary folder may be small.
        around = (run, *run.absolute().parents) if run else ()
        self._scratch = next((d for d in around if fs.is_directory(d) and fs.may_change(d)), None)

    def file(self, index: int) -> DataFile:
        name, size = self.manifest.files[index].stored, self.manifest.files[index].size
        if index not in self._files and self._local and fs.stat(self._local / name):
            self._directory = self._local
            return super().file(index)
        if index not in self._files:
            if name not in self._sizes:
                raise DamageError(f"{self.path / name} is missing")
            if self._sizes[name] != size:
                raise DamageError(self._wrong_size(index, self._sizes[name], b""))
            fd = self.enter_context(tempfile.TemporaryFile(dir=self._scratch)).fileno()  # noqa: SIM115
            fs.resize(fd, size)
            file = DataFile(self.path / name, fd, self.io != "plain" and fs.is_local(fd))
            self._files[index], self._keys[file] = file, key_of(self._folder, name)
        return self._files[index]

    def fetch(
        self, checks: Iterable[Task], progress: Progress | None, keep: bool = True
    ) -> list[Task]:
        tasks, backend = list(checks), self._mirror.backend
        requests = _requests([task for task in tasks if task.file in self._keys])
        total, done, counting = (
            sum(stop - start for start, stop, _ in requests),
            0,
            threading.Lock(),
        )

        def get(job: _Request) -> None:
            nonlocal done
            start, stop, request = job
            file = request[0].file
            try:
                data = with_retries(backend.read, self._keys[file], start, stop)
            except FileNotFoundError:
                raise DamageError(f"{file.path} was removed while it was being read") from None
            for _, first, last, action, args, _ in request:
                action(data[first - start : last - start], *args)
            if keep:
                fs.write(file.fd, data, start)
            with counting:
                done += stop - start
                if progress:
                    progress(done, total)

        windows.in_parallel(get, requests, THREADS)
        return [task for task in tasks if task.file not in self._keys]
