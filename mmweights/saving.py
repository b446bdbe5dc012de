"""save_flat and save. A save takes the same steps for one rank as for many: see `add_to_run`."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from torch import Tensor

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, warn_of_divergence
from mmweights.group import ALONE, Group
from mmweights.mirror.sync import Goal
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import rank_and_world_size, world_group
from mmweights.ranks.solo import LoneSave
from mmweights.run import Run, opening_step
from mmweights.run.jobs import Job
from mmweights.run.peers import AlreadySavedError
from mmweights.run.uploads import Ticket
from mmweights.saved import Costs, Saved
from mmweights.state import capture, reentry, wrappers
from mmweights.state.capture import Snapshot
from mmweights.state.live import Live, Models, modules_in
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.request import Provenance, SaveRequest
from mmweights.store.windows import Progress
from mmweights.tensors.writer import Timing, WriteOptions
from mmweights.transfer.devices import QueuedScalar, follow_queued_work
from mmweights.writing import Writing


def save_flat(
    model: Models,
    opt: Any = None,
    path: StrPath = "checkpoints",
    *,
    step: int | None = None,
    extra: Mapping[str, Any] | None = None,
    info: Mapping[str, Any] | None = None,
    keep: int | None = None,
    metric: SupportsFloat | None = None,
    mode: Literal["min", "max"] = "min",
    keep_best: int = 1,
    keep_every: int | None = None,
    keep_optimizer: int | None = None,
    mirror: StrPath | None = None,
    overwrite: bool = False,
    blocking: bool = True,
    overlap: bool = False,
    group: Any = None,
    share: bool = True,
    safetensors: bool = False,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Saved:
    """Add a checkpoint of a model, its optimizer and the random number generators to a run.

    Args:
        model: A module, or a dict or list of them.
        opt: An optimizer, or a dict or list of them.
        path: The run directory, which is made if need be.
        step: Steps completed. By default, the newest checkpoint's plus one.
        extra: Plain values, generators, and objects with `state_dict` and `load_state_dict`.
        info: Plain values that describe the checkpoint, such as a config. No load puts them back.
        keep: How many of the newest checkpoints stay. By default, all do.
        metric: This checkpoint's score.
        mode: Whether a lower or a higher metric is better.
        keep_best: How many of the best checkpoints stay besides.
        keep_every: Steps that are multiples of this are never retired.
        keep_optimizer: How many of the newest keep their optimizer's state. By default, all do.
        mirror: A bucket's URL or a directory, which gets a copy in the background.
        overwrite: Replace this step whatever it holds, and drop the later checkpoints.
        blocking: If false, return once the bytes are copied, and commit in the background.
        overlap: With `blocking=False`, return at once, and copy parameters and optimizer state
            beside the next forward and backward. The optimizer's next step waits for the copy.
        group: A process group whose ranks all make this call. For a sharded model, it is by default
            all ranks. The first rank's `metric`, `overwrite` and rules for keeping hold for all.
        share: Hard-link frozen tensors that have not changed since the last checkpoint.
        safetensors: Make the weight files valid safetensors, with a model's config beside them.
        io: Map the files, write them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all, from any thread.
    """
    costs = Costs()
    ranks = connect(group, modules_in(model))
    with arguments.collector_paused():
        with opening_step(ranks, "capture"):  # One rank's mistake must not leave the rest waiting.
            directory = arguments.to_path(path)
            run = Run(directory, arguments.to_mirror(mirror, directory))
            options = WriteOptions(
                io=arguments.io_mode(io),
                progress=arguments.reporter(progress),
                timing=_timing(blocking, overlap),
                share=arguments.flag(share, "share"),
                safetensors=arguments.flag(safetensors, "safetensors"),
            )
            if options.timing is Timing.OVERLAP:
                follow_queued_work()  # Before the metric and the gradients are read.
            request = SaveRequest(
                step=None if step is None else arguments.whole_number(step, "step", 0),
                metric=to_metric(metric),
                mode=arguments.one_of(mode, "mode", "min", "max"),
                overwrite=arguments.flag(overwrite, "overwrite"),
                policy=arguments.policy(keep, keep_best, keep_every, keep_optimizer),
            )
            live = Live.gather(model, opt, extra)
            live.info = arguments.info(info)
            snapshot = take_snapshot(run, live, options, ranks)
        return add_to_run(run, snapshot, request, options, ranks, costs)


def take_snapshot(run: Run, live: Live, options: WriteOptions, group: Group) -> Snapshot:
    """Take step 1: wait for the run's last save, and gather the state. No file is touched."""
    run.join()
    reentry.check_not_in_load_or_step(live)
    snapshot = capture.of_training(live, overlap=options.timing is Timing.OVERLAP)
    is_lone_rank = group.size == 1 and world_group() is not None
    must_share_gradients = is_lone_rank and any(snapshot.contents.gradients.values())
    if must_share_gradients and any(map(wrappers.may_hold_local_gradients, live.given_modules)):
        raise CheckpointError(
            "cannot save on one rank alone while each rank accumulates its own gradients, as under "
            "no_sync(). Save after the optimizer's step, or on all ranks with group=."
        )
    return snapshot


