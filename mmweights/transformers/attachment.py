"""The saves and loads of one Trainer. This knows only the Trainer's public attributes."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmweights.errors import CheckpointError, DamageError, indented, roll_back_command, warn
from mmweights.format import validate
from mmweights.format.records import MANIFEST
from mmweights.loading import load_flat
from mmweights.loop.signals import Signals
from mmweights.loop.votes import Votes
from mmweights.mirror.remote import Mirror
from mmweights.ranks.channel import connect, everyone, together
from mmweights.saving import save_step
from mmweights.state import generators, pretrained
from mmweights.state.live import Live
from mmweights.store import listing
from mmweights.store.draft import Request
from mmweights.store.opening import refuse_if_diverged
from mmweights.store.reader import has_optimizer, read_manifest
from mmweights.store.run import Run, wait_for_saves
from mmweights.store.url import Location
from mmweights.tensors.writer import Options
from mmweights.transformers import folders


class Attachment:
    def __init__(self, mirror: Location | None) -> None:
        self.mirror = mirror
        self.signals = Signals()
        self.saved_step: int | None = None
        self.without_weights = False  # The Trainer is writing only what goes beside them.
        self.is_staging = False
        self.restore_generators: Callable[[], None] | None = None
        self._votes: Votes | None = None
        self._went_back = False
        self._runs: set[Path] = set()
        self._written: tuple[Path, list[object]] | None = None  # The last folder, and its stamp.

    @contextmanager
    def training(self) -> Iterator[None]:
        channel = connect([], everyone())
        self._votes, self.signals = Votes(channel) if channel else None, Signals()
        self.saved_step = self.restore_generators = None
        self.signals.catch()
        try:
            yield
            if any(stops := self.stops(now=True)):
                self.signals.exit(stops)
        finally:
            self.signals.release()

    def stops(self, now: bool = False) -> list[bool]:
        """The signals that any rank has had."""
        return self._votes.cast(self.signals.flags(), now) if self._votes else self.signals.flags()

    def wait(self, for_mirror: bool = True) -> None:
        for directory in self._runs:
            run = Run.at(directory)
            for work in run.unfinished() if for_mirror else ():
                work.wait()
            wait_for_saves(directory)
            run.give_back_spare()  # Or a push to the Hub would take it along.

    def warn_if_rewritten(self) -> None:
        """Now, and not when a resume finds that a callback has spoilt every checkpoint."""
        written, self._written = self._written, None
        if written and folders.is_ours(written[0]) and folders.stamp(written[0]) != written[1]:
            try:
                folders.require_intact(written[0])
            except DamageError as error:
                warn(
                    f"Something wrote over the files of {written[0]}, so a resume will pass it "
                    f"over. Have callbacks save into a folder within it: {error}"
                )

    def resume_from(self, given: str | bool | None, run: Path) -> str | None:
        """The folder for `resume_from_checkpoint`, on this rank's disk and checked."""
        wait_for_saves(run)
        self._went_back = not isinstance(given, bool | None)
        if given is True:
            return str(self._newest(run))
        if given:
            with together(channel := connect([], everyone())):
                if not (channel and channel.rank):
                    self._check(Path(given), run)
        elif self.mirror and (found := Mirror.at(self.mirror).scan(listing.RECENT)):
            raise CheckpointError(
                f"{self.mirror} already holds step {found[0].step}. Pass "
                "resume_from_checkpoint=True, or give a new run another mirror."
            )
        elif earlier := folders.by_step(run):
            self._went_back = True
            warn(f"{run} holds checkpoints up to step {max(earlier)}, which this run will replace.")
        return given or None

    def _check(self, folder: Path, run: Path) -> None:
        if folders.is_ours(folder):
            folders.require_intact(folder)
        # get_last_checkpoint sees only this disk, which another machine may have left far behind.
        if self.mirror and (ahead := folders.only_mirrored(run, self.mirror, folder)):
            raise CheckpointError(
                f"{self.mirror} holds step {ahead[0].step}, which {run} lacks and a resume from "
                f"{folder} would delete. Pass resume_from_checkpoint=True, or first run: "
                f"{roll_back_command(self.mirror)}"
            )

    def _newest(self, run: Path) -> Path:
        channel, problems = connect([], everyone()), list[str]()
        if channel:
            found = channel.exchange(
                bool, lambda all_: [folders.candidates(run, self.mirror)] * len(all_)
            )
        else:
            found = folders.candidates(run, self.mirror)
        for checkpoint in found:
            refuse_if_diverged(checkpoint, found)
            try:
                with together(channel):
                    folder = folders.bring_here(checkpoint, run)
            except DamageError as error:
                problems.append(str(error))
                continue
            for problem in dict.fromkeys(problems):
                warn(f"Skipped a damaged checkpoint and used {folder}: {problem}")
            if self.mirror and checkpoint.header:
                Mirror.at(self.mirror).mark_later_as_damaged(checkpoint.header)
                self._bring_best(folder, found, run)
            return folder
        if problems:
            raise DamageError(f"no checkpoint in {run} is intact:", *indented(problems))
        # The same error as the Trainer's own.
        raise ValueError(f"No valid checkpoint found in output directory ({run})")

    @staticmethod
    def _bring_best(folder: Path, found: list[listing.Checkpoint], run: Path) -> None:
        best = json.loads((folder / folders.STATE).read_bytes()).get("best_global_step")
        if checkpoint := next((c for c in found if c.step == best and c.mirror), None):
            try:
                folders.bring_here(checkpoint, run)
            except DamageError as error:
                warn(f"The best checkpoint could not be fetched: {error}")

    def load(self, trainer: Any, folder: str, whole: bool) -> None:
        """The Trainer asks for the generators later, when it has skipped its batches."""
        if whole and not has_optimizer(Path(folder, MANIFEST)):
            warn(f"{folder} has only the model, so the optimizer and the schedule start afresh.")
            whole = False
        if not whole:
            load_flat(trainer.model, None, folder, group=everyone())
            return
        before, problems = generators.capture_globals(), list[str]()
        extra = _extra(trainer)
        if "scaler" in read_manifest(Path(folder, MANIFEST)).contents.objects:
            # A run may go on in a precision that needs no scaler, as under the stock Trainer.
            extra.setdefault("scaler", torch.amp.GradScaler(enabled=False))
        load_flat(trainer.model, trainer.optimizer, folder, extra=extra, group=everyone())
        self.restore_generators = generators.plan_globals(generators.capture_globals(), problems)
        generators.plan_globals(before, problems)()

    @contextmanager
    def staging(self, run: Path, step: int) -> Iterator[Path]:
        """A folder for what the Trainer writes itself. A push to the Hub skips its name."""
        channel, outer = connect([], everyone()), run / "_staging"
        with together(channel, first=True):
            wait_for_saves(run)
            if not (channel and channel.rank):
                shutil.rmtree(outer, ignore_errors=True)
        (folder := outer / listing.directory_name(step, folders.PREFIX)).mkdir(
            parents=True, exist_ok=True
        )
        try:
            self.is_staging = True
            yield folder
        except BaseException:
            shutil.rmtree(outer, ignore_errors=True)
            raise
        finally:
            self.is_staging = False

    def save(self, trainer: Any, run: Path, staged: Path, with_weights: bool) -> Path:
        """`with_weights`: the staged files have them, in the form that their library reads."""
        args, step, channel = trainer.args, trainer.state.global_step, connect([], everyone())
        best = trainer.state.best_global_step
        kept = folders.policy(run, step, args.save_total_limit, best)
        with together(channel):  # Every rank has written what it is going to.
            self._runs.add(run := run.absolute())
        files = [] if channel and channel.rank else [p for p in staged.rglob("*") if p.is_file()]
        held = {file.relative_to(staged).as_posix(): file for file in sorted(files)}
        added = {
            n: file for n, file in held.items() if file.stat().st_size and validate.is_alias(n)
        }
        others = {name: held[name].read_bytes() for name in held.keys() - added.keys()}

        def checked() -> tuple[Path, Live, Request, Options]:
            whole = not args.save_only_model
            live = Live(
                trainer.model,
                trainer.optimizer if whole else None,
                _extra(trainer) if whole else None,
            )
            live.without_base = pretrained.is_adapted(live.models[""].root)
            request = Request(
                step=step,
                policy=kept,
                mirror=self.mirror,
                overwrite=self._went_back or not self.mirror,  # As the Trainer does.
                keeps_later=True,
                prefix=folders.PREFIX,
                sweep=folders.rotate,
            )
            options = Options(
                blocking=False, safetensors=not with_weights, added=added, shows_first=True
            )
            return run, live, request, options

        folder = run / listing.directory_name(step, folders.PREFIX)

        save_step(channel, checked, partial(shutil.rmtree, staged.parent, ignore_errors=True))
        for name, data in others.items():  # Empty or hidden, so no manifest can list them.
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        self.saved_step = step
        self._written = None if channel and channel.rank else (folder, folders.stamp(folder))
        return folder


def _extra(trainer: Any) -> dict[str, Any]:
    held = {"lr_scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return {key: value for key, value in held.items() if value is not None}
