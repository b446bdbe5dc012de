"""load_flat. A load takes the same steps for one rank as for many."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import (
    CheckpointError,
    NoCheckpointError,
    ThinnedError,
    join_first_few,
    log_done,
    warn,
)
from mmweights.format import contents, lightning, nodes
from mmweights.format.records import Contents
from mmweights.group import Group
from mmweights.ranks import shards
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import rank_and_world_size
from mmweights.run import Run, opening_step
from mmweights.sources import converted, detect, foreign, numbered, regrouping
from mmweights.state import keyed, reentry, restore, stages
from mmweights.state.live import Live, Models, modules_in
from mmweights.state.match import Plan, is_resume, plan_load
from mmweights.state.names import Rename, renamer
from mmweights.state.plan import LoadContext
from mmweights.store import listing
from mmweights.store.checkpoint import STEP_NAME
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress
from mmweights.tensors.loader import Loader
from mmweights.transfer.fence import wait_for_copies


@dataclass(frozen=True)
class Loaded:
    """What a load found. With `missing_ok` and no checkpoint, `path` is None and `step` is 0."""

    path: Path | str | None = None  # A str is a URL.
    step: int = 0
    extra: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    metric: float | None = None


def load_flat(
    model: Models,
    opt: Any = None,
    path: StrPath = "checkpoints",
    *,
    step: int | Literal["best"] | None = None,
    extra: Mapping[str, Any] | None = None,
    key: str | None = None,
    strict: bool = True,
    missing_ok: bool = False,
    mirror: StrPath | None = None,
    verify: bool = True,
    rng: bool | None = None,
    assign: bool = False,
    group: Any = None,
    rename: Mapping[str, str | None] | Rename | None = None,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Loaded:
    """Copy a checkpoint into a model and its optimizer, after checking all of it.

    Args:
        model: A module, or a dict or list of them.
        opt: An optimizer, or a dict or list of them. Without one, their files are not read.
        path: A run directory, one checkpoint's directory, or its manifest. Or another format: a
            torch.save file, safetensors, an index, a model's or an adapter's folder, or a folder
            of torch.distributed.checkpoint, of Accelerate or of Hugging Face's Trainer.
            Or the URL of a run or a checkpoint in a bucket.
        step: A number or "best". By default, the newest intact checkpoint.
        extra: Generators and objects with `load_state_dict` to restore, by their saved keys.
            Tensors and arrays in it are filled in place.
        key: Take the weights from this entry of the saved `extra`, such as "ema". No other tensors
            of `extra` are read, unless they are passed.
        strict: If false, load what fits, and list the rest in `.missing` and `.unexpected`. A
            resume that cannot be exact then warns, and is not refused.
        missing_ok: Return step 0 if nothing has been saved yet. A directory is then always taken
            for a run, and never for a model's folder.
        mirror: The run's mirror. The newest intact checkpoint of both places is loaded.
        verify: If false, skip the checksums, so that damaged values load unnoticed.
        rng: Whether to restore the global generators. By default, when an optimizer is restored.
        assign: Give the model copy-on-write mappings of the files instead of copying.
        group: A process group whose ranks all make this call.
        rename: Saved name prefixes to the model's, or a function of a name. None drops a name.
        io: Map the files, read them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all of each pass, from any thread.
    """
    began = time.perf_counter()
    ranks = connect(group, modules_in(model))
    with arguments.collector_paused():
        with opening_step(ranks, "check the load"):  # 1. Check the arguments, and wait for saves.
            location = arguments.to_location(path)
            run = Run(location, arguments.to_mirror(mirror, location), arguments.io_mode(io))
            options = _LoadOptions(
                step=arguments.wanted_step(step),
                key=arguments.key(key),
                rename=renamer(rename),
                strict=arguments.flag(strict, "strict"),
                missing_ok=arguments.flag(missing_ok, "missing_ok"),
                verify=arguments.flag(verify, "verify"),
                assign=arguments.flag(assign, "assign"),
                rng=None if rng is None else arguments.flag(rng, "rng"),
                progress=arguments.reporter(progress),
            )
            live = _wait_and_gather(run, model, opt, extra)
        with reentry.loading(live.given_modules):
            outcome = _load(run, live, options, ranks)  # Steps 2 to 6.
    return _report(outcome, began)  # 7. Log, warn and return.


def load_start(
    model: Models,
    opt: Any,
    source: Run,
    extra: Mapping[str, Any],
    *,
    strict: bool,
    rename: Rename,
    group: Any,
    progress: Progress | None,
) -> Loaded:
    """Load what a new run starts from. The result has the step that the run goes on from.

    With optimizer state, that is a resume. Without, only the weights are taken, at step 0.
    """
    began = time.perf_counter()
    ranks = connect(group, modules_in(model))
    options = _LoadOptions(rename, strict, progress, is_start=True)
    with arguments.collector_paused():
        with opening_step(ranks, "check the load"):
            live = _wait_and_gather(source, model, opt, extra)
        with reentry.loading(live.given_modules):
            outcome = _load(source, live, options, ranks)
    loaded = _report(outcome, began)
    return loaded if outcome.is_resume else replace(loaded, step=0)


def _wait_and_gather(run: Run, model: Models, opt: Any, extra: Mapping[str, Any] | None) -> Live:
    run.wait_before_reading()
    wait_for_copies()  # An overlapped save to another run may still be reading the model.
    return Live.gather(model, opt, extra)


@dataclass(frozen=True)
class _LoadOptions:
    """The checked arguments of `load_flat`."""

    rename: Rename
    strict: bool
    progress: Progress | None
    step: int | str | None = None
    key: str | None = None
    missing_ok: bool = False
    verify: bool = True
    assign: bool = False
    rng: bool | None = None
    is_start: bool = False  # Of a source that has no optimizer, take only the weights.


class _Outcome(NamedTuple):
    """What is left to report. It refers to no records, so the collector need never walk those."""

    loaded: Loaded
    size: int = 0
    is_resume: bool = False
    warnings: tuple[str, ...] = ()


class _Match(NamedTuple):
    """A checkpoint that fits the live objects."""

    plan: Plan
    left_to_others: set[str] | None  # Of a pipeline's checkpoint, the weights of other stages.


def _load(run: Run, live: Live, options: _LoadOptions, group: Group) -> _Outcome:
    """Take steps 2 to 6 on every rank of a group. Nothing live changes before the last."""
    # 2. Choose. A file in another format is the only candidate, and otherwise the run has them.
    weights_only = not (live.optimizers or live.objects or options.rng)
    takes_folders = not options.missing_ok
    key = options.key
    source = foreign.file_or_run(run, options.step, live, group, takes_folders, weights_only, key)
    key_in_run = key if source is run else None  # Another format's reader follows the key itself.
    # 3. Match, and 4. verify. On damage on any rank, `open` tries the next candidate.
    check = partial(_match_and_verify, live=live, options=options, key=key_in_run, group=group)
    try:
        opened = source.open(options.step, check, group)
    except NoCheckpointError as error:
        if not options.missing_ok:
            raise
        with group.step("start afresh"):
            _allow_fresh_start(run.path, options.step, error)
        return _Outcome(Loaded())
    with opened.reader as reader:
        plan, left_to_others = opened.result
        untaken = _taken_by_no_rank(left_to_others, group)  # 5. Agree.
        with group.step("apply"):
            restore.apply(plan, untaken)  # 6. Apply.
    report = plan.report
    step = lightning.step_of(reader.manifest) or 0
    metric = reader.manifest.header.metric
    loaded = Loaded(reader.path, step, plan.extra, report.missing, report.unexpected, metric)
    return _Outcome(loaded, reader.manifest.size, plan.load.resuming, tuple(report.warnings))


def _report(outcome: _Outcome, began: float) -> Loaded:
    loaded = outcome.loaded
    if loaded.path:
        action = "Resumed from" if outcome.is_resume else "Loaded"
        log_done(action, loaded.step, loaded.path, outcome.size, began)
    for message in outcome.warnings:
        warn(message)
    return loaded


def _match_and_verify(
    reader: Reader, live: Live, options: _LoadOptions, key: str | None, group: Group
) -> _Match:
    """Match names, shapes and ties, and then check the bytes that the match needs."""
    if lightning.holds_training(reader.manifest) and not key:
        reader.manifest = lightning.as_training(reader.manifest)
    _require_loadable(reader, live, key)
    if options.is_start and not _can_resume(reader.manifest.contents, live):
        live = live.only_models()
    loader = Loader(reader, options.verify, options.progress)
    match = _match(loader, live, options, key, group)
    loader.check()
    return match


def _require_loadable(reader: Reader, live: Live, key: str | None) -> None:
    """Raise if a checkpoint is of a kind that cannot serve this load, whatever `strict` says."""
    if reader.manifest.contents.is_tree and not key:
        raise CheckpointError(f"{reader.path} was written by save(); read it with load()")
    if reader.manifest.header.thinned and live.stepping:
        raise ThinnedError(
            f"{reader.path} cannot resume training: keep_optimizer has dropped its optimizer's "
            "state. To take its weights alone, call load_flat with no optimizer, or convert it to "
            "safetensors."
        )


def _can_resume(saved: Contents, live: Live) -> bool:
    """Return whether optimizers were passed, and the checkpoint has state for any."""
    if not live.stepping:
        return False
    if saved.converted:
        saved, _ = converted.with_optimizers(saved, live)
    in_extra = (nodes.at(saved.extra, key) is not None for key in live.optimizers_in_extra)
    # One that was saved as a plain value counts too, so that it is not left out unnoticed.
    is_plain = nodes.has_key(saved.extra, "param_groups")
    return contents.has_optimizer(saved) or any(in_extra) or is_plain


def _match(
    loader: Loader, live: Live, options: _LoadOptions, key: str | None, group: Group
) -> _Match:
    """Find this rank's part of a checkpoint, and raise unless it fits the live objects."""
    saved = loader.reader.manifest.contents
    own, others = contents.for_rank(saved, *rank_and_world_size())
    left_to_others = None
    if key:
        own = keyed.select(own, saved, key, loader.reader.path)
    elif saved.is_pipeline:
        is_shared = group.size > 1
        own, others, left_to_others = stages.recut(
            saved, own, others, live, options.rename, is_shared
        )
    if options.key:
        own = keyed.unwrapped(own, live.models[""].places if "" in live.models else ())
    if options.key or (options.is_start and not live.stepping):
        own = _without_unwanted_tensors(own, live)
    resuming = is_resume(live, own)
    rename_weight = options.rename
    optimizer_keys: dict[str, str] = {}
    if own.converted:
        rename_weight = converted.renamer(own, live, options.rename)
        own = regrouping.for_live_groups(own, live, rename_weight)
        own, optimizer_keys = converted.with_optimizers(converted.with_objects(own, live), live)
    load = LoadContext(
        loader=loader,
        names=live.names,
        rename=options.rename,
        strict=options.strict,
        assign=options.assign,
        resuming=resuming,
        is_sharded=shards.in_use() and shards.any_sharded(live.given_modules),
        rename_weight=rename_weight,
        optimizer_keys=optimizer_keys,
    )
    # From a file or a run, load_flat returns such states for the caller to restore by hand.
    if own.converted and resuming and (options.is_start or _is_training_folder(loader.reader)):
        load.report.not_passed += converted.objects_not_passed(own, live)
    with_rng = resuming if options.rng is None else options.rng
    return _Match(plan_load(live, own, others, load, with_rng), left_to_others)


