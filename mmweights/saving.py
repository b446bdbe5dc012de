"""save_flat and save."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from torch import Tensor

from mmweights import arguments, collective
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, warn_of_divergence
from mmweights.format import contents
from mmweights.format.manifest import checksum, pack
from mmweights.format.records import File, Header
from mmweights.mirror.upload import Upload, Uploads
from mmweights.ranks import shards, solo
from mmweights.ranks.channel import Channel, connect, position, together
from mmweights.state import capture, reentry, wrappers
from mmweights.state.live import Live, Models, modules_in
from mmweights.store.commit import Packed
from mmweights.store.draft import Draft, Request, StepDraft, TreeDraft
from mmweights.store.run import Job, wait_for_saves
from mmweights.store.windows import Progress
from mmweights.tensors.plan import Block
from mmweights.tensors.writer import Options, TensorWriter
from mmweights.transfer.devices import QueuedScalar, follow_queued_work


@dataclass(frozen=True)
class Saved:
    """A checkpoint that is durable, or will be once `wait` returns."""

    path: Path
    step: int
    _job: Job | None = field(default=None, repr=False, compare=False)

    _uploads: Uploads | None = field(default=None, repr=False, compare=False)

    def wait(self) -> None:
        """Wait for a background save and for the mirror, and raise the error if either failed."""
        if self._job:
            self._job.wait()
        if self._uploads:
            self._uploads.wait()


def save_flat(
    model: Models,
    opt: Any = None,
    path: StrPath = "checkpoints",
    *,
    step: int | None = None,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    metric: SupportsFloat | None = None,
    mode: Literal["min", "max"] = "min",
    keep_best: int = 1,
    keep_every: int | None = None,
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
        keep: How many of the newest checkpoints stay. By default, all do.
        metric: This checkpoint's score.
        mode: Whether a lower or a higher metric is better.
        keep_best: How many of the best checkpoints stay besides.
        keep_every: Steps that are multiples of this are never retired.
        mirror: A bucket's URL or a directory, which gets a copy in the background.
        overwrite: Replace this step whatever it holds, and drop the later checkpoints.
        blocking: If false, return once the bytes are copied, and commit in the background.
        overlap: With `blocking=False`, return at once, and copy parameters and optimizer state
            beside the next forward and backward. The optimizer's next step waits for the copy.
        group: A process group whose ranks all make this call.
        share: Hard-link frozen tensors that have not changed since the last checkpoint.
        safetensors: Make the weight files valid safetensors, with a model's config beside them.
        io: Map the files, write them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all, from any thread.
    """

    def checked() -> tuple[Path, Live, Request, Options]:
        run = arguments.to_path(path)
        if overlap:
            follow_queued_work()  # Before the metric and the gradients are read.
        request = Request(
            step=None if step is None else arguments.whole_number(step, "step", 0),
            metric=score(metric),
            mode=arguments.one_of(mode, "mode", "min", "max"),
            policy=arguments.policy(keep, keep_best, keep_every),
            mirror=arguments.to_mirror(mirror, run),
            overwrite=arguments.flags(overwrite=overwrite)[0],
        )
        options = _options(io, progress, blocking, overlap, share, safetensors)
        return run, Live(model, opt, extra), request, options

    return save_step(connect(modules_in(model), group), checked)


def save_step(
    channel: Channel | None,
    checked: Callable[[], tuple[Path, Live, Request, Options]],
    then: Callable[[], object] = bool,
) -> Saved:
    """`then` runs once the checkpoint is durable, on one rank for each disk."""
    with arguments.collector_paused():
        with together(channel, first=True):  # One rank's mistake must not leave the rest waiting.
            run, live, request, options = checked()
            wait_for_saves(run)
            reentry.check_not_in_load_or_step(live)
            snapshot = capture.of_training(live, options.overlap)
            request = replace(request, **snapshot.for_request())
            if not channel and position()[1] > 1:
                _refuse_local_gradients(live, snapshot)
        if channel:
            name, header, *work = collective.save(
                channel, run.absolute(), snapshot, request, options, then
            )
            saved = Saved(run / name, header.step or 0, *work)  # type: ignore[arg-type]
        else:
            saved = add_step(
                run, snapshot, replace(request, writer=solo.writer(run)), options, then
            )
    if saved._uploads:
        saved._uploads.raise_earlier_failure()  # Only now, so that it costs no checkpoint.
    return saved


def _refuse_local_gradients(live: Live, snapshot: capture.Snapshot) -> None:
    is_accumulating = any(snapshot.contents.gradients.values())
    if is_accumulating and any(map(wrappers.may_hold_local_gradients, live.wrapped)):
        raise CheckpointError(
            "cannot save on one rank alone while each rank accumulates its own gradients, as under "
            "no_sync(). Save after the optimizer's step, or on all ranks with group=."
        )


