"""load_flat, open_flat and load."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from mmweights import arguments, collective
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, NoCheckpointError, join_first_few, log_done, warn
from mmweights.format import contents
from mmweights.format.records import Node
from mmweights.mirror.remote import Mirror
from mmweights.ranks import shards
from mmweights.ranks.channel import connect, position, together
from mmweights.sources import converted, detect, foreign, native, numbered
from mmweights.state import decode, reentry, stages
from mmweights.state.live import Live, Models, modules_in
from mmweights.state.names import Rename, renamer
from mmweights.state.plan import Load
from mmweights.state.restore import Restore, is_resume
from mmweights.store import listing
from mmweights.store.opening import Find, open_first
from mmweights.store.reader import Reader
from mmweights.store.url import Location, Url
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
            torch.save file, safetensors, an index, or a model's or an adapter's folder.
            Or the URL of a run or a checkpoint in a bucket.
        step: A number or "best". By default, the newest intact checkpoint.
        extra: Generators and objects with `load_state_dict` to restore, by their saved keys.
            Tensors and arrays in it are filled in place.
        strict: If false, load what fits, and list the rest in `.missing` and `.unexpected`. A
            resume that cannot be exact then warns, and is not refused.
        missing_ok: Return step 0 if nothing has been saved yet.
        mirror: The run's mirror. The newest intact checkpoint of both places is loaded.
        verify: If false, skip the checksums, so that damaged values load unnoticed.
        rng: Whether to restore the global generators. By default, when `opt` is given.
        assign: Give the model copy-on-write mappings of the files instead of copying.
        group: A process group whose ranks all make this call.
        rename: Saved name prefixes to the model's, or a function of a name. None drops a name.
        io: Map the files, read them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all of each pass, from any thread.
    """
    began, channel = time.perf_counter(), connect(modules_in(model), group)
    with together(channel, first=True):
        source, wanted = arguments.to_source(path), arguments.wanted_step(step)
        second = arguments.to_mirror(mirror, source)
        arguments.flags(strict=strict, missing_ok=missing_ok, verify=verify, assign=assign, rng=rng)
        io_mode, progress = arguments.io_mode(io), arguments.reporter(progress)
        wait_for_copies()  # A save to another run may still be reading the model.
        with arguments.collector_paused():
            live, new_name = Live(model, opt, extra), renamer(rename)

    def check(reader: Reader) -> tuple[Restore, set[str] | None]:
        if (saved := reader.manifest.contents).is_tree:
            raise CheckpointError(f"{reader.path} was written by save(); read it with load()")
        (own, others), left = contents.for_rank(saved, *position()), None
        if saved.is_pipeline:
            own, others, left = stages.recut(saved, own, others, live, new_name, bool(channel))
        loader, resuming = Loader(reader, verify, progress), is_resume(live, own)
        sharded = shards.in_use() and shards.any_sharded(modules_in(model))
        rename_weight, optimizer_keys = new_name, dict[str, str]()
        if own.converted:
            rename_weight = converted.renamer(own, live, new_name)
            own, optimizer_keys = converted.with_optimizers(own, live)
        load = Load(
            loader,
            live.names,
            new_name,
            strict,
            assign,
            resuming,
            sharded,
            rename_weight,
            optimizer_keys,
        )
        restore = Restore(live, own, others, load)
        restore.match(with_rng=resuming if rng is None else rng)
        loader.check()
        return restore, left

    run = source if second and isinstance(source, Path) else None
    opener = partial(foreign.reader, step=wanted, io=io_mode, live=live, run=run)
    find: Find = partial(foreign.locate, folders=not missing_ok, mirror=second)
    if channel:
        find = partial(collective.locate, channel, find, bool(second) or isinstance(source, Url))
    with arguments.collector_paused(), reentry.loading(modules_in(model)):
        try:
            reader, (restore, left) = open_first(
                source, wanted, check, opener, find, partial(together, channel)
            )
        except NoCheckpointError as error:
            if not missing_ok:
                raise
            with together(channel):
                _allow_fresh_start(source, wanted, error)
            return Loaded()
        with reader:
            untaken = collective.untaken(channel, left) if channel and left is not None else []
            with together(channel):
                restore.apply(untaken)
        report, header, size = restore.report, reader.manifest.header, reader.manifest.size
        done = header.step or 0
        loaded = Loaded(reader.path, done, restore.extra, report.missing, report.unexpected)
        del reader, restore  # Before the collector resumes and walks their records.
    log_done("Resumed from" if live.optimizers else "Loaded", done, loaded.path, size, began)
    if second and wanted is None:
        Mirror.at(second).mark_later_as_damaged(header)
    for message in report.warnings:
        warn(message)
    return loaded


def _allow_fresh_start(source: Location, step: int | str | None, error: Exception) -> None:
    """Raise unless this is a run that has not begun, and nobody else's either."""
    is_one_checkpoint = listing.STEP_NAME.fullmatch(os.path.basename(source))
    if is_one_checkpoint or (isinstance(step, int) and step > 0):
        raise CheckpointError(f"{error} missing_ok forgives only a run that has not begun.")
    if not isinstance(source, Path):
        return
    if others := numbered.checkpoints_in(source):
        raise CheckpointError(
            f"cannot start afresh in {source}: it holds training checkpoints that are not a run of "
            f"mmweights: {join_first_few(others)}. To go on from one, pass its own path to "
            "load_flat, and "
            "save_flat it. For a new run, use another directory."
        )
    if listing.foreign_files(source) or listing.folders_with_checkpoints(source):
        warn(f"Starting at step 0: {error}")


class _MappedWeights(Mapping[str, Tensor]):
    """A checkpoint's weights by name. One in shards is put together when it is asked for."""

    def __init__(self, loader: Loader, nodes: dict[str, Node]) -> None:
        self._nodes, self._loader = nodes, loader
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
    source = arguments.to_source(path)

    def attempt(reader: Reader) -> _MappedWeights:
        nodes = contents.weights(reader.manifest.contents)
        loader = Loader(reader, verify)
        for row in contents.rows(nodes):
            loader.need(row)
        loader.check()
        return _MappedWeights(loader, nodes)

    return foreign.open_any(source, arguments.wanted_step(step), attempt, takes_nan=True)[1]


def load(
    path: StrPath,
    *,
    verify: bool = True,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Any:
    """Return what `save` wrote, with its tensors on the CPU in memory of their own.

    A checkpoint from `save_flat` comes back as a dict of "step", "model", "optimizer" and "extra".
    A torch.save file comes back as it was saved, and safetensors as a state_dict.
    """
    source = arguments.to_source(path)

    with arguments.collector_paused():
        options = arguments.reporter(progress), verify, arguments.io_mode(io)
        if file := isinstance(source, Path) and detect.find(source):
            return foreign.load(file, verify)
        found = native.read(source, None, True, False, *options)[1]
    if found.is_tree:
        return found.tree
    whole = {"step": found.step, "model": decode.state_dict(found)}
    if found.optimizers:
        whole["optimizer"] = found.optimizers.get("", found.optimizers)
    return {**whole, "extra": found.extra}
