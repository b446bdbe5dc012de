"""Make a checkpoint appear whole or not at all, and make it disappear the same way.

The order of calls follows from three invariants:

1. A manifest is visible only when it and the files that it names are durable.
2. Nothing is retired until the checkpoint that replaces it is durable.
3. A file is deleted or reused only when no manifest that could survive a power cut names it.
"""

import errno
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from mmweights.errors import CheckpointError, log, log_done, warn
from mmweights.format.manifest import checksum, encode
from mmweights.format.records import DATA_FILE, MANIFEST, Manifest
from mmweights.store import fs, listing, retention, spare
from mmweights.store.listing import RETIRED, Checkpoint
from mmweights.store.lock import Lock, is_abandoned, signature
from mmweights.store.reader import read_manifest
from mmweights.store.retention import Policy
from mmweights.store.run import Run, retry_if_disk_full

_HIDDEN = re.compile(
    r"(?P<prefix>\.[0-9a-f]{16}|)\.(?:new|old-(?P<was>[a-z]+-[0-9]+|))-(?P<id>[0-9a-f]{8})"
    r"-[0-9a-f]{8}-[0-9]{1,9}|\.removed-[0-9a-f]{8}"  # The last from the Lightning plugin of 0.1.0.
)
_LOCK = re.compile(r"(\.[0-9a-f]{16})\.lock")
_STILL_OPEN = (".nfs", ".fuse_hidden", ".smbdelete")  # What a deleted file is called meanwhile.
_NO_RENAME = fs.UNSUPPORTED | {errno.EMFILE, errno.EPERM, errno.EXDEV}  # gcsfuse says EMFILE.


def new_id() -> str:
    return secrets.token_hex(4)


def _prefix(name: str) -> str:
    # Not the name itself: other tools take whatever contains it for one of their checkpoints.
    return f".{checksum(os.fsencode(name)):016x}"


class Packed(NamedTuple):
    """A manifest's bytes, and what a commit needs to know of it."""

    data: bytes
    size: int = 0
    aliases: Mapping[str, str] = MappingProxyType({})

    @staticmethod
    def of(whole: Manifest) -> "Packed":
        return Packed(encode(whole), whole.size, whole.aliases)


