"""Begin a checkpoint: the first rank on each disk makes a draft, and tells the others where."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmweights.errors import CheckpointError, printable
from mmweights.format.records import Header
from mmweights.group import Group
from mmweights.mirror import guard
from mmweights.mirror.remote import Mirror
from mmweights.run import peers
from mmweights.store import fs, listing
from mmweights.store.draft import Draft, StepDraft, TreeDraft
from mmweights.store.request import SaveRequest
from mmweights.store.transaction import new_id
from mmweights.store.url import Location


class Begun(NamedTuple):
    """A checkpoint that has been begun, as one rank sees it."""

    header: Header
    target: Path  # Where it is to appear.
    path: Path  # Where its files are written.
    previous: Path | None  # The manifest of the newest checkpoint so far.
    draft: Draft | None  # Only the first rank on each disk has it, and publishes it.

    @staticmethod
    def of(draft: Draft) -> "Begun":
        return Begun(draft.header, draft.target, draft.path, draft.previous, draft)


class _DraftNames(NamedTuple):
    """A draft's paths within the run, which each rank may reach by another path."""

    target: str
    path: str
    previous: Path | None


class _DiskReport(NamedTuple):
    leader: int  # The first rank on this rank's disk.
    names: _DraftNames | None  # Only a leader has them.


def begin_tree(target: Path, replaces_file: bool, cleanup: ExitStack) -> Begun:
    draft = cleanup.enter_context(TreeDraft(target))
    draft.begin(replaces_file)
    return Begun.of(draft)


def begin_step(
    run: Path, mirror: Location | None, request: SaveRequest, group: Group, cleanup: ExitStack
) -> Begun:
    """Lock the run, admit the step and make its draft. `cleanup` closes the draft."""
    cleanup.enter_context(_advice_if_disk_is_full(run))
    draft = cleanup.enter_context(StepDraft(run))
    if group.size == 1:
        _admit(draft, mirror, request)
        return Begun.of(draft)

    def admit() -> Header:
        _admit(draft, mirror, request)
        # The metric may still be on a GPU. The others get it with the manifest.
        return replace(draft.header, metric=None)

    leader = _first_rank_on_this_disk(run, group) if mirror else 0
    header = group.broadcast("admit the step", admit)

    def report() -> _DiskReport:
        if group.rank != leader:
            return _DiskReport(leader, None)
        if group.rank != 0:
            draft.begin_on_other_disk(request, header)
        previous = draft.previous.relative_to(run) if draft.previous else None
        return _DiskReport(leader, _DraftNames(draft.target.name, draft.path.name, previous))

    names = group.reduce_scatter("make the drafts", report, _draft_of_each_leader)
    assert names
    with group.step("find the draft"):
        if group.rank != leader and not fs.wait_for_directory(run / names.path):
            raise CheckpointError(
                f"{run} is not shared: this rank cannot see what the first rank wrote there. "
                "Save to a directory that all ranks share, or pass mirror=."
            )
    if group.rank == leader:
        return Begun.of(draft)
    previous = run / names.previous if names.previous else None
    return Begun(header, run / names.target, run / names.path, previous, None)


def _admit(draft: StepDraft, mirror: Location | None, request: SaveRequest) -> None:
    checkpoints = draft.lock_and_scan(request.step)
    request = peers.settle(request, checkpoints)
    if not mirror:
        draft.begin(request, draft.new_header(request, checkpoints, []), checkpoints)
        return
    # With the disk empty, all depends on the mirror, which may have been emptied too.
    known = Mirror.at(mirror).known(ask_again=not checkpoints)
    header = draft.new_header(request, checkpoints, known)
    mirrored = guard.copy_for_save(Mirror.at(mirror), header, request, checkpoints)
    draft.begin(request, header, checkpoints, mirrored)


def _draft_of_each_leader(reports: list[_DiskReport]) -> list[_DraftNames | None]:
    return [reports[report.leader].names for report in reports]


def _first_rank_on_this_disk(run: Path, group: Group) -> int:
    """Find out once for each run. Each rank leaves a mark in its run, and looks for the others'."""
    key = "first rank on the disk", run
    if key not in group.cache:
        token = group.broadcast("name the marks", new_id)
        marks = [f".rank-{token}-{rank}" for rank in range(group.size)]
        try:
            with group.step("leave a mark"):
                os.makedirs(run / marks[group.rank])
            with group.step("look for marks"):
                fs.wait_for_directory(run / marks[0], 1.0)
                seen = set(fs.list_directory(run))
                first = next(rank for rank, mark in enumerate(marks) if mark in seen)
            group.cache[key] = first
        finally:
            with suppress(OSError):
                fs.remove_directory(run / marks[group.rank])
    return int(group.cache[key])


@contextmanager
def _advice_if_disk_is_full(run: Path) -> Iterator[None]:
    """Add to a full disk's error how many checkpoints the run holds, and how to keep fewer."""
    advice = "To keep fewer, pass keep=N, or run: mmweights prune RUN --keep N"
    try:
        yield
    except OSError as error:
        if error.errno in fs.FULL and advice not in str(error):  # Another rank may have added it.
            with suppress(OSError, CheckpointError):
                count = len(listing.scan(run))
                held = "1 checkpoint" if count == 1 else f"{count} checkpoints"
                error.strerror = f"{error.strerror}. {printable(str(run))} holds {held}. {advice}"
        raise