def add_to_run(
    run: Run,
    snapshot: Snapshot,
    request: SaveRequest,
    options: WriteOptions,
    group: Group = ALONE,
    costs: Costs | None = None,
) -> Saved:
    """Add the snapshot of step 1 to a run. Every rank of the group takes steps 2 to 9 in order."""
    with Writing(snapshot, options, group) as writing:
        request = replace(request, provenance=snapshot.provenance())
        save = _RunSave(run, writing, request, group, costs or Costs())
        save.plan()  # 2. Lay out the tensors, and compare the ranks' arguments.
        try:
            save.begin()  # 3. Lock the run, admit the step and make its draft.
        except AlreadySavedError as other_rank:
            saved = save.accept(other_rank.checkpoint)
            run.failures.report_first_of(run.failures.for_a_save())
            return saved
        earlier_failures = run.failures.for_a_save()
        writing.copy()  # 4. Copy all that cannot wait. A Trainer's checkpoint also appears now.

        def remaining_steps() -> None:
            writing.sync()  # 5. Copy the rest, make the files durable, and build the manifest.
            save.check_replica_if_deferred()
            save.publish()  # 6. Make the checkpoint appear.
            writing.retire_and_unlock(run)  # 7. Retire what the policy no longer keeps.
            save.upload()  # 8. Queue the checkpoint for the mirror.
            save.warn_unless_finite()

        job = writing.run_now_or_later(run, remaining_steps)
    # 9. Report earlier failures only now, so that they cost no checkpoint.
    run.failures.report_first_of(earlier_failures)
    return save.result(job)


