"""The command in docs/distributed.md, as typed."""

import os
import re
import subprocess
import sys
from pathlib import Path

from mmweights import open_flat
from tests.ranks.launch import LOOPBACK, PATIENCE
from tests.support import ROOT, steps_in


def test_the_torchrun_commands_train_and_resume(tmp_path):
    commands = re.findall(
        r"^torchrun .* tools.*", (ROOT / "docs" / "distributed.md").read_text(), re.M
    )
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, **LOOPBACK, "PATH": path, "PYTHONPATH": str(ROOT)}
    outputs = []
    for command in commands:
        with subprocess.Popen(
            command.split(), cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        ) as torchrun:
            try:
                outputs.append(torchrun.communicate(timeout=2 * PATIENCE)[0])
            finally:
                torchrun.terminate()  # Unlike kill(), this lets it stop its workers.
        assert torchrun.returncode == 0
    first, second = outputs
    assert "resumed" not in first and "resumed at step 20" in second
    assert steps_in(tmp_path / "checkpoints" / "fsdp") == [10, 20, 30]
    assert open_flat(tmp_path / "checkpoints" / "fsdp")["0.weight"].shape == (64, 16)
