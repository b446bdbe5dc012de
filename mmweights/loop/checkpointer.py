"""Checkpointer: load_flat on entering, and save_flat when due or when the job is told to stop."""

import inspect
import time
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, SupportsFloat

from mmweights import arguments
from mmweights.arguments import StrPath
from mmweights.errors import ChangedError, MirrorError, UnreadableError, warn
from mmweights.format import contents
from mmweights.format.records import MANIFEST
from mmweights.loading import load_flat
from mmweights.loop import trial
from mmweights.loop.changes import Changes
from mmweights.loop.extra import PlainValues
from mmweights.loop.ranking import Ranking
from mmweights.loop.signals import Signals
from mmweights.loop.votes import Votes
from mmweights.mirror.remote import Mirror
from mmweights.ranks.channel import Channel, connect, everyone, position, together
from mmweights.saving import Saved, save_flat, score
from mmweights.state import capture
from mmweights.state.extra.refill import Refilled
from mmweights.state.live import Live, Models
from mmweights.store import admission
from mmweights.store.reader import read_manifest
from mmweights.store.retention import Rolling
from mmweights.store.run import Run, wait_for_saves

_AUTO_SECONDS, _AUTO_SHARE = 60.0, 0.01


class Checkpointer:
    """Resumes a run, saves it as it goes, and saves and exits on a signal.

    Args:
        model, opt, path, extra, mirror: As for save_flat and load_flat.
        every: Steps, a time, or "auto": as often as 1% of training time pays for, and at most once
            a minute.
        strict: As for load_flat.
        options: Other keywords of save_flat. `group` is all ranks by default. Without `keep`, the
            steps that the caller chose all stay. Of the saves that are made by the clock, on a
            signal or for a better metric, the newest three and the best stay.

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
        strict: bool = True,
        **options: Any,
    ) -> None:
        self._steps, self._seconds = _interval(every)
        self._settings = _with_defaults(options)
        (self._strict,) = arguments.flags(strict=strict)
        self._run = arguments.to_path(path).absolute()  # As the mirror is, in case of a chdir.
        self._is_auto, self._model, self._opt = every == "auto", model, opt
        self._extra = extra if isinstance(extra, MutableMapping) else dict(extra or {})
        self._overlaps = options.pop("overlap", options.get("blocking") is not True)
        self._blocks = options.pop("blocking", False)
        self._mirror, self._options = arguments.to_mirror(mirror, self._run), options
        self.step, self.extra = 0, PlainValues(self._extra)
        self._votes: Votes | None = None
        self._saved: Saved | None = None
        self._metric: float | None = None
        self._ranking: Ranking | None = None
        self._is_open = self._is_unsaved = self._is_on_trial = self._has_overlapped = False
        self._was_chosen = True  # Whether the last save was of a step that the caller chose.

    def __enter__(self) -> "Checkpointer":
        self._options.setdefault("group", everyone())
        channel = connect([], self._options["group"])
        self._check_that_it_can_save(channel)
        shared = {k: self._options[k] for k in ("group", "io", "progress") if k in self._options}
        loaded = load_flat(
            self._model,
            self._opt,
            self._run,
            extra=Refilled(self._extra),
            strict=self._strict,
            missing_ok=True,
            mirror=self._mirror,
            **shared,
        )
        self.step, self._metric = loaded.step, None
        # A job that was killed during its last upload has no step left to save.
        if loaded.path and self._mirror:
            self._is_unsaved = all(c.step != self.step for c in Mirror.at(self._mirror).known())
        if channel:
            self._votes = Votes(channel)
            self._is_unsaved = self._votes.cast([self._is_unsaved], now=True)[0]
        self._changes = Changes(Live(self._model, self._opt, self._extra))
        self._last_step = self._last_save = time.monotonic()
        self._pause, self._usual = 0.0, 0.0
        self._is_open, self._signals = True, Signals()
        self._signals.catch()
        return self

    def _check_that_it_can_save(self, channel: Channel | None) -> None:
        settings, is_first_rank = self._settings, not (channel and channel.rank)
        with together(channel, first=True):
            wait_for_saves(self._run)
            trial.check_path(self._run)
            trial.check_state(Live(self._model, self._opt, self._extra), settings["safetensors"])
            if is_first_rank:
                trial.check_disk(self._run)
            if is_first_rank and "mode" in self._options and not settings["overwrite"]:
                found = trial.checkpoints(self._run, self._mirror)
                admission.require_mode(self._run, found, settings["mode"])

    def _is_better(self, metric: float) -> bool:
        if not self._ranking:  # Made only now, as it takes the headers of the whole run.
            found = trial.checkpoints(self._run, self._mirror)
            self._ranking = Ranking(found, self._settings["mode"], self._settings["keep_best"])
        return self._ranking.would_take(metric)

    def after_step(self, step: int, metric: SupportsFloat | None = None) -> None:
        """Call this on every rank when a step is complete. It may save, and it may exit."""
        self._require_open()
        before = self.step
        self._report(step, metric)
        self._time_the_step()
        is_dropped = self._was_dropped(wait=self._is_on_trial)
        is_late = time.monotonic() - self._last_save >= self._seconds
        (is_dropped, is_late, *stops), is_better = self._agree([is_dropped, is_late])
        keep_every = self._settings["keep_every"]
        is_milestone = bool(keep_every) and self.step % keep_every == 0 and self.step != before
        is_multiple = bool(self._steps) and self.step // self._steps > before // self._steps
        is_chosen = is_multiple or is_milestone
        if any(stops):
            self._finish(is_chosen)
            self._signals.exit(stops)
        if is_chosen or is_late or is_dropped or is_better:
            # An overlapped save may be dropped, and no later step could stand in for these.
            overlap = self._overlaps and not (is_milestone or is_better)
            self._save(self._blocks, overlap, is_chosen)

    def save(self, step: int | None = None, metric: SupportsFloat | None = None) -> Saved:
        """Save now. When this returns, the checkpoint is durable on the local disk."""
        self._require_open()
        self._report(self.step if step is None else step, metric)
        return self._save(blocking=True, overlap=False, is_chosen=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._leave()
        finally:
            self._is_open = False
            self._signals.release()

    def _leave(self) -> None:
        is_dropped = self._was_dropped(wait=True)
        found = [self._changes.have_weights_changed(), is_dropped or self._has_moved_on()]
        if self._votes:
            self._votes.forget()
            found = self._votes.cast(found, now=True)
        has_changed, is_outdated = found
        if has_changed:
            if is_dropped or self._is_unsaved:
                warn(
                    f"Step {self.step} was not saved on leaving, as the weights have changed since "
                    "it was reported. Call after_step or save before you break or change them."
                )
            self._wait()
        else:
            self._is_unsaved |= is_outdated
            self._changes.leave_out_later_gradients()
            self._finish(is_chosen=True)
        stops = self._signals.flags()
        if self._votes:
            stops = self._votes.cast(stops, now=True)
        if any(stops):
            self._signals.exit(stops)

    def _has_moved_on(self) -> bool:
        """Return whether `extra` has changed since this step was saved, as at an epoch's end."""
        if self._is_unsaved or not self._saved or not self._extra:
            return False
        try:
            saved = read_manifest(self._saved.path / MANIFEST).contents
        except UnreadableError:
            return True
        own, _ = contents.for_rank(saved, *position())
        return capture.has_moved_on(Live(self._model, self._opt, self._extra), own)

    def _require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("use it in a with block: with Checkpointer(...) as run:")

    def _report(self, step: int, metric: SupportsFloat | None) -> None:
        """Note that the present weights are those of this step."""
        step, checked = arguments.whole_number(step, "step", 0), score(metric)
        self.step, self._metric = step, None if checked is None else float(checked)
        self._is_unsaved = True
        self._changes.mark()

    def _time_the_step(self) -> None:
        now = time.monotonic()
        took, self._last_step = now - self._last_step, now
        if self._pause and self._is_auto:  # The step after a save pays for some of it too.
            cost = self._pause + max(took - self._usual, 0)
            self._seconds = max(_AUTO_SECONDS, cost / _AUTO_SHARE)
        self._pause, self._usual = 0.0, took

    def _agree(self, flags: list[bool]) -> tuple[list[bool], bool]:
        """Return any rank's flags and signals, and whether the first rank's metric is better."""
        flags, is_better = [*flags, *self._signals.flags()], None
        if self._metric is not None:
            counts = not self._votes or self._votes.is_first_rank
            is_better = counts and self._is_better(self._metric)
        is_on_trial, self._is_on_trial = self._is_on_trial, False
        if not self._votes:
            return flags, bool(is_better)
        return self._votes.cast_with_metric(flags, is_on_trial, is_better)

    def _save(self, blocking: bool, overlap: bool, is_chosen: bool) -> Saved:
        began = time.monotonic()
        if self._was_dropped(wait=True):  # This one takes its place, and so its mark.
            is_chosen, overlap = is_chosen or self._was_chosen, False
        if self._votes:
            self._votes.forget()
        options: dict[str, Any] = {"keep": Rolling(not is_chosen), **self._options}
        self._saved = save_flat(
            self._model,
            self._opt,
            self._run,
            step=self.step,
            metric=self._metric,
            extra=self._extra,
            mirror=self._mirror,
            blocking=blocking,
            overlap=overlap,
            **options,
        )
        if self._ranking:
            self._ranking.add(self.step, self._metric)
        # The first overlapped save shows whether this loop allows them, so the next step awaits it.
        self._is_on_trial = overlap and not self._has_overlapped
        self._has_overlapped |= overlap
        self._is_unsaved, self._was_chosen = False, is_chosen or "keep" in self._options
        self._last_step = self._last_save = time.monotonic()
        self._pause = self._last_save - began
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

    def _finish(self, is_chosen: bool) -> None:
        """Save the present step unless that is done, and wait for the disk and the mirror."""
        lacks_its_mark = is_chosen and not self._was_chosen
        if self._was_dropped(wait=True) or self._is_unsaved or lacks_its_mark:
            with suppress(MirrorError):  # That of an earlier upload. This one has yet to be tried.
                self._save(blocking=True, overlap=False, is_chosen=is_chosen)
        self._wait()

    def _wait(self) -> None:
        for work in Run.at(self._run).unfinished():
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


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Check save_flat's keywords now, and not at the first save. Return all of them."""
    if given := options.keys() & {"step", "metric"}:
        raise TypeError(f"pass {given.pop()} to after_step")
    (bound := inspect.signature(save_flat).bind(None, **options)).apply_defaults()
    arguments.policy(*map(bound.arguments.get, ("keep", "keep_best", "keep_every")))
    arguments.flags(
        **{name: bound.arguments[name] for name in ("overwrite", "share", "safetensors")}
    )
    arguments.require_background(options.get("overlap"), options.get("blocking"))
    arguments.one_of(bound.arguments["mode"], "mode", "min", "max")
    arguments.io_mode(bound.arguments["io"])
    return dict(bound.arguments)
