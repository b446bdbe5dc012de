"""Checkpointer: load_flat on entering, and save_flat when due or when the job is told to stop."""

import inspect
import time
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, SupportsFloat

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import ChangedError, MirrorError, warn
from mmweights.loading import load_flat
from mmweights.loop.extra import PlainValues, refilled
from mmweights.loop.signals import Signals
from mmweights.loop.votes import Votes
from mmweights.ranks.channel import connect, everyone
from mmweights.saving import Saved, save_flat
from mmweights.state.live import Models
from mmweights.store.mirror.remote import Mirror
from mmweights.store.run import Run

_AUTO_SECONDS, _AUTO_SHARE = 60.0, 0.01


class Checkpointer:
    """Resumes a run, saves it as it goes, and saves and exits on a signal.

    Args:
        model, opt, path, extra, mirror: As for save_flat and load_flat.
        every: Steps, a time, or "auto": as often as 1% of training time pays for, and at most once
            a minute.
        options: Other keywords of save_flat. `group` is all ranks by default.

    Attributes:
        step: Steps completed.
        extra: The plain values of `extra`, as they were saved. Changes to them are saved too.
    """

    def __init__(
        self,
        model: Models,
        opt: Any = None,
        path: StrPath = "checkpoints",
        *,
        extra: Mapping[str, Any] | None = None,
        every: int | timedelta | Literal["auto"] = "auto",
        mirror: StrPath | None = None,
        **options: Any,
    ) -> None:
        self._steps, self._seconds = _interval(every)
        _check(options)
        run = arguments.to_path(path).absolute()  # As the mirror is, in case of a later chdir.
        self._is_auto, self._args = every == "auto", (model, opt, run)
        self._extra = extra if isinstance(extra, MutableMapping) else dict(extra or {})
        self._overlaps = options.pop("overlap", options.get("blocking") is not True)
        self._blocks = options.pop("blocking", False)
        second = arguments.to_mirror(mirror, run)
        self._options: dict[str, Any] = {"extra": self._extra, "mirror": second, **options}
        self.step, self.extra = 0, PlainValues(self._extra)
        self._votes: Votes | None = None
        self._saved: Saved | None = None
        self._metric: SupportsFloat | None = None
        self._is_open = self._is_unsaved = self._is_on_trial = self._has_overlapped = False

    def __enter__(self) -> "Checkpointer":
        options = self._options = {"group": everyone(), **self._options}
        shared = {
            k: options[k] for k in ("extra", "mirror", "group", "io", "progress") if k in options
        }
        loaded = load_flat(*self._args, missing_ok=True, **shared)
        for key, value in loaded.extra.items():
            self._extra[key] = refilled(self._extra.get(key), value)
        self.step = loaded.step
        # A job that was killed during its last upload has no step left to save.
        if loaded.path and (mirror := options["mirror"]):
            self._is_unsaved = all(c.step != self.step for c in Mirror.at(mirror).known())
        if channel := connect([], options["group"]):
            self._votes = Votes(channel)
            self._is_unsaved = self._votes.cast([self._is_unsaved], now=True)[0]
        self._last_step = self._last_save = time.monotonic()
        self._pause, self._usual = 0.0, 0.0
        self._is_open, self._signals = True, Signals()
        self._signals.catch()
        return self

    def after_step(self, step: int, metric: SupportsFloat | None = None) -> None:
        """Call this on every rank when a step is complete. It may save, and it may exit."""
        self._require_open()
        before, self.step = self.step, arguments.whole_number(step, "step", 0)
        self._metric, self._is_unsaved, now = metric, True, time.monotonic()
        took, self._last_step = now - self._last_step, now
        if self._pause:  # The step after a save pays for some of it too.
            cost, self._pause = self._pause + max(took - self._usual, 0), 0.0
            self._seconds = (
                max(_AUTO_SECONDS, cost / _AUTO_SHARE) if self._is_auto else self._seconds
            )
        self._usual = took
        is_due = now - self._last_save >= self._seconds or self._was_dropped(self._is_on_trial)
        flags = [is_due, *self._signals.flags()]
        is_due, *stops = self._votes.cast(flags, self._is_on_trial) if self._votes else flags
        self._is_on_trial = False
        if any(stops):
            self._finish()
            self._signals.exit(stops)
        if is_due or (self._steps and self.step // self._steps > before // self._steps):
            self._save(self._blocks, self._overlaps)

    def save(self, step: int | None = None, metric: SupportsFloat | None = None) -> Saved:
        """Save now. When this returns, the checkpoint is durable on the local disk."""
        self._require_open()
        self.step, self._metric = self.step if step is None else step, metric
        return self._save(blocking=True, overlap=False)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._finish()
                flags = [False, *self._signals.flags()]
                if any(stops := (self._votes.cast(flags, True) if self._votes else flags)[1:]):
                    self._signals.exit(stops)
        finally:
            self._is_open = False
            self._signals.release()

    def _require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("use it in a with block: with Checkpointer(...) as run:")

    def _save(self, blocking: bool, overlap: bool) -> Saved:
        began = time.monotonic()
        overlap = not self._was_dropped(wait=True) and overlap and self._overlaps
        if self._votes:
            self._votes.forget()
        how = {"blocking": blocking, "overlap": overlap, **self._options}
        self._saved = save_flat(*self._args, step=self.step, metric=self._metric, **how)
        # The first overlapped save shows whether this loop allows them, so the next step awaits it.
        self._is_on_trial = overlap and not self._has_overlapped
        self._has_overlapped |= overlap
        self._last_step = self._last_save = time.monotonic()
        self._is_unsaved, self._pause = False, self._last_save - began
        return self._saved

    def _was_dropped(self, wait: bool) -> bool:
        """Whether weights changed under the last save. Any other failure is raised."""
        job = self._saved and self._saved._job
        if not job or not (wait or job.done.is_set()):
            return False
        try:
            job.wait()
        except ChangedError as error:
            if self._overlaps:
                self._overlaps = False
                warn(f"Saving again, and from now on without overlap: {error}")
            return True
        return False

    def _finish(self) -> None:
        if self._was_dropped(wait=True) or self._is_unsaved:
            with suppress(MirrorError):  # That of an earlier upload. This one has yet to be tried.
                self._save(blocking=True, overlap=False)
        for work in Run.at(self._args[2]).unfinished():
            work.wait()


def _interval(every: Any) -> tuple[int, float]:
    """In steps, or else in seconds."""
    if every == "auto":
        return 0, _AUTO_SECONDS
    if isinstance(every, timedelta) and every >= timedelta(0):
        return 0, every.total_seconds()
    if isinstance(every, str | timedelta | float):
        raise ValueError(f"every must be a number of steps, a timedelta or 'auto'; found {every!r}")
    return arguments.whole_number(every, "every", 1), float("inf")


def _check(options: dict[str, Any]) -> None:
    """Now, and not at the first save."""
    if given := options.keys() & {"step", "metric"}:
        raise TypeError(f"pass {given.pop()} to after_step")
    (bound := inspect.signature(save_flat).bind(None, **options)).apply_defaults()
    arguments.policy(*map(bound.arguments.get, ("keep", "keep_best", "keep_every")))
    arguments.flags(
        **{name: bound.arguments[name] for name in ("overwrite", "share", "safetensors")}
    )
    arguments.require_background(options.get("overlap"), options.get("blocking"))
    arguments.one_of(bound.arguments["mode"], "mode", "min", "max")
