import threading

import pytest

from mmweights.mirror import backend
from mmweights.mirror.bucket import Bucket
from mmweights.mirror.folder import Folder


@pytest.fixture(params=["directory", "bucket"])
def mirror(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "mirror"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(backend, "PATIENCE", 0.0)


@pytest.fixture
def spy(monkeypatch):
    """Have a function see each call of one method of a place, before it is made."""

    def install(name, see):
        for kind in (Bucket, Folder):

            def call(self, *args, real=getattr(kind, name)):  # noqa: B008
                see(*args)
                return real(self, *args)

            monkeypatch.setattr(kind, name, call)

    return install


@pytest.fixture
def gate(spy):
    """Uploads stop at their first file until this is opened."""

    class Gate:
        reached, opened = threading.Event(), threading.Event()

    spy("send", lambda *_: (Gate.reached.set(), Gate.opened.wait(60)))
    yield Gate
    Gate.opened.set()
