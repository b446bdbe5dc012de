"""One new checkpoint, from taking the lock to retiring what it replaces."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import SupportsFloat

from mmweights.errors import CheckpointError, DamageError, log_done, printable
from mmweights.format.records import MAX_STEP, Header, Manifest
from mmweights.mirror.remote import Mirror
from mmweights.store import admission, fs, listing, retention, spare
from mmweights.store.admission import Claim
from mmweights.store.commit import Packed, Transaction, new_id
from mmweights.store.listing import Checkpoint
from mmweights.store.reader import read_header
from mmweights.store.retention import Policy, Rule, Sweep
from mmweights.store.url import Location


@dataclass(frozen=True)
class Request:
    """What a save asks of a run."""

    step: int | None = None
    metric: SupportsFloat | None = None  # Made a float only for the manifest, as that may wait.
    mode: str = "min"
    policy: Policy = field(default_factory=Policy)
    overwrite: bool = False
    model: int | None = None
    resumable: bool = False
    claim: Claim = field(default_factory=Claim)
    writer: tuple[str, int, int] | None = None  # Job, rank and call, if ranks save on their own.
    mirror: Location | None = None
    prefix: str = "step"
    keeps_later: bool = False  # With `overwrite`: they stay on the disk, and a load skips them.
    sweep: Sweep | None = None

    def header(self, step: int) -> Header:
        recorded = {f.name: getattr(self, f.name) for f in fields(Header) if hasattr(self, f.name)}
        recorded["step"] = step
        recorded["milestone"] = self.policy.is_milestone(step)
        recorded["rolling"] = bool(self.policy.rolling and self.policy.rolling.includes_this_save)
        recorded["keep_best"] = self.policy.keep_best
        return Header(**recorded, id=new_id(), time=time.time())


def _refusal(target: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"cannot save to {target}: {reason}")


class Draft(Transaction):
    """Enter it, begin, write data files into `path`, and commit. Closing removes what is left."""

    path: Path
    target: Path
    header: Header
    previous: Path | None = None  # The manifest of the newest checkpoint so far.

    def __init__(self, directory: Path, only: str | None = None) -> None:
        super().__init__(directory, only)
        # Ctrl-C can make the caller close a draft just as a background thread takes it over.
        self._turn, self._open = threading.RLock(), False
        self._began, self._is_shown = time.perf_counter(), False

    def _make(self, target: Path, header: Header, found: list[Checkpoint]) -> None:
        self.target, self.header = target, header
        self.previous = next((c.manifest for c in found if c.header), None)
        self.path = self.make_draft(header.id, target)
        self._open = True
        self.callback(self._discard)

    def _discard(self) -> None:
        with self._turn, suppress(OSError):  # The next save clears it.
            self._open = False
            spare.remove(self.path)

    def review(self, whole: Manifest) -> Manifest:
        """Return the manifest to commit, now that the files are written. This may still refuse."""
        return whole

    def show_first(self, manifest: Packed) -> None:
        """For a draft that is not durable yet. Then `commit` has only the syncs left to do."""
        if self.target.exists():
            self.make_durable(self.path)
            self.publish(self.path, self.header.id, manifest, self.target)
        else:
            self.show(self.path, manifest, self.target)
        self._is_shown = True

    def commit(self, manifest: Packed) -> None:
        with self._turn:
            if not self._open:
                raise CheckpointError(f"the save of {self.target} was interrupted")
            if not self.previous:  # No earlier save vouches for the path that leads here.
                self.sync_parents()
            if self._is_shown:
                self.make_durable(self.target)
            else:
                self.publish(self.path, self.header.id, manifest, self.target)
            log_done("Saved", self.header.step, self.target, manifest.size, self._began)
            self._retire_others()
            if self._is_shown:  # Its caller waits for the copy, a third of which goes on new pages.
                with suppress(OSError):
                    spare.make_like(self.target)
            self.warn_of_failures()

    def _retire_others(self) -> None:
        """Nothing else depends on a checkpoint that stands alone."""


class TreeDraft(Draft):
    """For a checkpoint that stands alone."""

    def __init__(self, target: Path) -> None:
        super().__init__(target.parent, target.name)
        self.target = target

    def begin(self, over_file: bool) -> None:
        target, is_directory = self.target, fs.is_directory(self.target, follow=False)
        if not (is_directory or over_file) and fs.stat(target):
            raise _refusal(target, "a checkpoint is a directory, and that is a file")
        if is_directory and listing.scan(target):
            raise _refusal(target, "it is a run that save_flat wrote")
        with suppress(DamageError):
            if is_directory and read_header(target).step is not None:
                raise _refusal(target, "it is a checkpoint that save_flat wrote")
        self.take_lock()
        found = listing.locate(target) if listing.is_checkpoint(target) else []
        self.clear_leftovers(found)
        self._make(target, Header(new_id(), time.time()), found)


class StepDraft(Draft):
    """For a step of a run."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._replaced: Checkpoint | None = None  # Unless the caller has asked to overwrite it.
        self.push(partial(_explain_full_disk, directory))

    def look(self, step: int | None = None) -> list[Checkpoint]:
        """Take the lock, and return those of the run's checkpoints that bear on this save."""
        if listing.is_checkpoint(self.directory):
            raise CheckpointError(
                f"cannot save into {self.directory}: it is one checkpoint, not a run. "
                f"Pass a run directory, such as {self.directory.parent}."
            )
        self.take_lock()
        self.clear_leftovers(found := listing.recent(self.directory, step))
        for checkpoint in found:  # A save that replaces a step may have been killed half way.
            usual = listing.directory_name(checkpoint.step, checkpoint.path.name.partition("-")[0])
            is_newest = checkpoint is next(c for c in found if c.step == checkpoint.step)
            if (
                checkpoint.header
                and is_newest
                and checkpoint.path.name == listing.second_name(usual)
            ):
                self.replace_directory(checkpoint.path, self.directory / usual)
                found = listing.recent(self.directory, step)
                break
        self.run.claim_spare()
        return found

    def begin(self, request: Request, found: list[Checkpoint]) -> None:
        self._request = request
        directory, step, metric = self.directory, request.step, request.metric
        mirror = Mirror.at(request.mirror) if request.mirror else None
        mirrored = mirror.known() if mirror else []
        if step is None:
            loadable = retention.not_rolled_back((found or listing.locate(directory)) + mirrored)
            step = max((c.step for c in loadable), default=0) + 1
        if step > MAX_STEP:
            raise CheckpointError(f"{directory} has no step after {step - 1}")
        same = next((c for c in found if c.step == step), None)
        header = _with_rollbacks(request.header(step), found + mirrored, request.overwrite)
        if not request.overwrite:
            if mirror:
                mirror.guard(header, found)
            if metric is not None and not listing.recorded_mode(found):
                found = self.run.history.scan(directory)
            valid, is_intact = retention.not_rolled_back(found), self.run.verified.recheck
            retires = request.policy.keep is not None
            admission.admit(directory, valid, header, request.claim, retires, is_intact)
            self._replaced = next((c for c in valid if c.step == step and c.header), None)
        if same and same.header:
            milestone = header.milestone or same.header.milestone
            rolling = header.rolling and same.header.rolling
            header = replace(header, milestone=milestone, rolling=rolling)
        target = same.path if same else directory / listing.directory_name(step, header.prefix)
        if fs.stat(target, follow=False) and not fs.is_directory(target, follow=False):
            raise _refusal(target, "it is a link or a file; remove it")
        self._make(target, header, found)

    def try_out(self) -> None:
        """Raise what any save would that needs this directory to be written to."""
        self.take_lock()
        spare.remove(self.make_draft(new_id(), self.directory / ".none"))

    def review(self, whole: Manifest) -> Manifest:
        return admission.replacement(self._replaced, whole, self.path) if self._replaced else whole

    def follow(self, request: Request, header: Header) -> None:
        """Begin, on another disk, the checkpoint that the first rank has begun."""
        self._request, found = request, self.look(header.step)
        self._make(
            self.directory / listing.directory_name(header.step or 0, header.prefix), header, found
        )

    def _retire_others(self) -> None:
        request, step = self._request, self.header.step or 0
        self.run.rule = Rule(step, request.policy, request.sweep)
        if request.overwrite and not request.keeps_later:
            # Not housekeeping: a load would prefer these.
            for later in retention.after(self.run.history.scan(self.directory), step):
                self.retire(later.path)
        if request.policy.retires:
            with self.housekeeping(self.directory):
                self.run.verified.add(self.target)
        self.apply_rule()


def _explain_full_disk(run: Path, kind: object, error: BaseException | None, _: object) -> None:
    if not isinstance(error, OSError) or error.errno not in fs.FULL:
        return
    advice = "To keep fewer, pass keep=N, or run: mmweights prune RUN --keep N"
    with suppress(OSError, CheckpointError):
        if advice not in str(error):  # Another rank may have said so.
            count = len(listing.scan(run))
            held = f"{count} checkpoint{'' if count == 1 else 's'}"
            error.strerror = f"{error.strerror}. {printable(str(run))} holds {held}. {advice}"


def _with_rollbacks(header: Header, found: list[Checkpoint], overwrite: bool) -> Header:
    """A mirror drops later steps only after a while. Until then these have a load skip them."""
    older = [c.header for c in found if c.header]
    rollbacks = {back for other in older for back in other.rollbacks}
    if later := [h.time for h in older if overwrite and (h.step or 0) > (header.step or 0)]:
        rollbacks.add((header.step or 0, max(header.time, *later)))
    return replace(header, rollbacks=tuple(sorted(rollbacks, key=lambda back: back[1])[-8:]))