class Transaction(ExitStack):
    """The right to change a run, or one checkpoint with no run around it, until it is closed."""

    lock: Lock | None = None

    def __init__(self, directory: Path, only: str | None = None) -> None:
        super().__init__()
        self.prefix = _prefix(only) if only else ""
        self.directory, self.run = directory, Run.at(directory)
        self.failures: list[OSError] = []  # Of housekeeping.
        self._synced = False  # Whether all the checkpoints that we can see are durable.

    def take_lock(self, only_removing: bool = False) -> None:
        if (key := (threading.get_ident(), self.prefix)) in self.run.writers:
            raise CheckpointError(
                f"cannot save into {self.directory}: this thread is in the middle of a save there. "
                "In a signal handler, set a flag and save from the training loop."
            )
        self.callback(self.run.writers.pop, key, None)
        self.run.writers[key] = self
        retry_if_disk_full(self.directory, partial(_make_directories, self.directory))
        path = self.directory / f"{self.prefix}.lock"
        try:
            self.lock = retry_if_disk_full(self.directory, partial(Lock, path))
            self.callback(self.lock.release)
        except OSError as error:
            # A lock file that cannot be made is held by nobody, and this is how room is made.
            if not (only_removing and error.errno in fs.FULL):
                raise

    @contextmanager
    def housekeeping(self, path: Path) -> Iterator[None]:
        """Work that training does not depend on. The next transaction finds what is left of it."""
        try:
            yield
        except OSError as error:
            error.filename = str(path)
            self.failures.append(error)

    def warn_of_failures(self) -> None:
        failures, self.failures = self.failures, []
        for error in failures:
            if (problem := f"{error.filename}: {error.strerror}") not in self.run.warned:
                self.run.warned.add(problem)
                warn(f"Could not tidy up {problem}. Later saves will try again.")

    def _hidden(self, kind: str, checkpoint_id: str) -> Path:
        return self.directory / f"{self.prefix}.{kind}-{checkpoint_id}-{signature()}"

    def _work_in_progress(self, names: list[str]) -> dict[Path, re.Match[str]]:
        matches = filter(None, map(_HIDDEN.fullmatch, names))
        return {self.directory / match[0]: match for match in matches}

    def clear_leftovers(self, found: list[Checkpoint]) -> None:
        """Remove what writers that failed or were killed left behind, under any name."""
        names = fs.list_directory(self.directory)
        dotted = [name for name in names if name[0] == "."]
        hidden = self._work_in_progress(dotted)
        with ExitStack() as held:
            locks = {self.prefix: self.lock}
            for match in filter(None, map(_LOCK.fullmatch, dotted)):
                if match[1] not in locks:
                    with self.housekeeping(self.directory / match[0]):
                        locks[match[1]] = lock = Lock(self.directory / match[0], wait=False)
                        held.callback(lock.release)
            dead = [p for p, m in hidden.items() if _is_dead(p, m, locks.get(m["prefix"]))]
            if dead:
                fs.sync_directory(self.directory)  # Their last rename may not be durable yet.
            for directory in dead:
                with self.housekeeping(directory):
                    self._empty(directory, hidden[directory]["was"])
            if others := {hidden[path]["prefix"] for path in dead} - {self.prefix, "", None}:
                targets = (self.directory / name for name in names if _prefix(name) in others)
                found = found + [c for t in targets if t.is_dir() for c in listing.locate(t)]
        for checkpoint in found:
            if checkpoint.header and not checkpoint.is_link:
                with self.housekeeping(checkpoint.path):
                    self._remove_strays(checkpoint.path, checkpoint.header.id)
        for directory in () if self.prefix else listing.half_retired(self.directory, names):
            with self.housekeeping(directory):
                _clear_marked(directory)

    def _empty(self, hidden: Path, was: str | None) -> None:
        """Delete a hidden directory. Files that others put in a checkpoint go back to its name."""
        if spare.remove(hidden) or not was or fs.stat(self.directory / was, follow=False):
            return
        if theirs := [n for n in fs.list_directory(hidden) if not n.startswith(_STILL_OPEN)]:
            if listing.looks_copied(theirs):  # Such as manifest.msgpack.md5.
                _write(hidden / RETIRED, b"", sync=False)
            fs.sync_directory(hidden)
            fs.rename(hidden, self.directory / was)

    def _remove_strays(self, directory: Path, checkpoint_id: str) -> None:
        """Delete data files of the checkpoint that this one replaced, or that failed to."""
        matches = filter(None, map(DATA_FILE.fullmatch, fs.list_directory(directory)))
        strays = [match for match in matches if match[2] != checkpoint_id]
        if not strays:
            return
        # In this order, a file that an unlocked writer is moving in is either still in
        # progress or already named by the manifest.
        busy = {m["id"] for m in self._work_in_progress(fs.list_directory(self.directory)).values()}
        try:
            named = {file.name for file in read_manifest(directory / MANIFEST).files}
        except CheckpointError:
            return
        fs.sync_directory(directory)
        for match in strays:
            if match[0] not in named and match[2] not in busy:
                fs.unlink(directory / match[0])

    def make_draft(self, checkpoint_id: str, target: Path) -> Path:
        """Make the draft: the hidden directory that a checkpoint is written in."""
        draft, trial = self._hidden("new", checkpoint_id), self._hidden("old-", checkpoint_id)
        if fs.is_directory(target, follow=False):
            retry_if_disk_full(self.directory, partial(fs.make_directory, draft))
            return draft
        # Find out now whether the commit can work. Some mounts rename only empty directories.
        try:
            retry_if_disk_full(self.directory, partial(fs.make_directory, trial))
            retry_if_disk_full(self.directory, partial(_write, trial / MANIFEST, b"", sync=False))
            _require_rename(trial, draft)
        except BaseException:
            with suppress(OSError):
                spare.remove(trial)
            raise
        return draft

    def show(self, draft: Path, manifest: Packed, target: Path) -> None:
        """Have a checkpoint appear before it is durable, under a name that is free.

        This gives up the first invariant alone: after a power cut a load may find it damaged.
        """
        _complete(draft, manifest, sync=False)
        retry_if_disk_full(self.directory, partial(fs.rename, draft, target))

    def make_durable(self, target: Path) -> None:
        files = [target / name for name in listing.own_files(target)]
        for file in files:
            fs.sync_path(file)
        for folder in (*{file.parent for file in files}, self.directory):
            fs.sync_directory(folder)

    def publish(self, draft: Path, checkpoint_id: str, manifest: Packed, target: Path) -> None:
        """Publish a draft whose data files are durable."""
        _complete(draft, manifest, sync=True)
        _copy_modes(target, draft)
        self._synced = True  # Once this has returned, and nobody retires anything if it raises.
        if fs.is_directory(target, follow=False) and (manifest.aliases or _has_aliases(target)):
            # The old and the new have files of one name, so they stand side by side in the run.
            second = target.with_name(listing.second_name(target.name))
            fs.sync_directory(draft)
            retry_if_disk_full(self.directory, partial(fs.rename, draft, second))
            self.replace_directory(second, target)
            return
        if not fs.is_directory(target, follow=False):
            fs.sync_directory(draft)
            fs.unlink(target)  # No rename puts a directory in the place of a file or a link.
            retry_if_disk_full(self.directory, partial(fs.rename, draft, target))
            fs.sync_directory(self.directory)
            return
        # A rename cannot replace a directory, but it can replace the manifest. Data files have
        # the checkpoint's id in their names, so the old and the new can stand side by side.
        for name in filter(DATA_FILE.fullmatch, fs.list_directory(draft)):
            fs.rename(draft / name, target / name)
        fs.sync_directory(target)
        fs.rename(draft / MANIFEST, target / MANIFEST)
        fs.sync_directory(target)
        fs.sync_directory(self.directory)  # Whoever made the directory may have died too soon.
        with self.housekeeping(target):
            fs.unlink(target / RETIRED)
            self._remove_strays(target, checkpoint_id)
            fs.remove_directory(draft)

    def replace_directory(self, new: Path, target: Path) -> None:
        """Replace a directory by a checkpoint of the run. Other people's files move across."""
        fs.sync_directory(self.directory)
        old = self._hidden("old-", new_id())
        if fs.is_directory(target, follow=False):
            own = {Path(name).parts[0] for name in (*listing.own_files(target), RETIRED)}
            for name in set(fs.list_directory(target)) - own:
                if not fs.stat(new / name, follow=False):
                    fs.rename(target / name, new / name)
                elif not fs.is_directory(target / name, follow=False):
                    fs.unlink(target / name)
            fs.rename(target, old)
        fs.rename(new, target)
        fs.sync_directory(self.directory)
        with self.housekeeping(target):
            fs.unlink(old / RETIRED)
            spare.remove(old)

    def retire(self, checkpoint: Path, reuse: bool = False) -> None:
        """Take a checkpoint out of the run. Files that others put in its directory stay."""
        if not self._synced:
            fs.sync_directory(self.directory)  # The newest one's writer may have died too soon.
            self._synced = True
        self.run.verified.pop(checkpoint.name, None)
        began, size = time.perf_counter(), _size(checkpoint)
        self._take_out(checkpoint, reuse)
        named = listing.STEP_NAME.fullmatch(checkpoint.name)
        log_done("Retired", int(named[1]) if named else None, checkpoint, size, began)

    def _take_out(self, checkpoint: Path, reuse: bool) -> None:
        if not fs.is_directory(checkpoint, follow=False):
            fs.unlink(checkpoint)  # The link, never what it points to.
            fs.sync_directory(self.directory)
            return
        if not fs.may_change(checkpoint):  # Renaming it would only hide it.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(checkpoint))
        retired = self._hidden(f"old-{'' if self.prefix else checkpoint.name}", new_id())
        try:
            fs.rename(checkpoint, retired)
        except FileNotFoundError:
            return
        except OSError as error:
            # A lower layer of an image cannot be renamed, and a full disk has no room for a name.
            if error.errno not in (errno.EXDEV, *fs.FULL):
                raise
            fs.rename(checkpoint / MANIFEST, checkpoint / RETIRED)
            _clear_marked(checkpoint)
            return
        fs.sync_directory(self.directory)
        with self.housekeeping(checkpoint):
            if reuse and self.lock and self.lock.held:
                spare.adopt(retired)
            self._empty(retired, checkpoint.name)

    def retire_expired(
        self, found: list[Checkpoint], policy: Policy, reuse: bool = False
    ) -> list[Checkpoint]:
        expired = retention.expired(found, policy, self.run.verified.is_intact)
        uploads = self.run.uploads.copy().values()
        expired = [c for c in expired if not any(own.holds(c.path) for own in uploads)]
        for checkpoint in expired:
            with self.housekeeping(checkpoint.path):
                self.retire(checkpoint.path, reuse and checkpoint is expired[-1])
        return expired

    def apply_rule(self) -> None:
        """After a commit, and again after an upload for which a checkpoint was spared."""
        if (rule := self.run.rule) and rule.policy.retires:
            with self.housekeeping(self.directory):
                # Any that are later are damaged, and must not count against the new one.
                earlier = [c for c in self.run.history.scan(self.directory) if c.step <= rule.step]
                self.retire_expired(earlier, rule.policy, reuse=True)
                if rule.sweep:
                    rule.sweep(self.directory, rule.step, rule.policy)

    def sync_parents(self) -> None:
        """Make the path to the directory durable: whoever made it, us included, has not."""
        inner = Path(os.path.realpath(self.directory))
        for outer in inner.parents:
            if os.path.ismount(inner):
                return
            fs.sync_directory(outer)
            inner = outer


