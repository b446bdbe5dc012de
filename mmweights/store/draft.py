"""One new checkpoint on one disk, from taking the lock to retiring what it replaces."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf, nextafter
from pathlib import Path
from typing import TypeVar, cast

from mmweights.errors import CheckpointError, DamageError, log_done
from mmweights.format.records import MAX_STEP, OVERWRITE, Header, Manifest, Rollback
from mmweights.store import admission, commit, fs, leftovers, listing, removal, room, spare
from mmweights.store.admission import Copy
from mmweights.store.checkpoint import (
    Checkpoint,
    best_in_mirror,
    directory_name,
    later_than,
    not_rolled_back,
    recorded_mode,
    rollback_to,
    rollbacks_of,
    second_name,
    with_marks,
)
from mmweights.store.commit import Packed
from mmweights.store.directory import Retention
from mmweights.store.manifests import read_header
from mmweights.store.request import SaveRequest
from mmweights.store.rollbacks import essential
from mmweights.store.transaction import Transaction, new_id

_AnyDraft = TypeVar("_AnyDraft", bound="Draft")
_MOST_ROLLBACKS = 8  # That a header records. The run's marks have them all.


class Draft:
    """Begin it, write data files into `path`, publish it, and close it.

    Closing releases the lock, and removes the draft unless it was published.
    """

    path: Path
    target: Path
    header: Header
    previous: Path | None = None  # The manifest of the newest checkpoint so far.

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._began = time.perf_counter()
        self._is_open = False
        self._is_visible = False
        # Ctrl-C can make the caller close a draft just as a background thread takes it over.
        self._turn = threading.RLock()

    def __enter__(self: _AnyDraft) -> _AnyDraft:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transaction.close()

    def review(self, manifest: Manifest) -> Manifest:
        """Return the manifest to publish, now that the files are written. This may still refuse."""
        return manifest

    def publish_unsynced(self, manifest: Packed) -> None:
        """Have the checkpoint appear before its files are durable. `publish` then only syncs."""
        if self.target.exists():  # What it replaces must not go before it is durable.
            commit.make_durable(self.path)
            commit.publish(self._transaction, self.path, self.header.id, manifest, self.target)
        else:
            commit.publish_unsynced(self.path, manifest, self.target)
        self._is_visible = True

    def publish(self, manifest: Packed) -> None:
        """Make the checkpoint visible and durable."""
        with self._while_open():
            if not self.previous:  # No earlier save vouches for the path that leads here.
                commit.sync_parents(self._transaction.directory)
            if self._is_visible:
                commit.make_durable(self.target)
            else:
                commit.publish(self._transaction, self.path, self.header.id, manifest, self.target)
            log_done("Saved", self.header.step, self.target, manifest.size, self._began)

    def retire_expired(self, is_in_use: removal.InUse) -> None:
        """Retire what the published checkpoint makes unneeded, and warn of failed housekeeping."""
        with self._while_open():
            self._retire_others(is_in_use)
            # The caller of a save that appears early waits for its copy. New pages would take a
            # third of that time, so prepare the next save's files now.
            if self._is_visible:
                with suppress(OSError):
                    spare.make_like(self.target)
            self._transaction.warn_of_failures()

    def _retire_others(self, is_in_use: removal.InUse) -> None:
        """Do nothing, as no other checkpoint depends on one that has no run around it."""

    def _make(self, target: Path, header: Header, checkpoints: list[Checkpoint]) -> None:
        self.target = target
        self.header = header
        self.previous = next((c.manifest for c in checkpoints if c.header), None)
        self.path = commit.make_draft(self._transaction, header.id, target)
        self._is_open = True
        self._transaction.before_close(self._discard)

    def _discard(self) -> None:
        with self._turn, suppress(OSError):  # The next save clears it.
            self._is_open = False
            spare.remove(self.path)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._turn:
            if not self._is_open:
                raise CheckpointError(f"the save of {self.target} was interrupted")
            yield


class TreeDraft(Draft):
    """The draft of a checkpoint with no run around it, as `save` and Lightning write."""

    def __init__(self, target: Path) -> None:
        super().__init__(Transaction(target.parent, only=target.name))
        self.target = target

    def begin(self, replaces_file: bool) -> None:
        target = self.target
        if fs.is_directory(target, follow=False):
            _refuse_if_from_save_flat(target)
        elif not replaces_file and fs.stat(target):
            raise _refusal(target, "a checkpoint is a directory, and that is a file")
        self._transaction.take_lock()
        replaced = listing.locate(target) if listing.is_checkpoint(target) else []
        leftovers.clear(self._transaction, replaced)
        self._make(target, Header(new_id(), time.time()), replaced)


def _refuse_if_from_save_flat(directory: Path) -> None:
    if listing.scan(directory):
        raise _refusal(directory, "it is a run that save_flat wrote")
    with suppress(DamageError):
        if read_header(directory).step is not None:
            raise _refusal(directory, "it is a checkpoint that save_flat wrote")


def _refusal(target: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"cannot save to {target}: {reason}")


class StepDraft(Draft):
    """The draft of a run's step. Call `lock_and_scan`, `new_header` and `begin`, in that order."""

    def __init__(self, run: Path) -> None:
        super().__init__(Transaction(run))
        self._run = run
        self._request = SaveRequest()
        self._rollbacks: list[Rollback] = []
        self._replaced: tuple[Copy, Checkpoint] | None = None  # Unless the save may overwrite it.

    def lock_and_scan(self, step: int | None = None) -> list[Checkpoint]:
        """Take the lock, and return those of the run's checkpoints that bear on this save.

        What a killed save left behind is first cleared or, if it was complete, put in its place.
        """
        if listing.is_checkpoint(self._run):
            raise CheckpointError(
                f"cannot save into {self._run}: it is one checkpoint, not a run. "
                f"Pass a run directory, such as {self._run.parent}."
            )
        self._transaction.take_lock()
        checkpoints = listing.recent(self._run, step)
        leftovers.clear(self._transaction, checkpoints)
        if unfinished := _under_second_name(checkpoints):
            commit.replace_directory(self._transaction, unfinished.path, _usual_path(unfinished))
            checkpoints = listing.recent(self._run, step)
        room.claim_spare(self._transaction.known.real_path)
        return checkpoints

    def new_header(
        self,
        request: SaveRequest,
        checkpoints: list[Checkpoint],
        elsewhere: list[Checkpoint] | None,
    ) -> Header:
        """Return a request's header.

        `elsewhere` has the run's checkpoints in other places, or is None if those are not known.
        """
        are_all_known = elsewhere is not None
        elsewhere = elsewhere or []
        step = request.step
        if step is None:
            loadable = not_rolled_back((checkpoints or listing.locate(self._run)) + elsewhere)
            step = max((checkpoint.step for checkpoint in loadable), default=0) + 1
        if step > MAX_STEP:
            raise CheckpointError(f"{self._run} has no step after {step - 1}")
        known = checkpoints + elsewhere
        now = _time_of_save(step, known)
        self._rollbacks = rollbacks_of(known)
        if request.overwrite:
            self._add_rollback(step, request, now, not_rolled_back(known), are_all_known)
        policy = request.policy
        earlier = [checkpoint for checkpoint in elsewhere if checkpoint.step < step]
        return Header(
            id=new_id(),
            time=now,
            step=step,
            metric=cast("float | None", request.metric),  # The save makes it a float in the end.
            mode=request.mode,
            model=request.provenance.model,
            writer=request.writer,
            milestone=policy.is_milestone(step),
            rolling=bool(policy.rolling and policy.rolling.includes_this_save),
            resumable=request.provenance.resumable,
            keep_best=policy.keep_best,
            prefix=request.style.prefix,
            # These take effect as the checkpoint appears, which is before their marks can.
            rollbacks=tuple(self._rollbacks[-_MOST_ROLLBACKS:]),
            origin=OVERWRITE if request.overwrite else None,
            best_in_mirror=best_in_mirror(checkpoints, earlier) if policy.keep_best else None,
        )

    def _add_rollback(
        self,
        step: int,
        request: SaveRequest,
        now: float,
        checkpoints: list[Checkpoint],
        are_all_known: bool,
    ) -> None:
        """Record the roll-back that a save with `overwrite` makes, if it drops anything."""
        readable = [checkpoint for checkpoint in checkpoints if checkpoint.header]
        start = request.goes_on_from
        if start is not None and start < step and any(c.step > start for c in readable):
            last_kept = start
        elif not are_all_known or any(c.mirror and c.step == step for c in readable):
            # The mirror's save of this step is dropped too, even if this one never gets there.
            last_kept = max(step - 1, 0)
        elif any(checkpoint.step > step for checkpoint in readable):
            last_kept = step
        else:
            return
        self._rollbacks = essential([*self._rollbacks, rollback_to(last_kept, now, readable)])

    def begin(
        self,
        request: SaveRequest,
        header: Header,
        checkpoints: list[Checkpoint],
        elsewhere: Copy | None = None,
    ) -> None:
        """Admit the step here and in another copy of the run, and make its draft. Or refuse it."""
        self._request = request
        same_step = next((c for c in checkpoints if c.step == header.step), None)
        if not request.overwrite and request.metric is not None and not recorded_mode(checkpoints):
            # An older checkpoint may have recorded a mode.
            checkpoints = self._transaction.known.history.scan(self._run)
        earlier_rollbacks = frozenset(() if request.overwrite else self._rollbacks)
        standing = not_rolled_back(with_marks(checkpoints, earlier_rollbacks))
        here = Copy.on_disk(self._run, standing, self._transaction.known.verified.recheck)
        copies = [here, elsewhere] if elsewhere else [here]
        if not request.overwrite:
            admission.admit(copies, header, request)
        for copy in copies:
            old = copy.at_step(header.step)
            if old and old.header:
                header = _as_successor(header, old.header, request)
                self._replaced = None if request.overwrite else (copy, old)
        target = same_step.path if same_step else self._path_for(header)
        if fs.stat(target, follow=False) and not fs.is_directory(target, follow=False):
            raise _refusal(target, "it is a link or a file; remove it")
        self._make(target, header, checkpoints)

    def begin_on_other_disk(self, request: SaveRequest, header: Header) -> None:
        """Take the lock, and make the draft of a step that was admitted somewhere else."""
        self._request = request
        self._rollbacks = list(header.rollbacks)
        checkpoints = self.lock_and_scan(header.step)
        self._make(self._path_for(header), header, checkpoints)

    def try_out(self) -> None:
        """Raise what any save would that needs this directory to be written to."""
        self._transaction.take_lock()
        spare.remove(commit.make_draft(self._transaction, new_id(), self._run / ".none"))

    def review(self, manifest: Manifest) -> Manifest:
        if not self._replaced:
            return manifest
        copy, old = self._replaced
        return admission.replacement(copy, old, manifest, self.path)

    def _path_for(self, header: Header) -> Path:
        return self._run / directory_name(header.step or 0, header.prefix)

    def _retire_others(self, is_in_use: removal.InUse) -> None:
        request = self._request
        known = self._transaction.known
        step = self.header.step or 0
        known.last_retention = Retention(step, request.policy)
        if self._rollbacks:
            with self._transaction.housekeeping(self._run):
                commit.mark_rollbacks(self._transaction, self._rollbacks)
        if request.overwrite and not request.style.keeps_later:
            # This is not housekeeping, since a load would prefer these.
            for later in later_than(step, known.history.scan(self._run)):
                commit.retire(self._transaction, later.path)
        if request.policy.retires:
            with self._transaction.housekeeping(self._run):
                known.verified.trust(self.target)
        removal.apply_last_retention(self._transaction, is_in_use)