def add_step(
    run: Path,
    snapshot: capture.Snapshot,
    request: Request,
    options: Options,
    then: Callable[[], object] = bool,
) -> Saved:
    """The steps of a save in one process."""
    with ExitStack() as cleanup:
        tensors, require_replica = _tensor_writer(run, snapshot, request, options)
        cleanup.push(tensors)
        if not tensors.is_deferred:
            require_replica()
        # Absolute, since a background save must not follow a later chdir.
        draft = cleanup.enter_context(StepDraft(run.absolute()))
        found, meanwhile = draft.look(request.step), draft.run.jobs.copy()
        if request.writer:
            if other := solo.saved_already(request, found):
                require_replica()
                if other.header:
                    snapshot.lineage.add(other.header.id)
                return Saved(run / other.path.name, other.step)
            request = replace(request, step=solo.step_for(request, found))
        draft.begin(request, found)
        snapshot.lineage.add(draft.header.id)
        uploads = Uploads.of(draft.run, request.mirror).for_a_save() if request.mirror else None

        def send(header: Header, files: list[File]) -> None:
            then()
            if uploads:
                uploads.add(Upload(draft.target, header, files, request.policy, request.overwrite))
            if not header.finite:
                warn_of_divergence(run / draft.target.name, request.mirror)

        job = _write(draft, snapshot, tensors, options, send, require_replica)
        cleanup.pop_all()
    for other_threads in meanwhile:  # Its failure is raised now, and does not cost a second save.
        other_threads.wait()
    return Saved(run / draft.target.name, draft.header.step or 0, job, uploads)


def _tensor_writer(
    run: Path, snapshot: capture.Snapshot, request: Request, options: Options
) -> tuple[TensorWriter, Callable[[], None]]:
    """Return the writer, and what refuses a lone rank's save if it is not the others' replica."""
    if not request.writer:
        return TensorWriter(snapshot.table, snapshot.contents, options), lambda: None

    def is_replicated(block: Block) -> bool:
        is_sharded = shards.is_sharded(snapshot.table.wholes[block.row])
        return bool(block.parameters) and not is_sharded

    check = solo.replica_check(run, request.writer, request.step)
    tensors = TensorWriter(snapshot.table, snapshot.contents, options, is_replicated)
    replicated = list(filter(is_replicated, tensors.blocks))

    @cache
    def require_replica() -> None:
        check(checksum(pack([request.model, str(tensors.digests(replicated))])))

    return tensors, require_replica


def _write(
    draft: Draft,
    snapshot: capture.Snapshot,
    tensors: TensorWriter,
    options: Options,
    then: Callable[[Header, list[File]], None] = lambda header, files: None,
    before_commit: Callable[[], None] = lambda: None,
) -> Job | None:
    """Copy the tensors, then commit and close the draft, now or in the background."""
    outline = snapshot.table.outline(contents.saved_by(snapshot.contents, *position()))
    snapshot.table.release()
    draft.push(tensors)
    tensors.start(draft.path, draft.header.id, draft.previous)

    @cache
    def written() -> tuple[Packed, Header, list[File]]:
        own = tensors.finish()
        before_commit()
        whole = draft.review(outline.manifest(snapshot.complete(draft.header), [own]))
        return Packed.of(whole), whole.header, [*whole.files]

    def commit() -> None:
        with draft:
            packed, header, files = written()
            draft.commit(packed)
        then(header, files)

    if options.shows_first:
        draft.show_first(written()[0])

    return draft.run.do(commit, options.blocking)


def save(
    tree: Any,
    path: StrPath,
    *,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> None:
    """Save nested tensors and plain values as the directory `path`, replacing it atomically."""
    save_tree(tree, Path(os.path.realpath(arguments.to_path(path))), _options(io, progress))


def save_tree(
    tree: Any,
    target: Path,
    options: Options,
    over_file: bool = False,
    role_of: Callable[[str], str] | None = None,
) -> Job | None:
    """`over_file` replaces a file or a link, which unlike a checkpoint is gone for a moment.

    The caller of a background save waits for the one before it to the same target.
    """
    if options.blocking:
        wait_for_saves(target)
    with arguments.collector_paused(), ExitStack() as cleanup:
        draft = cleanup.enter_context(TreeDraft(target))
        snapshot = capture.of_tree(tree, role_of)
        draft.begin(over_file)
        tensors = TensorWriter(snapshot.table, snapshot.contents, options)
        job = _write(draft, snapshot, tensors, options)
        cleanup.pop_all()
    return job


def _options(
    io: str,
    progress: Any,
    blocking: Any = True,
    overlap: Any = False,
    share: Any = False,
    safetensors: Any = False,
) -> Options:
    blocking, overlap, share, safetensors = arguments.flags(
        blocking=blocking, overlap=overlap, share=share, safetensors=safetensors
    )
    arguments.require_background(overlap, blocking)
    return Options(
        arguments.io_mode(io), arguments.reporter(progress), blocking, overlap, share, safetensors
    )


def score(metric: Any) -> SupportsFloat | None:
    if metric is None:
        return None
    if type(metric) is Tensor and metric.is_cuda and metric.numel() == 1:
        return QueuedScalar(metric)
    if isinstance(metric, Tensor) and metric.numel() == 1:
        return float(metric.detach())
    if isinstance(metric, Tensor | str | bytes) or not hasattr(metric, "__float__"):
        raise TypeError(f"metric must be a number or a scalar tensor; found {metric!r}")
    return float(metric)