def prune(directory: Path, policy: Policy, dry_run: bool) -> list[Checkpoint]:
    """Apply retention as a save would, and give back the spare. Return what went."""
    with Transaction(directory) as change:
        if dry_run:
            return retention.expired(listing.scan(directory), policy, change.run.verified.is_intact)
        change.take_lock(only_removing=True)
        with change.housekeeping(directory / spare.NAME):
            spare.remove(directory / spare.NAME)
        change.clear_leftovers(found := listing.scan(directory))
        expired = change.retire_expired(found, policy)
        if change.failures:
            raise change.failures[0]
        return expired


def roll_back(directory: Path, step: int) -> list[Checkpoint]:
    """Drop the checkpoints after a step, and return them."""
    with Transaction(directory) as change:
        change.take_lock(only_removing=True)
        for checkpoint in (later := retention.after(listing.scan(directory), step)):
            change.retire(checkpoint.path)
        change.warn_of_failures()
        return later


def remove(checkpoint: Path) -> None:
    """Take away a checkpoint that stands alone, all at once, or a file or a link of that name."""
    if fs.stat(checkpoint, follow=False):
        with Transaction(checkpoint.parent, checkpoint.name) as change:
            with change.housekeeping(checkpoint):
                change.take_lock(only_removing=True)
                change.clear_leftovers([])
                change.retire(checkpoint)
            change.warn_of_failures()


