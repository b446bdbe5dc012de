"""load_flat, open_flat and load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from mmweights import arguments
from mmweights.arguments import Models, StrPath
from mmweights.errors import CheckpointError, NoCheckpointError, warn
from mmweights.format import contents
from mmweights.format.records import Node
from mmweights.state import export, merge, overlap
from mmweights.state.plan import Plan
from mmweights.state.restore import Live, Rename, Restore, renamer
from mmweights.state.team import Team, position
from mmweights.store import background, run
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress
from mmweights.tensors import codec
from mmweights.tensors.loader import Loader


@dataclass(frozen=True)
class Loaded:
    """What a load found. With `missing_ok` and no checkpoint, `path` is None and `step` is 0."""

    path: Path | None = None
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
        path: A run directory, one checkpoint's directory, or its manifest.
        step: A number or "best". By default, the newest intact checkpoint.
        extra: Generators and objects with `load_state_dict` to restore, by their saved keys.
        strict: If false, load what fits, and list the rest in `.missing` and `.unexpected`.
        missing_ok: Return step 0 if nothing has been saved yet.
        verify: If false, skip the checksums, so that damaged values load unnoticed.
        rng: Whether to restore the global generators. By default, when `opt` is given.
        assign: Give the model copy-on-write mappings of the files instead of copying.
        group: A process group whose ranks all make this call.
        rename: Saved name prefixes to the model's, or a function of a name. None drops a name.
        io: Map the files, read them with plain calls, or choose by filesystem.
        progress: Called with the bytes done and the bytes in all of each pass, from any thread.
    """

    def check() -> tuple[Path, int | str | None, Live, Rename]:
        arguments.io_mode(io)
        arguments.reporter(progress)
        flags = {"strict": strict, "missing_ok": missing_ok, "verify": verify, "assign": assign}
        for name, value in {**flags, "rng": rng}.items():
            arguments.flag(value, name)
        live = Live.of(model, opt, extra)
        return arguments.to_path(path), arguments.wanted_step(step), live, renamer(rename)

    def restore() -> tuple[Loaded, list[str]]:
        source, wanted, live, new_name = team.each(check)
        team.settle(source)
        overlap.wait_for_copies()  # A save to another run may still be reading the model.
        _require_shared(source, team)

        def match(reader: Reader) -> Restore:
            view = merge.view(_training_state(reader), *position())
            plan = Plan(Loader(reader, verify, progress), strict, assign)
            return Restore(
                live, view, plan, new_name, bool(live.optimizers) if rng is None else rng
            )

        try:
            reader, matched = run.open_first(source, wanted, match, io, team.lead, team.each)
        except NoCheckpointError as error:
            if not missing_ok:
                raise
            return Loaded(), [f"Starting at step 0: {error}"] if run.foreign_files(source) else []
        with reader:
            team.each(matched.apply)
        plan, done = matched.plan, reader.manifest.header.step or 0
        return Loaded(
            reader.path, done, matched.extra, plan.missing, plan.unexpected
        ), plan.warnings

    team = arguments.team_for(model, group)
    team.settle(None)
    with arguments.collector_paused():
        loaded, warnings = restore()
    for message in warnings:
        warn(message)
    return loaded


def _training_state(reader: Reader) -> dict[str, Any]:
    if "tree" in reader.manifest.state:
        raise CheckpointError(f"{reader.path} was written by save(); read it with load()")
    return reader.manifest.state


def _require_shared(path: Path, team: Team) -> None:
    def compare(seen: list[bool]) -> list[bool]:
        if len(set(seen)) > 1:
            raise CheckpointError(
                f"{path} is not shared: rank {seen.index(True)} finds checkpoints there and rank "
                f"{seen.index(False)} finds none. Load from a directory that all ranks share."
            )
        return seen

    if team.size > 1:
        team.exchange(lambda: bool(run.locate(path)), compare)


class _Weights(Mapping[str, Tensor]):
    """A checkpoint's weights by name. One in shards is put together when it is asked for."""

    def __init__(self, reader: Reader, nodes: dict[str, Node]) -> None:
        self._reader, self._nodes = reader, nodes
        self._loader = Loader(reader, verify=False)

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

    def __del__(self) -> None:
        self._reader.close()


def open_flat(
    path: StrPath, *, step: int | Literal["best"] | None = None, verify: bool = True
) -> Mapping[str, Tensor]:
    """Open a checkpoint's weights as a read-only mapping of name to tensor, with no model.

    The tensors are mapped: they cost no memory until read, and writing to one does not change the
    checkpoint. They stay valid after it has been retired.
    """
    source = arguments.to_path(path)
    background.settle(source)

    def attempt(reader: Reader) -> dict[str, Node]:
        nodes = contents.weights(reader.manifest)
        loader = Loader(reader, verify)
        for index in contents.rows(nodes):
            loader.need(index)
        loader.check()
        return nodes

    reader, nodes = run.open_first(source, arguments.wanted_step(step), attempt)
    return _Weights(reader, nodes)


def load(
    path: StrPath,
    *,
    verify: bool = True,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Any:
    """Return what `save` wrote, with its tensors on the CPU in memory of their own.

    A checkpoint from `save_flat` comes back as a dict of "step", "model", "optimizer" and "extra".
    """
    source = arguments.to_path(path)
    background.settle(source)

    def attempt(reader: Reader) -> Any:
        loader = Loader(reader, verify, arguments.reporter(progress))
        tree = export.tree(reader.manifest, loader.value)
        loader.check()
        return tree

    with arguments.collector_paused():
        reader, tree = run.open_first(source, None, attempt, arguments.io_mode(io))
        reader.close()
        del reader  # Before the collector resumes and walks its records.
    return tree