def _usual_path(checkpoint: Checkpoint) -> Path:
    prefix = checkpoint.path.name.partition("-")[0]
    return checkpoint.path.with_name(directory_name(checkpoint.step, prefix))


def _under_second_name(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Return a checkpoint whose save was killed just before it took an older one's place."""
    steps_seen = set()
    for checkpoint in checkpoints:
        is_newest_of_its_step = checkpoint.step not in steps_seen
        steps_seen.add(checkpoint.step)
        has_second_name = checkpoint.path.name == second_name(_usual_path(checkpoint).name)
        if checkpoint.header and is_newest_of_its_step and has_second_name:
            return checkpoint
    return None


def _time_of_save(step: int, checkpoints: list[Checkpoint]) -> float:
    """Return the time now, but after the run's roll-backs and after earlier saves of this step.

    Those are told from a new save by their times, and this machine's clock may be behind.
    """
    earlier = [when for _, when in rollbacks_of(checkpoints)]
    earlier += [c.header.time for c in checkpoints if c.header and c.step == step]
    return max(time.time(), nextafter(max(earlier, default=0), inf))


def _as_successor(new: Header, old: Header, request: SaveRequest) -> Header:
    """Return a header with what it takes over from an earlier save of its step."""
    new = replace(
        new, milestone=new.milestone or old.milestone, rolling=new.rolling and old.rolling
    )
    if not request.overwrite and admission.is_own(old, new, request.provenance):
        return replace(new, origin=old.first_id)
    return new
