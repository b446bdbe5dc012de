"""Stand between the library and each call that it makes to the filesystem."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from mmweights.store import fs, memory

# The rest of fs is built on these, or only tells what kind of filesystem a file is on.
CALLS = {
    fs: "open_file close stat list_directory make_directory remove_directory rename link unlink"
    " free_space read_some write_some resize reserve sync_file sync_directory lock is_sole_user",
    memory: "map_window map_private",
}


def site(frame):
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@contextmanager
def intercepted(handler):
    """Each call becomes `handler(name, site, real, *args)`, where `site` is the caller's line."""

    def stand_in(name, real):
        def call(*args, **options):
            frame = sys._getframe(1)
            if frame.f_code.co_name == "sync_directory":
                return real(*args, **options)
            while frame.f_globals is vars(fs):
                frame = frame.f_back
            return handler(name, site(frame), partial(real, **options), *args)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, names in CALLS.items():
            for name in names.split():
                patch.setattr(module, name, stand_in(name, getattr(module, name)))
        yield