def _is_training_folder(reader: Reader) -> bool:
    return isinstance(reader.path, Path) and detect.is_training_folder(reader.path)


def _without_unwanted_tensors(saved: Contents, live: Live) -> Contents:
    """Leave out the plain values that hold tensors, unless the caller may have a place for them."""
    if live.optimizers and saved.converted:
        return saved  # An optimizer's state may be under any key.
    passed = {*live.plain, *(path.partition(".")[0] for path in live.objects)}
    extra = {
        key: node for key, node in saved.extra.items() if key in passed or not nodes.rows(node)
    }
    return replace(saved, extra=extra)


def _taken_by_no_rank(left_to_others: set[str] | None, group: Group) -> list[str]:
    """Return the weights of a pipeline that every rank has left to the others."""
    if left_to_others is None:
        return []
    return group.all_reduce(
        "agree on the stages", lambda: left_to_others, lambda sets: sorted(set.intersection(*sets))
    )


def _allow_fresh_start(path: Location, step: int | str | None, error: Exception) -> None:
    """Raise unless the path is a run with no checkpoints, be they ours or another program's."""
    is_one_checkpoint = STEP_NAME.fullmatch(os.path.basename(path))
    if is_one_checkpoint or (isinstance(step, int) and step > 0):
        raise CheckpointError(f"{error} missing_ok forgives only a run that has not begun.")
    if not isinstance(path, Path):
        return
    if detect.is_training_folder(path):
        raise CheckpointError(
            f"cannot start afresh in {path}: it is one checkpoint of another trainer. To go on "
            "from it, pass it to load_flat without missing_ok, or to a Checkpointer as start_from."
        )
    if others := numbered.checkpoints_in(path):
        raise CheckpointError(
            f"cannot start afresh in {path}: it holds training checkpoints that are not a run of "
            f"mmweights: {join_first_few(others)}. To go on from one, pass its own path to "
            "load_flat, or to a Checkpointer as start_from. For a new run, use another directory."
        )
    if listing.foreign_files(path) or listing.folders_with_checkpoints(path):
        warn(f"Starting at step 0: {error}")
