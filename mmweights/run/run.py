"""The one way to a directory of checkpoints, its mirror and its background work."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from mmweights.errors import CheckpointError, DamageError, UnreadableError
from mmweights.format.records import Header
from mmweights.group import ALONE, Group
from mmweights.mirror.remote import Mirror
from mmweights.mirror.sync import Goal
from mmweights.run import background, beginning, download, places, pruning, usage
from mmweights.run.background import Background
from mmweights.run.beginning import Begun
from mmweights.run.choosing import Search
from mmweights.run.failures import Failures
from mmweights.run.jobs import Job
from mmweights.run.opened import Opened, open_and_check
from mmweights.run.uploads import Ticket
from mmweights.store import admission, fs, listing, removal, room, verified
from mmweights.store.checkpoint import RECENT, Checkpoint, newest_first, not_rolled_back
from mmweights.store.draft import StepDraft
from mmweights.store.manifests import read_header
from mmweights.store.reader import Reader
from mmweights.store.request import Policy, SaveRequest
from mmweights.store.url import Location
from mmweights.store.windows import Progress

T = TypeVar("T")
_UPLOAD_TIMEOUT = timedelta(days=1)  # A rank may have to wait long for a slower one.


class Run:
    """A directory of checkpoints and its mirror. For reading, also a URL or one checkpoint.

    Making one touches nothing. All those for one directory share their background work.
    """

    def __init__(self, path: Location, mirror: Location | None = None, io: str = "auto") -> None:
        self.path = path  # As the caller gave it.
        self.mirror = mirror
        self.io = io

    @cached_property
    def directory(self) -> Path:
        """The absolute path, since background work must not follow a later chdir."""
        assert isinstance(self.path, Path)
        return self.path.absolute()

    @cached_property
    def _background(self) -> Background:
        return Background.at(self.directory)

    # Listing

    def checkpoints(self, step: int | str | None = "all") -> list[Checkpoint]:
        """Return the checkpoints here and in the mirror, newest first, damaged ones included.

        With a number or None for `step`, the older checkpoints of a long run may be left out.
        """
        return places.locate(self.path, self.mirror, step)

    def known_checkpoints(self) -> list[Checkpoint]:
        """Return what a save takes the run to hold, which is all right if the mirror is silent."""
        mirrored = Mirror.at(self.mirror).known() if self.mirror else None
        return not_rolled_back(newest_first(listing.scan(self.directory) + (mirrored or [])))

    def newest_in_mirror(self) -> list[Checkpoint]:
        """Ask the mirror for its newest checkpoints."""
        return not_rolled_back(Mirror.at(self.mirror).scan(RECENT)) if self.mirror else []

    def trees(self) -> list[Checkpoint]:
        """Return what `save` or the Lightning plugin has written in this folder, newest first."""
        return listing.trees(self.path) if isinstance(self.path, Path) else []

    def is_one_checkpoint(self) -> bool:
        return listing.is_checkpoint(self.directory)

    def still_has(self, checkpoint: Checkpoint) -> bool:
        """Return whether a listed checkpoint has been neither retired nor replaced since."""
        return places.is_still_there(checkpoint, self.path if isinstance(self.path, Path) else None)

    def is_complete(self, checkpoint: Checkpoint) -> bool:
        """Return whether a checkpoint's files are there and have their sizes."""
        return places.is_complete(checkpoint)

    def stamp(self, name: str) -> verified.Stamp:
        """Return a value that changes when a file of the checkpoint with this name does."""
        return verified.stamp(self.directory / name)

    def usage(self, checkpoints: list[Checkpoint]) -> usage.Usage:
        return usage.measure(self.path, checkpoints)

    def free_space(self) -> int:
        """Return the free bytes on the run's disk. Its directory need not exist yet."""
        nearest = next(path for path in (self.directory, *self.directory.parents) if path.exists())
        return fs.free_space(nearest)

    # Reading

    def open(
        self,
        step: int | str | None,
        check: Callable[[Reader], T],
        group: Group = ALONE,
        takes_nan: bool = False,
    ) -> Opened[T]:
        """Open the wanted checkpoint, or the next while `check` finds damage on any rank.

        One that has diverged is refused, unless it was named or `takes_nan`.
        """
        search = Search(self.path, self.mirror, step, group, takes_nan)
        with ExitStack() as unless_returned:

            def attempt(candidate: Checkpoint) -> Opened[T]:
                read = partial(self._read_as_listed, candidate)
                opened = open_and_check(candidate.location, read, check, group)
                unless_returned.enter_context(opened.reader)
                return opened

            opened = search.first_intact(attempt)
            unless_returned.pop_all()
        return opened

    def newest_intact(
        self, attempt: Callable[[Checkpoint], T], group: Group, others: Sequence[Checkpoint]
    ) -> T:
        """Choose as `open` does, but also among `others`, which only `attempt` can read."""
        search = Search(self.path, self.mirror, None, group, others=others)
        return search.first_intact(attempt)

    def read(self, checkpoint: Checkpoint) -> Reader:
        """Open one of `checkpoints`, and check nothing but its manifest."""
        own_directory = self.path if self.mirror and isinstance(self.path, Path) else None
        return places.open_checkpoint(checkpoint, self.io, own_directory)

    def _read_as_listed(self, checkpoint: Checkpoint) -> Reader:
        reader = self.read(checkpoint)
        header = reader.manifest.header
        # With a local name, the listing has the mirror's header, which is thinned at another time.
        was_thinned = header.thinned and not (checkpoint.is_thinned or checkpoint.local_name)
        if checkpoint.header and (header.id != checkpoint.id or was_thinned):
            reader.close()
            raise DamageError(f"{checkpoint.location} was replaced as it was opened")
        return reader

    def download(self, checkpoint: Checkpoint, progress: Progress | None = None) -> Path:
        """Copy a checkpoint from a mirror into this run, and return its directory."""
        return download.download(checkpoint, self.directory, progress)

    # Saving

    def begin(self, request: SaveRequest, group: Group, cleanup: ExitStack) -> Begun:
        """Lock the run, admit a step and make its draft. `cleanup` ends all that."""
        return beginning.begin_step(self.directory, self.mirror, request, group, cleanup)

    def begin_tree(self, name: str, replaces_file: bool, cleanup: ExitStack) -> Begun:
        """Do the same for a checkpoint in this directory that is no step of a run."""
        return beginning.begin_tree(self.directory / name, replaces_file, cleanup)

    def is_sending(self, checkpoint: Path) -> bool:
        """Return whether a checkpoint is on its way to a mirror, and so cannot be retired yet."""
        return self._background.is_sending(checkpoint)

    def ticket(self, group: Group) -> Ticket | None:
        """Return a place in the queue for the mirror, if there is one. All ranks call this."""
        if not self.mirror:
            return None
        key = "uploads", self.directory, self.mirror
        if key not in group.cache:  # Uploads talk while the next save does, so in another group.
            group.cache[key] = group.split(f"uploads{len(group.cache)}", _UPLOAD_TIMEOUT)
        return Ticket(self._background.queue(self.mirror, group.cache[key]))

    def catch_up(self, resumed: Path, group: Group) -> None:
        """Begin to send the mirror what an earlier process left unsent. All ranks call this.

        `resumed` is the checkpoint that the run goes on from.
        """

        def find() -> Header | None:
            with suppress(UnreadableError):
                return read_header(self.directory / resumed.name)
            return None

        ticket = self.ticket(group)
        header = group.broadcast("find the resumed step", find) if ticket else None
        if ticket and header:
            ticket.upload(Goal(header))

    def require_directory(self) -> None:
        """Raise if the path is a file or one checkpoint."""
        is_file = fs.is_file(self.directory)
        if is_file or self.is_one_checkpoint():
            kind = "a file" if is_file else "one checkpoint"
            raise CheckpointError(
                f"cannot save into {self.path}: it is {kind}, and a Checkpointer needs a run's "
                "directory. To start a run from it, pass it as start_from."
            )

    def require_writable(self) -> None:
        """Take the lock and make a draft, to raise now what every save would."""
        with StepDraft(self.directory) as draft:
            draft.try_out()

    def require_mode(self, mode: str) -> None:
        """Raise if the run ranks its checkpoints the other way round."""
        admission.require_mode(self.path, self.known_checkpoints(), mode)

    # Removing

    def prune(self, policy: Policy, keep_best: int | None, dry_run: bool = False) -> pruning.Pruned:
        """Apply retention here and in the mirror. `keep_best` is by default that of the saves."""
        listings = pruning.scan_all(self.path, self.mirror)
        if keep_best is None:
            keep_best = pruning.recorded_keep_best(listings)
        protected = pruning.trainers_best(listings) if keep_best else None
        policy = replace(policy, keep_best=keep_best, protected=protected)
        return pruning.prune(listings, policy, dry_run)

    def drop_steps(self, steps: set[int], dry_run: bool = False) -> pruning.Pruned:
        """Drop the checkpoints of some steps, here and in the mirror."""
        return pruning.drop_steps(pruning.scan_all(self.path, self.mirror), steps, dry_run)

    def roll_back(self, step: int, dry_run: bool = False) -> pruning.Pruned:
        """Drop the checkpoints after a step, here and in the mirror."""
        return pruning.roll_back(pruning.scan_all(self.path, self.mirror), step, dry_run)

    def remove(self, name: str, saves: list[Job]) -> None:
        """Remove a checkpoint that is no step of a run, once some saves in flight are durable.

        If one of those fails, the checkpoint stays, since that save may have been its successor.
        """

        def remove_after_saves() -> None:
            for save in saves:
                save.join()
            if not any(save.error for save in saves):
                removal.remove(self.directory / name)

        if saves:
            self.submit(name, remove_after_saves)
        else:
            remove_after_saves()

    def give_back_spare(self) -> None:
        room.give_back_spare(self._background.directory)

    # Background work

    @property
    def failures(self) -> Failures:
        return self._background.failures

    def submit(self, name: str, work: Callable[[], None]) -> Job:
        """Do work on the checkpoint with this name in the background."""
        return self._background.submit(name, work)

    def running_jobs(self) -> list[Job]:
        return self._background.running_jobs()

    def join(self) -> None:
        """Wait for the saves in flight. Raise no failure."""
        if isinstance(self.path, Path):
            for work in background.around(self.path):
                work.join_jobs()

    def join_checkpoint(self, name: str) -> None:
        """Wait for the work on one checkpoint. Raise no failure."""
        for job in self.running_jobs():
            if job.target.name == name:
                job.join()

    def join_uploads(self) -> None:
        """Wait for the saves in flight, and then for the mirror. Raise no failure."""
        self._background.join_jobs()
        self._background.join_uploads()

    def wait(self, mirror: bool = True) -> None:
        """Wait for the saves in flight and the uploads. Raise a failure that nobody heard of."""
        self._background.join_jobs()
        if mirror:
            self._background.join_uploads()
        self.failures.report_oldest()

    def wait_before_reading(self) -> None:
        """Wait for the save in flight. Raise if it failed, and nobody has heard of that."""
        if isinstance(self.path, Path):
            real_path = Path(os.path.realpath(self.path))
            for work in background.around(real_path):
                work.join_jobs()
                work.failures.report_first_of(work.failures.for_a_load(real_path))