class _RunSave:
    """The parts of a save that concern its run. `Writing` has those that any checkpoint needs."""

    def __init__(
        self, run: Run, writing: Writing, request: SaveRequest, group: Group, costs: Costs
    ) -> None:
        self._costs = costs
        self._run = run
        self._writing = writing
        self._request = request
        self._group = group
        self._lone: LoneSave | None = None  # For a rank that saves without the others of its job.
        self._ticket: Ticket | None = None
        self._is_first = False  # Whether the disk has no checkpoint yet.

    def plan(self) -> None:
        """Lay out the blocks, refuse ranks that disagree, and join the queue for the mirror."""
        if self._group.size == 1:
            self._plan_alone()
        else:
            self._plan_together()
        self._costs.size = self._writing.size
        self._costs.fence = self._writing.fence
        self._ticket = self._run.ticket(self._group)

    def _plan_alone(self) -> None:
        self._lone = LoneSave.begin(self._run.directory, self._request.step)
        self._writing.plan(hashes_parameters=self._lone is not None)
        if self._lone:
            self._request = replace(self._request, writer=self._lone.writer)
            if not self._writing.is_deferred:
                self._require_replica()

    def _plan_together(self) -> None:
        request = self._request
        timing = self._writing.options.timing
        call = request.step, timing is Timing.BLOCKING, timing is Timing.OVERLAP, self._run.mirror

        def plan_own_part() -> tuple[object, bool]:
            self._writing.plan()
            return call, self._writing.is_deferred

        def compare(plans: list[tuple[object, bool]]) -> tuple[SaveRequest, bool]:
            calls = {call for call, _ in plans}
            if len(calls) > 1:
                raise CheckpointError(
                    "the ranks called save_flat with different (step, blocking, overlap, mirror): "
                    f"{calls}"
                )
            # The other ranks need only what to keep. The metric may still be on a GPU.
            for_others = replace(request, metric=None, provenance=Provenance())
            return for_others, all(is_deferred for _, is_deferred in plans)

        for_others, is_deferred = self._group.all_reduce("plan", plan_own_part, compare)
        self._writing.is_deferred = is_deferred
        if self._group.rank != 0:
            self._request = for_others

    def begin(self) -> None:
        begun = self._run.begin(self._request, self._group, self._writing.cleanup)
        self._is_first = begun.previous is None
        self._writing.write_into(begun)
        self._writing.snapshot.lineage.add(begun.header.id)
        self._run.join()  # Another thread's save may have held the lock, and be about to fail.

    def accept(self, checkpoint: Checkpoint) -> Saved:
        """Take another rank's checkpoint for this save's, as it holds the same parameters."""
        self.check_replica_if_deferred()
        if checkpoint.id:
            self._writing.snapshot.lineage.add(checkpoint.id)
        rank, _ = rank_and_world_size()
        # One rank's `wait` has to vouch for the mirror, whichever rank has saved.
        ticket = self._ticket if rank == 0 else None
        if ticket and checkpoint.header:
            ticket.upload(Goal(checkpoint.header, replace(self._request, overwrite=False)))
        self._costs.durable = self._costs.returned = time.perf_counter()
        return Saved(self._path_of(checkpoint.path), checkpoint.step, self._costs, None, ticket)

    def check_replica_if_deferred(self) -> None:
        """Compare a lone rank's parameters with its peers', if `plan` did not wait for the GPU."""
        if self._lone and self._writing.is_deferred:
            self._require_replica()

    def _require_replica(self) -> None:
        assert self._lone
        self._lone.require_replica(
            self._writing.digest_of_parameters(self._request.provenance.model)
        )

    def publish(self) -> None:
        self._writing.publish()
        self._costs.size = self._writing.size
        self._costs.durable = time.perf_counter()

    def upload(self) -> None:
        if self._ticket:
            self._ticket.upload(Goal(self._writing.header, self._request, self._is_first))

    def warn_unless_finite(self) -> None:
        if not self._writing.header.finite:
            warn_of_divergence(self._path_of(self._writing.target), self._run.mirror)

    def result(self, job: Job | None) -> Saved:
        step = self._writing.header.step or 0
        self._costs.returned = time.perf_counter()
        return Saved(self._path_of(self._writing.target), step, self._costs, job, self._ticket)

    def _path_of(self, checkpoint: Path) -> Path:
        """Return a checkpoint's path in the form in which the caller gave the run's."""
        return Path(self._run.path, checkpoint.name)


def save(
    tree: Any,
    path: StrPath,
    *,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> None:
    """Save nested tensors and plain values as the directory `path`, replacing it atomically."""
    target = Path(os.path.realpath(arguments.to_path(path)))
    options = WriteOptions(io=arguments.io_mode(io), progress=arguments.reporter(progress))
    Run(target).join()
    save_tree(tree, target, options)


def save_tree(
    tree: Any,
    target: Path,
    options: WriteOptions,
    replaces_file: bool = False,
    role_of: Callable[[str], str] | None = None,
) -> None:
    """Write a checkpoint with no run around it.

    `replaces_file` lets it take the place of a file or a link, which is then gone for a moment.
    """
    folder = Run(target.parent)
    with arguments.collector_paused(), Writing(capture.of_tree(tree, role_of), options) as writing:
        writing.plan()
        writing.write_into(folder.begin_tree(target.name, replaces_file, writing.cleanup))
        writing.copy()

        def remaining_steps() -> None:
            writing.sync()
            writing.publish()
            writing.retire_and_unlock(folder)

        writing.run_now_or_later(folder, remaining_steps)


def _timing(blocking: Any, overlap: Any) -> Timing:
    blocking = arguments.flag(blocking, "blocking")
    overlap = arguments.flag(overlap, "overlap")
    arguments.require_background(overlap, blocking)
    if blocking:
        return Timing.BLOCKING
    return Timing.OVERLAP if overlap else Timing.BACKGROUND


def to_metric(metric: Any) -> SupportsFloat | None:
    """Return a metric's present value. That of a tensor on a GPU is read later, with no wait."""
    if metric is None:
        return None
    if type(metric) is Tensor and metric.is_cuda and metric.numel() == 1:
        return QueuedScalar(metric)
    if isinstance(metric, Tensor) and metric.numel() == 1:
        return float(metric.detach())
    if isinstance(metric, Tensor | str | bytes) or not hasattr(metric, "__float__"):
        raise TypeError(f"metric must be a number or a scalar tensor; found {metric!r}")
    return float(metric)
