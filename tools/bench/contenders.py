"""Each way to checkpoint, at the fastest settings that its source offers.

The peers get every benefit of the doubt: one flat dict with ties removed, no hyperparameters or
random state, no atomic rename, and no checksums wherever those can be turned off.
"""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

import machine
import mmweights
from workloads import MOMENTS, State

Tensors = dict[str, torch.Tensor]
Wait = Callable[[], object]


class Contender:
    """One run directory, and a way to fill it."""

    package = "torch"
    # The save that is the first to cost what every later one will, when two are kept.
    steady_from = 3
    # Ways to load, by the suffix of their row. Empty for a variant that only saves differently.
    readers: tuple[str, ...] = ("",)

    def __init__(self, run: Path, keep: int | None = 2) -> None:
        self.run, self.keep = run, keep

    def save(self, state: State, step: int) -> Wait:
        """Return once training may go on. The result waits until the save is durable."""
        raise NotImplementedError

    def resume(self, state: State, step: int, reader: str = "") -> None:
        raise NotImplementedError

    def path(self, step: int) -> Path:
        return self.run / f"step-{step:08}"


class Flat(Contender):
    package = "mmweights"
    # The third save retires the files that the fourth writes over. Those were written around the
    # page cache, so each of the three sets of files is only in it from its second reuse on.
    steady_from = 7
    options: ClassVar[dict[str, Any]] = {}

    def save(self, state: State, step: int) -> Wait:
        return mmweights.save_flat(
            state.model, state.opt, self.run, step=step, keep=self.keep, **self.options
        ).wait

    def resume(self, state: State, step: int, reader: str = "") -> None:
        mmweights.load_flat(state.model, state.opt, self.run)


class FlatBackground(Flat):
    steady_from = 4  # Its files are in the page cache from the start.
    options: ClassVar[dict[str, Any]] = {"blocking": False}
    readers = ()


class FlatOverlap(FlatBackground):
    options: ClassVar[dict[str, Any]] = {"blocking": False, "overlap": True}


class Peer(Contender):
    """Adds what a writer of tensors leaves to its caller: durability and retention."""

    def write(self, tensors: Tensors, file: str) -> Wait | None:
        raise NotImplementedError

    def read(self, file: str, state: State, reader: str) -> Tensors:
        raise NotImplementedError

    def save(self, state: State, step: int) -> Wait:
        self.path(step).mkdir(parents=True, exist_ok=True)
        written = self.write(flatten(state), str(self.path(step) / "state"))

        def settle() -> None:
            if written:
                written()
            if not dist.is_initialized() or dist.get_rank() == 0:
                machine.fsync(*self.path(step).rglob("*"), self.path(step), self.run)
                if self.keep and step > self.keep:
                    shutil.rmtree(self.path(step - self.keep))

        # On a thread, so that a peer too can overlap its fsync with training.
        return ThreadPoolExecutor(1).submit(settle).result

    def resume(self, state: State, step: int, reader: str = "") -> None:
        weights: Tensors = {}
        moments: dict[int, Tensors] = {}
        for name, tensor in self.read(str(self.path(step) / "state"), state, reader).items():
            if name.startswith("opt/"):
                _, index, key = name.split("/")
                moments.setdefault(int(index), {})[key] = tensor
            else:
                weights[name] = tensor
        state.model.load_state_dict(weights, strict=False)  # The tie's second name is absent.
        if state.opt:  # It adopts the tensors that it is given, without a copy.
            state.opt.load_state_dict({**state.opt.state_dict(), "state": moments})


def flatten(state: State) -> Tensors:
    tensors = state.model.state_dict()
    tensors.pop("head.weight", None)
    if state.opt:
        for index, values in state.opt.state_dict()["state"].items():
            tensors.update({f"opt/{index}/{key}": value for key, value in values.items()})
    return tensors


def contiguous(tensors: Tensors) -> Tensors:
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def unmapped(tensors: Tensors) -> Tensors:
    """Copy the optimizer's tensors out of a mapping, which beats a fault for each page written."""
    return {k: v.clone() if k.startswith("opt/") and v.is_cpu else v for k, v in tensors.items()}


class Tree(Peer):
    """`mmweights.save` and `load`, standing exactly where `torch.save` and `load` do."""

    package = "mmweights"

    def write(self, tensors: Tensors, file: str) -> None:
        mmweights.save(tensors, file)

    def read(self, file: str, state: State, reader: str) -> Any:
        return mmweights.load(file)


class TorchSave(Peer):
    readers = ("", "mmap=True")

    def write(self, tensors: Tensors, file: str) -> None:
        from torch.utils.serialization import config

        fastest = {"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": True}
        with config.patch(fastest):  # type: ignore[attr-defined]
            torch.save(tensors, file)

    def read(self, file: str, state: State, reader: str) -> Any:
        # The unrestricted unpickler is the faster one, and the file is our own.
        tensors = torch.load(file, map_location="cpu", mmap=bool(reader), weights_only=False)
        return unmapped(tensors) if reader and state.work.device == "cpu" else tensors


class Safetensors(Peer):
    package = "safetensors"
    readers: tuple[str, ...] = ("", "pread")

    def write(self, tensors: Tensors, file: str) -> None:
        from safetensors.torch import save_file

        save_file(contiguous(tensors), file)

    def read(self, file: str, state: State, reader: str) -> Tensors:
        from safetensors.torch import load_file

        tensors = load_file(file, state.work.device, backend=reader or "mmap")
        return tensors if reader else unmapped(tensors)


