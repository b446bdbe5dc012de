import subprocess

import pytest


@pytest.fixture
def only_where_files_are_reused(tmp_path):
    kind = subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "tmpfs"):
        pytest.skip(f"files are not reused on {kind}")
