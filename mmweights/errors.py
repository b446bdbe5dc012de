"""The errors and the warning of every layer, and how their messages show things."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterable

log = logging.getLogger("mmweights")


class CheckpointError(Exception):
    """A checkpoint is missing or damaged, does not fit, or cannot hold a value.

    Each argument is one line of the message. A line may quote a name from a file, so its control
    characters are escaped.
    """

    def __str__(self) -> str:
        return "\n".join(printable(str(line)) for line in self.args)


class OtherFormatError(CheckpointError):
    """A file may be sound, but it is of a kind that mmweights does not read."""


class NoCheckpointError(CheckpointError):
    """Nothing has been saved here: the only error that `missing_ok` forgives."""


class UnreadableError(CheckpointError):
    """One checkpoint cannot be read, which says nothing about the others of its run."""


class DamageError(UnreadableError):
    """A checkpoint's bytes are wrong: the only error that falls back to an older one."""


class ManifestError(UnreadableError):
    """A manifest is as it was written, and holds something that cannot be built here."""


class ThinnedError(CheckpointError):
    """A resume needs an optimizer that keep_optimizer has dropped."""


class ChangedError(CheckpointError):
    """A tensor changed before an overlapped save had copied it."""


class MirrorError(CheckpointError):
    """A mirror cannot be reached, or refuses."""


class CheckpointWarning(UserWarning):
    """A call succeeded, but skipped or left out something that it names."""


def warn(message: str) -> None:
    """Warn at the line that called into the package."""
    package = os.path.dirname(__file__) + os.sep
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), CheckpointWarning, stacklevel=level)


def log_done(action: str, step: int | None, where: object, count: int, began: float) -> None:
    """Log the one line of a save, retirement, upload or resume. `began` is by perf_counter."""
    what = "a tree" if step is None else f"step {step}"
    seconds = time.perf_counter() - began
    log.info("%s %s: %s in %.2f s, %s", action, what, size(count), seconds, printable(str(where)))


def roll_back_command(mirror: object, step: int | str = "STEP") -> str:
    """Return the command that rolls a run back. It names the mirror, or a load would undo it."""
    return f"mmweights prune RUN --after {step}" + (f" --mirror {mirror}" if mirror else "")


def warn_of_divergence(checkpoint: object, mirror: object) -> None:
    warn(
        f"The parameters of {checkpoint} hold NaN or infinity. The run's last finite "
        f"checkpoint, if it has one, is kept. To go back to it, run: {roll_back_command(mirror)}"
    )


def printable(text: str) -> str:
    """Escape control characters, so that a name from a manifest cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(count: float) -> str:
    """Return a number of bytes as text, such as "1.5 GiB"."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} B"


def join_first_few(items: Iterable[str], separator: str = ", ") -> str:
    """Join the first few items of a list that may be long."""
    return separator.join(_first_few(items, 8))


def indented(items: Iterable[str]) -> list[str]:
    """Return the first few items of a list that may be long, as lines of an error."""
    return [f"  {item}" for item in _first_few(items, 12)]


def _first_few(items: Iterable[str], most: int) -> list[str]:
    listed = list(items)
    rest = [f"... and {len(listed) - most} more"] if len(listed) > most else []
    return [*map(printable, listed[:most]), *rest]
