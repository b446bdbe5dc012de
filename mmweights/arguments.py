"""Check the arguments that the public calls and the commands have in common."""

import gc
import operator
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmweights.format.records import MAX_STEP
from mmweights.store.request import Policy, Rolling
from mmweights.store.url import Location, Url
from mmweights.store.windows import Progress

StrPath = str | os.PathLike[str]
# Path("s3://bucket") drops a slash, and would then name a local folder called "s3:".
_URL_IN_PATH = re.compile(r"(^|[/\\])(s3a?|gs|gcs|az|azure|abfss?|adl|https?|hdfs|hf|oss):[/\\]")
# As scp and rsync take them: me@host:run and host:/run. A time of day has a digit after its colon.
_ON_ANOTHER_HOST = re.compile(r"[\w.-]+@(\[[\w:]+\]|[\w.-]+):(?![0-9])|[\w.-]{2,}:[/~]")


def to_path(path: StrPath) -> Path:
    """Return a path on a mounted filesystem. Refuse one that only looks like that."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a PathLike; found {type(path).__name__}")
    text = os.fsdecode(path)
    if "://" in text or _URL_IN_PATH.search(text):  # Not shown, as it may hold a password.
        raise ValueError(
            "path must name a directory on a mounted filesystem, and looks like a URL. To save to "
            "a bucket, pass its URL as mirror=, in a str."
        )
    if _ON_ANOTHER_HOST.match(text):
        raise ValueError(
            f"{text!r} looks like a path on another host, which mmweights cannot reach. Mount it, "
            "or use a bucket. For a local folder of that name, pass its absolute path."
        )
    if not text:
        raise ValueError(f"path must name a directory on a mounted filesystem; found {text!r}")
    return Path(os.path.expanduser(text))


def to_location(path: StrPath) -> Location:
    """Return a path on a mounted filesystem, or a URL in a bucket."""
    if isinstance(path, str) and path.lower().startswith("file:/"):
        return _from_file_url(path)
    return Url.parse(path) if isinstance(path, str) and "://" in path else to_path(path)


def _from_file_url(url: str) -> Path:
    parts = urlsplit(url)
    if parts.netloc.lower() not in ("", "localhost") or parts.query or parts.fragment:
        raise ValueError("expected file:///ABSOLUTE/PATH, with no host, no ? and no #")
    return to_path(url2pathname(parts.path))


def to_mirror(mirror: StrPath | None, run: Location) -> Location | None:
    if mirror is None:
        return None
    if isinstance(run, Url):
        raise ValueError("with mirror=, path must be a directory")
    location = to_location(mirror)
    if isinstance(location, Url):
        return location
    if os.path.realpath(location) == os.path.realpath(run):
        raise ValueError(f"mirror must be another directory than the run; both are {run}")
    return location.absolute()


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; found {value!r}")
    number = operator.index(value)
    if not least <= number <= MAX_STEP:
        raise ValueError(f"{name} must be from {least} to 2**63 - 1; found {number}")
    return number


def policy(keep: Any, keep_best: Any, keep_every: Any, keep_optimizer: Any) -> Policy:
    """Check what a save is to keep. A Checkpointer that was given no `keep` passes a `Rolling`."""
    rolling = keep if isinstance(keep, Rolling) else None
    return Policy(
        keep=None if rolling else _count_or_none(keep, "keep"),
        keep_best=whole_number(keep_best, "keep_best", 0),
        keep_every=_count_or_none(keep_every, "keep_every"),
        keep_optimizer=_count_or_none(keep_optimizer, "keep_optimizer"),
        rolling=rolling,
    )


def _count_or_none(value: Any, name: str) -> int | None:
    return None if value is None else whole_number(value, name, 1)


def info(value: Any) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError('info must be a dict with string keys, such as {"config": config}')
    return value


def key(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"key must be a key of extra, such as 'ema'; found {value!r}")
    return value


def wanted_step(step: Any) -> int | str | None:
    if isinstance(step, str) and step != "best":
        raise ValueError(f"step must be a number, 'best' or None; found {step!r}")
    return step if step is None or isinstance(step, str) else whole_number(step, "step", 0)


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    if isinstance(value, str):  # From a command line or a config file, where "False" is true.
        raise TypeError(f"{name} must be True or False; found the string {value!r}")
    return bool(value)


def reporter(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total); found {progress!r}")
    return progress


def require_background(overlap: Any, blocking: Any) -> None:
    if overlap and blocking:
        raise ValueError("overlap=True needs blocking=False")


def io_mode(io: str) -> str:
    return one_of(io, "io", "auto", "mmap", "plain")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn off the garbage collector.

    Records come by the thousand and form no cycles, and each full collection walks all of torch.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
