"""open_flat and load, which read a checkpoint with no model to load it into."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import CheckpointError, DamageError
from mmweights.format import contents, lightning, nodes
from mmweights.format.records import Contents, Node
from mmweights.run import Run
from mmweights.sources import detect, foreign, native
from mmweights.state import decode, keyed
from mmweights.state.decode import Decoded
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress
from mmweights.tensors import codec
from mmweights.tensors.loader import Loader


class _Values:
    """Builds the values of an open checkpoint. Its files are closed when this is dropped."""

    def __init__(self, reader: Reader, verify: bool) -> None:
        self.contents = reader.manifest.contents
        self.loader = Loader(reader, verify)
        self.loader.hold_weakly()
        weakref.finalize(self, reader.close).atexit = False

    def build(self, node: Node) -> Any:
        value = codec.decode(node, self.loader.mapped, self.loader.check)
        self.loader.check()
        return value


class _Extra(Mapping[str, Any]):
    """A checkpoint's `extra`. Each value is read when it is asked for."""

    def __init__(self, values: _Values) -> None:
        saved = values.contents
        if saved.is_tree:
            saved = Contents(extra={str(key): node for key, node in nodes.children(saved.tree)})
        self._saved = contents.for_first_rank(saved)
        self._keys = dict.fromkeys(decode.extra_keys(self._saved))
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return decode.extra_value(self._saved, key, self._values.build)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<extra with the keys {list(self)}>"


class OpenCheckpoint(Mapping[str, Tensor]):
    """A checkpoint's weights by name, and what was saved with them.

    Attributes:
        step: Steps completed, or 0 if the checkpoint does not say.
        path: The checkpoint that was opened. A str is a URL.
        metric: Its score, or None.
    """

    def __init__(self, values: _Values, weights: dict[str, Node]) -> None:
        reader = values.loader.reader
        self.step: int = lightning.step_of(reader.manifest) or 0
        self.path: Path | str = reader.path
        self.metric: float | None = reader.manifest.header.metric
        self._values = values
        self._weights = weights
        self._open_the_rest: Callable[[], _Values] | None = None

    @cached_property
    def info(self) -> dict[str, Any]:
        """What the save was given as `info`."""
        return {key: self._values.build(node) for key, node in self._values.contents.info.items()}

    @cached_property
    def extra(self) -> Mapping[str, Any]:
        """The plain values of `extra`, and the state_dict of each of its objects."""
        return _Extra(self._open_the_rest() if self._open_the_rest else self._values)

    def __getitem__(self, name: str) -> Tensor:
        return self._values.build(self._weights[name])  # type: ignore[no-any-return]

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self.path)!r}: step {self.step}, {len(self)} weights>"


def open_flat(
    path: StrPath,
    *,
    step: int | Literal["best"] | None = None,
    key: str | None = None,
    verify: bool = True,
) -> OpenCheckpoint:
    """Open a checkpoint as a read-only mapping of weight name to tensor, with no model.

    The result also has `.step`, `.path`, `.metric`, `.info` and `.extra`. Its tensors are mapped:
    they cost no memory until read, and writing to one does not change the checkpoint. They stay
    valid after it has been retired.

    Args:
        path, step, key: As for load_flat.
        verify: If false, skip the checksums. Otherwise those of the weights are checked now.
    """
    run = Run(arguments.to_location(path))
    wanted = arguments.wanted_step(step)
    key = arguments.key(key)
    verify = arguments.flag(verify, "verify")
    run.wait_before_reading()
    source = foreign.file_or_run(run, wanted, weights_only=True, key=key)

    def check(reader: Reader) -> OpenCheckpoint:
        saved = reader.manifest.contents
        if key and source is run:  # Another format's reader follows the key itself.
            saved = keyed.select(saved, saved, key, reader.path)
        weights = contents.weights(keyed.unwrapped(saved) if key else saved)
        values = _Values(reader, verify)
        _hold_files(values.loader, weights, verify)
        return OpenCheckpoint(values, weights)

    checkpoint = source.open(wanted, check, takes_nan=True).result
    if isinstance(source, foreign.ForeignFile) and source.path.is_dir():
        whole_folder = replace(source, weights_only=False)
        open_values = partial(_Values, verify=verify)
        checkpoint._open_the_rest = lambda: whole_folder.open(wanted, open_values).result
    return checkpoint


def _hold_files(loader: Loader, weights: dict[str, Node], verify: bool) -> None:
    """Check the weights, and open the files that are to outlast the checkpoint's retirement."""
    reader = loader.reader
    if verify or not reader.must_check:  # In a bucket, to open a weight is to download it.
        for row in contents.rows(weights):
            loader.need(row)
        loader.check()
    if reader.must_check:
        return
    for number, file in enumerate(reader.manifest.files):
        if file.role == "extra" and not file.alias:
            with suppress(DamageError):  # That matters only to somebody who asks for it.
                reader.file(number)


def load(
    path: StrPath,
    *,
    step: int | Literal["best"] | None = None,
    verify: bool = True,
    io: Literal["auto", "mmap", "plain"] = "auto",
    progress: Progress | None = None,
) -> Any:
    """Return what `save` wrote, with its tensors on the CPU in memory of their own.

    A checkpoint from `save_flat` comes back as a dict of "step", "model", "extra" and, if it has
    them, "optimizer" and "info". Of a run, `step` chooses one as it does for `load_flat`.

    So does a folder of Accelerate or the Trainer that has an optimizer. A torch.save file and a
    folder of torch.distributed.checkpoint come back as they were saved, and any other model as a
    state_dict. `io` and `progress` do not apply to other formats.
    """
    run = Run(arguments.to_location(path), io=arguments.io_mode(io))
    wanted = arguments.wanted_step(step)
    verify = arguments.flag(verify, "verify")
    progress = arguments.reporter(progress)
    run.wait_before_reading()
    with arguments.collector_paused():
        found = detect.find(run, wanted)
        if found:
            saved = foreign.read(found, verify)
        else:
            read = native.read(run, wanted, mapped=False, progress=progress, verify=verify)
            saved = read.contents
    was_chosen = not saved.is_tree if not found else detect.is_step_of(found, Path(run.path))
    if not was_chosen and wanted not in (None, saved.step):
        raise CheckpointError(f"{run.path} is one checkpoint, and has no step {wanted!r}")
    if saved.is_tree:
        return saved.tree
    return saved.state_dict() if found and not saved.optimizers else _as_dict(saved)


def _as_dict(saved: Decoded) -> dict[str, Any]:
    whole = {"step": saved.step, "model": saved.state_dict()}
    if saved.optimizers:
        whole["optimizer"] = saved.optimizer_state()
    whole["extra"] = saved.extra
    if saved.info:
        whole["info"] = saved.info
    return whole
