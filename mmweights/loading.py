"""load_flat, open_flat and load. A load takes the same steps for one rank as for many."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, NoCheckpointError, join_first_few, log_done, warn
from mmweights.format import contents, lightning
from mmweights.format.records import Node
from mmweights.group import Group
from mmweights.ranks import shards
from mmweights.ranks.gloo import connect
from mmweights.ranks.job import rank_and_world_size
from mmweights.run import Run, opening_step
from mmweights.sources import converted, detect, foreign, native, numbered
from mmweights.state import reentry, restore, stages
from mmweights.state.live import Live, Models, modules_in
from mmweights.state.match import Plan, is_resume, plan_load
from mmweights.state.names import Rename, renamer
from mmweights.state.plan import LoadContext
from mmweights.store import listing
from mmweights.store.checkpoint import STEP_NAME
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress
from mmweights.tensors import codec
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


def load_flat(
    model: Models,
    opt: Any = None,
    path: StrPath = "checkpoints",
    *,
    step: int | Literal["best"] | None = None,
    extra: Mapping[str, Any] | None = None,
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
                rename=renamer(rename),
                strict=arguments.flag(strict, "strict"),
                missing_ok=arguments.flag(missing_ok, "missing_ok"),
                verify=arguments.flag(verify, "verify"),
                assign=arguments.flag(assign, "assign"),
                rng=None if rng is None else arguments.flag(rng, "rng"),
                progress=arguments.reporter(progress),
            )
            run.wait_before_reading()
            wait_for_copies()  # An overlapped save to another run may still be reading the model.
            live = Live.gather(model, opt, extra)
        with reentry.loading(live.given_modules):
            outcome = _load(run, live, options, ranks)  # Steps 2 to 6.
    return _report(outcome, began)  # 7. Log, warn and return.


@dataclass(frozen=True)
class _LoadOptions:
    """The checked arguments of `load_flat`."""

    step: int | str | None
    rename: Rename
    strict: bool
    missing_ok: bool
    verify: bool
    assign: bool
    rng: bool | None
    progress: Progress | None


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
    source = foreign.file_or_run(run, options.step, live, group, takes_folders, weights_only)
    # 3. Match, and 4. verify. On damage on any rank, `open` tries the next candidate.
    check = partial(_match_and_verify, live=live, options=options, group=group)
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
    step = reader.manifest.header.step or 0
    loaded = Loaded(reader.path, step, plan.extra, report.missing, report.unexpected)
    return _Outcome(loaded, reader.manifest.size, plan.load.resuming, tuple(report.warnings))


def _report(outcome: _Outcome, began: float) -> Loaded:
    loaded = outcome.loaded
    if loaded.path:
        action = "Resumed from" if outcome.is_resume else "Loaded"
        log_done(action, loaded.step, loaded.path, outcome.size, began)
    for message in outcome.warnings:
        warn(message)
    return loaded


def _match_and_verify(reader: Reader, live: Live, options: _LoadOptions, group: Group) -> _Match:
    """Match names, shapes and ties, and then check the bytes that the match needs."""
    if lightning.is_lightnings(reader.manifest):
        reader.manifest = lightning.as_training(reader.manifest)
    loader = Loader(reader, options.verify, options.progress)
    match = _match(loader, live, options, group)
    loader.check()
    return match


def _match(loader: Loader, live: Live, options: _LoadOptions, group: Group) -> _Match:
    """Find this rank's part of a checkpoint, and raise unless it fits the live objects."""
    saved = loader.reader.manifest.contents
    if saved.is_tree:
        raise CheckpointError(f"{loader.reader.path} was written by save(); read it with load()")
    own, others = contents.for_rank(saved, *rank_and_world_size())
    left_to_others = None
    if saved.is_pipeline:
        is_shared = group.size > 1
        own, others, left_to_others = stages.recut(
            saved, own, others, live, options.rename, is_shared
        )
    resuming = is_resume(live, own)
    rename_weight = options.rename
    optimizer_keys: dict[str, str] = {}
    if own.converted:
        rename_weight = converted.renamer(own, live, options.rename)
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
    with_rng = resuming if options.rng is None else options.rng
    return _Match(plan_load(live, own, others, load, with_rng), left_to_others)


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
            "from it, leave out missing_ok. For a new run, use another directory."
        )
    if others := numbered.checkpoints_in(path):
        raise CheckpointError(
            f"cannot start afresh in {path}: it holds training checkpoints that are not a run of "
            f"mmweights: {join_first_few(others)}. To go on from one, pass its own path to "
            "load_flat, and save_flat it. For a new run, use another directory."
        )
    if listing.foreign_files(path) or listing.folders_with_checkpoints(path):
        warn(f"Starting at step 0: {error}")


class _MappedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights by name. One in shards is put together when it is asked for."""

    def __init__(self, loader: Loader, nodes: dict[str, Node]) -> None:
        self._nodes = nodes
        self._loader = loader
        self._loader.hold_weakly()
        weakref.finalize(self, loader.reader.close).atexit = False

    def __getitem__(self, name: str) -> Tensor:
        value = codec.decode(self._nodes[name], self._loader.mapped, self._loader.check)
        self._loader.check()
        return value  # type: ignore[no-any-return]

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


def open_flat(
    path: StrPath, *, step: int | Literal["best"] | None = None, verify: bool = True
) -> Mapping[str, Tensor]:
    """Open a checkpoint's weights as a read-only mapping of name to tensor, with no model.

    The tensors are mapped: they cost no memory until read, and writing to one does not change the
    checkpoint. They stay valid after it has been retired.
    """
    run = Run(arguments.to_location(path))
    wanted = arguments.wanted_step(step)
    verify = arguments.flag(verify, "verify")
    run.wait_before_reading()

    def check(reader: Reader) -> _MappedWeights:
        nodes = contents.weights(reader.manifest.contents)
        loader = Loader(reader, verify)
        for row in contents.rows(nodes):
            loader.need(row)
        loader.check()
        return _MappedWeights(loader, nodes)

    source = foreign.file_or_run(run, wanted, weights_only=True)
    return source.open(wanted, check, takes_nan=True).result


def load(
    path: StrPath,
    *,
    verify: bool = True,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Any:
    """Return what `save` wrote, with its tensors on the CPU in memory of their own.

    A checkpoint from `save_flat` comes back as a dict of "step", "model", "extra" and, if it has
    one, "optimizer".

    So does a folder of Accelerate or the Trainer that has an optimizer. A torch.save file and a
    folder of torch.distributed.checkpoint come back as they were saved, and any other model as a
    state_dict. `io` and `progress` do not apply to other formats.
    """
    run = Run(arguments.to_location(path), io=arguments.io_mode(io))
    verify = arguments.flag(verify, "verify")
    progress = arguments.reporter(progress)
    run.wait_before_reading()
    with arguments.collector_paused():
        if found := detect.find(run):
            saved = foreign.read(found, verify)
            if not (saved.is_tree or saved.optimizers):
                return saved.state_dict()
        else:
            saved = native.read(run, None, mapped=False, progress=progress, verify=verify).contents
    if saved.is_tree:
        return saved.tree
    whole = {"step": saved.step, "model": saved.state_dict()}
    if saved.optimizers:
        whole["optimizer"] = saved.optimizer_state()
    return {**whole, "extra": saved.extra}