def _complete(draft: Path, manifest: Packed, sync: bool) -> None:
    """The manifest first, since only it shows that a file with an alias is ours."""
    _write(draft / MANIFEST, manifest.data, sync)
    for alias, name in manifest.aliases.items():
        if fs.stat(draft / name):  # Or it is on another rank's disk.
            _make_directories((draft / alias).parent)
            fs.rename(draft / name, draft / alias)
            for folder in Path(alias).parents[:-1] if sync else ():
                fs.sync_directory(draft / folder)


def _copy_modes(old: Path, draft: Path) -> None:
    """Give a draft the permissions of the checkpoint or the file that it is to replace."""
    if fs.is_file(old):
        file_mode = fs.mode_of(old) or 0
        folder_mode = file_mode | (file_mode & 0o444) >> 2  # Whoever may read may enter.
    elif fs.stat(old / MANIFEST):
        folder_mode, file_mode = fs.mode_of(old) or 0, 0o666
        for name in listing.own_files(old):
            file_mode &= fs.mode_of(old / name) or file_mode
    else:
        return
    for name in listing.own_files(draft):
        file = fs.stat(draft / name)
        if file and file.st_nlink == 1:  # Any other belongs to more checkpoints than this.
            fs.set_mode(draft / name, file_mode)
    fs.set_mode(draft, folder_mode | 0o700)


def _has_aliases(checkpoint: Path) -> bool:
    return not all(map(listing.is_ours, listing.own_files(checkpoint)))


def _size(checkpoint: Path) -> int:
    """For the log alone."""
    with suppress(OSError):
        if log.isEnabledFor(logging.INFO):
            return sum((checkpoint / name).stat().st_size for name in listing.own_files(checkpoint))
    return 0


def _is_dead(hidden: Path, name: re.Match[str], lock: Lock | None) -> bool:
    return not name["id"] or bool(lock and lock.rules_out(hidden)) or is_abandoned(hidden)


def _clear_marked(directory: Path) -> None:
    """Delete a checkpoint where it stands, once its manifest has become the mark."""
    fs.sync_directory(directory)
    spare.remove(directory)
    if fs.list_directory(directory) == [RETIRED]:
        fs.sync_directory(directory)
        fs.unlink(directory / RETIRED)
        fs.remove_directory(directory)


def _write(path: Path, data: bytes, sync: bool) -> None:
    fd = fs.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        if data:
            retry_if_disk_full(path.parent.parent, partial(fs.write, fd, memoryview(data), 0))
        if sync:
            fs.sync_file(fd)
    finally:
        fs.close(fd)


def _require_rename(source: Path, target: Path) -> None:
    try:
        retry_if_disk_full(source.parent, partial(fs.rename, source, target))
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise CheckpointError(
            f"cannot save into {source.parent}: its filesystem cannot rename a directory "
            f"({error.strerror}), so no checkpoint could appear whole. Save to a local disk, and "
            "pass this directory or its bucket's URL as mirror=."
        ) from None


def _make_directories(directory: Path) -> None:
    if fs.is_directory(directory):
        return
    if directory.parent != directory:
        _make_directories(directory.parent)
    try:
        fs.make_directory(directory)
    except FileExistsError:
        if not fs.is_directory(directory):
            raise CheckpointError(f"cannot save into {directory}: it is not a directory") from None