class Fastsafetensors(Safetensors):
    """Reads what safetensors writes, without GPUDirect Storage."""

    package = "fastsafetensors"
    readers = ("",)

    def read(self, file: str, state: State, reader: str) -> Tensors:
        from fastsafetensors import SafeTensorsFileLoader

        device = "cuda:0" if state.work.device == "cuda" else "cpu"
        loader: Any = SafeTensorsFileLoader(None, device, nogds=True)
        loader.add_filenames({0: [file]})
        with closing(loader), closing(loader.copy_files_to_device()) as buffer:
            return {name: buffer.get_tensor(name).clone() for name in loader.get_keys()}


class Tensorizer(Peer):
    package = "tensorizer"

    def write(self, tensors: Tensors, file: str) -> None:
        from tensorizer import TensorSerializer

        serializer = TensorSerializer(file)  # It always hashes what it writes.
        serializer.write_state_dict(contiguous(tensors))
        serializer.close()

    def read(self, file: str, state: State, reader: str) -> Tensors:
        from tensorizer import TensorDeserializer

        with TensorDeserializer(file, state.work.device, num_readers=machine.cores()) as tensors:
            return {name: tensor.detach() for name, tensor in tensors.items()}


class Flashpack(Peer):
    package = "flashpack"
    readers = ("", "parallel read")

    def write(self, tensors: Tensors, file: str) -> None:
        from flashpack import pack_to_file

        pack_to_file(contiguous(tensors), file, target_dtype=None)  # It always syncs.

    def read(self, file: str, state: State, reader: str) -> Tensors:
        from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

        os.environ["FLASHPACK_CPU_PARALLEL_READ"] = "1" if reader else "0"
        storage, metadata = read_flashpack_file(file, state.work.device)
        tensors = {  # Scalars come back with one dimension.
            name: tensor.reshape(()) if name.endswith("/step") else tensor
            for name, tensor in iterate_from_flash_tensor(storage, metadata)
        }
        return tensors if reader else unmapped(tensors)


class Dcp(Peer):
    def __init__(self, run: Path, keep: int | None = 2) -> None:
        import torch.distributed.checkpoint

        super().__init__(run, keep)
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        self.dcp: Any = torch.distributed.checkpoint
        self.writer = partial(self.dcp.FileSystemWriter, thread_count=torch.get_num_threads())
        # It calls torch.save for each tensor, from several threads.
        torch.serialization.set_crc32_options(False)

    def write(self, tensors: Tensors, file: str) -> Wait | None:
        self.dcp.save(tensors, storage_writer=self.writer(file))
        return None

    def read(self, file: str, state: State, reader: str) -> Tensors:
        # It loads only into tensors that exist. Its own helper makes them with a dummy
        # optimizer step, which is slower than this.
        tensors = flatten(state)
        if state.opt:
            for index, parameter in enumerate(state.trainable):
                tensors[f"opt/{index}/step"] = torch.empty(())
                for key in MOMENTS:
                    tensors[f"opt/{index}/{key}"] = torch.empty_like(parameter)
        self.dcp.load(tensors, checkpoint_id=file)
        return tensors


class DcpAsync(Dcp):
    readers = ()
    stager: Any = None

    def start(self, tensors: Tensors, file: str) -> Any:
        # Few threads, because each competes for the GIL with the one that trains.
        writer = self.writer(file, thread_count=min(4, torch.get_num_threads()))
        return self.dcp.async_save(tensors, storage_writer=writer, async_stager=self.stager)

    def write(self, tensors: Tensors, file: str) -> Any:
        return self.start(tensors, file).result


class DcpAsyncKept(DcpAsync):
    """Holds a second copy of the state between saves, so that the pause allocates nothing."""

    overlap = False

    def save(self, state: State, step: int) -> Wait:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        if self.stager is None:
            cuda = state.work.device == "cuda"
            options = StagingOptions(
                use_pinned_memory=cuda,
                use_shared_memory=False,
                use_async_staging=self.overlap,
                use_non_blocking_copy=cuda,
            )
            self.stager = DefaultStager(options)
            # Torch 2.11 closes a stager after one save, which would throw the copy away.
            self.stager.close = self.stager._state_dict_stager.close = lambda: None
        return super().save(state, step)


class DcpAsyncOverlap(DcpAsyncKept):
    """Fills the kept copy beside the next forward and backward pass. The update waits for it."""

    overlap = True
    hook: RemovableHandle | None = None

    def save(self, state: State, step: int) -> Wait:
        if state.opt and not self.hook:
            self.hook = state.opt.register_step_pre_hook(
                lambda *_: self.stager.synchronize_staging()
            )
        return super().save(state, step)

    def write(self, tensors: Tensors, file: str) -> Any:
        return self.start(tensors, file).upload_completion.result


CONTENDERS: dict[str, type[Contender]] = {
    "mmweights": Flat,
    "mmweights-background": FlatBackground,
    "mmweights-overlap": FlatOverlap,
    "mmweights.save": Tree,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "fastsafetensors": Fastsafetensors,
    "dcp": Dcp,
    "dcp-async": DcpAsync,
    "dcp-async-kept-copy": DcpAsyncKept,
    "dcp-async-overlap": DcpAsyncOverlap,
    "tensorizer": Tensorizer,
    "flashpack": Flashpack,
}
