"""Check the arguments that the public calls and the commands have in common."""

import gc
import operator
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmweights.format.records import MAX_STEP
from mmweights.store.windows import Progress

StrPath = str | os.PathLike[str]
# Path("s3://bucket") drops a slash, and would then name a local folder called "s3:".
_URL_IN_PATH = re.compile(r"(^|[/\\])(s3a?|gs|gcs|az|azure|abfss?|adl|https?|hdfs|hf|oss):[/\\]")


def to_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a PathLike; found {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "://" in text or _URL_IN_PATH.search(text):
        raise ValueError(f"path must name a directory on a mounted filesystem; found {text!r}")
    return Path(os.path.expanduser(text))


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; found {value!r}")
    if not least <= (number := operator.index(value)) <= MAX_STEP:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1; found {number}")
    return number


def wanted_step(step: Any) -> int | str | None:
    if isinstance(step, str) and step != "best":
        raise ValueError(f"step must be a number, 'best' or None; found {step!r}")
    return step if step is None or isinstance(step, str) else whole_number(step, "step", 0)


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}")
    return value


def flags(**given: Any) -> list[bool]:
    for name, value in given.items():
        if isinstance(value, str):  # From a command line or a config file, where "False" is true.
            raise TypeError(f"{name} must be True or False; found the string {value!r}")
    return list(map(bool, given.values()))


def reporter(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total); found {progress!r}")
    return progress


def io_mode(io: str) -> str:
    return one_of(io, "io", "auto", "mmap", "plain")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records come by the thousand and form no cycles; each full collection walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
