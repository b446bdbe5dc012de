import pytest

from tests.simdev.marks import settle


@pytest.fixture(autouse=True)
def idle_devices():
    settle()
