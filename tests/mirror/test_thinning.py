"""Dropping optimizers and named steps in a mirror."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmweights import CheckpointError, checkpoints
from mmweights.arguments import to_location
from mmweights.cli.main import main
from mmweights.errors import MirrorError
from mmweights.mirror import upload
from mmweights.mirror.folder import Folder
from mmweights.mirror.remote import Mirror
from tests.mirror.places import restart
from tests.store.scenarios import get, get_weights, put


def resumable(mirror):
    """The steps that have an optimizer's files in a mirror."""
    fresh = Mirror(to_location(mirror))
    fresh.scan()
    files = fresh.seen_files().items()
    folders = [folder for folder, names in files if any("optimizer" in name for name in names)]
    return sorted(int(folder.split("-")[1]) for folder in folders)


def test_saves_thin_the_mirror_too(run, mirror):
    for step in (1, 2, 3):
        put(run, step, metric=step, keep_optimizer=1, mirror=mirror).wait()
    shutil.rmtree(run)
    restart()
    assert (resumable(mirror), get(run, mirror=mirror)) == ([3], (3, 3))
    assert get_weights(mirror, step="best") == (1, 1)
    assert main(["verify", str(mirror)]) == 0
    with pytest.raises(CheckpointError, match="keep_optimizer has dropped"):
        get(mirror, step=2)
    put(run, 4, keep_optimizer=1, mirror=mirror).wait()
    assert resumable(mirror) == [4]


def test_prune_thins_and_drops_steps_in_both_places(run, mirror, capsys):
    for step in (1, 2, 3):
        put(run, step, keep_every=1, mirror=mirror).wait()
    both = ["prune", str(run), "--mirror", str(mirror), "--json"]
    assert main([*both, "--keep-optimizer=1", "--dry-run"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["freed_bytes"] == planned["freed_mirror_bytes"] == 2 * 80
    assert resumable(mirror) == [1, 2, 3]
    assert main([*both, "--keep-optimizer=1"]) == main([*both, "--step=2"]) == 0
    put(run, 4, mirror=mirror).wait()
    assert [c.step for c in checkpoints(mirror)] == [c.step for c in checkpoints(run)] == [1, 3, 4]
    assert resumable(mirror) == [3, 4]


def test_a_step_keeps_its_optimizer_while_it_is_being_sent(run, mirror, gate):
    put(run, 1, keep_optimizer=1, mirror=mirror)
    assert gate.reached.wait(60)
    last = put(run, 2, keep_optimizer=1, mirror=mirror)
    assert get(run, step=1) == (1, 1)
    gate.opened.set()
    last.wait()
    assert resumable(mirror) == resumable(run) == [2]


def test_a_step_that_is_thinned_just_before_its_upload_is_still_sent(run, tmp_path, monkeypatch):
    def thin_first(*args, real=upload.share_out):
        if args[1].name.endswith("1"):
            assert main(["prune", str(run), "--keep-optimizer=1"]) == 0
        return real(*args)

    put(run, 1, metric=1)
    monkeypatch.setattr(upload, "share_out", thin_first)
    put(run, 2, metric=2, mirror=tmp_path / "mirror").wait()
    assert get_weights(tmp_path / "mirror", step="best") == (1, 1)


@pytest.mark.usefixtures("quick")
@pytest.mark.filterwarnings("ignore:Could not tidy.*injected")
@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=2, max_size=5))
def test_wherever_uploads_stop_the_mirror_can_resume(tmp_path_factory, faults):
    """Each save's upload fails at some change, and its process may be killed. Each is the best."""
    root = tmp_path_factory.mktemp("thinning")
    run, mirror = root / "run", root / "mirror"
    options = {"keep_optimizer": 1, "keep_every": 1, "mirror": mirror}
    put(run, 1, **options).wait()
    for step, (allowed, is_killed) in enumerate(faults, start=2):
        with pytest.MonkeyPatch.context() as patch:
            refuse_after(allowed, patch)
            try:
                put(run, step, metric=-step, **options).wait()
            except MirrorError:
                assert get(mirror)[0] <= step
            else:
                assert get(mirror) == (step, step)
        if is_killed:
            restart()
    put(run, 99, **options).wait()
    assert [c.step for c in checkpoints(mirror)] == [c.step for c in checkpoints(run)]
    assert resumable(mirror) == [99]
    assert main(["verify", str(mirror)]) == 0


def refuse_after(allowed, patch):
    changes = []
    for name in ("write", "send", "copy", "delete"):

        def change(*args, real=getattr(Folder, name)):  # noqa: B008
            changes.append(args)
            if len(changes) > allowed:
                raise MirrorError("injected")
            return real(*args)

        patch.setattr(Folder, name, change)


def test_a_resume_takes_the_mirrors_copy_of_a_step_that_is_thinned_on_the_disk(run, mirror):
    for step in (1, 2):
        put(run, step, mirror=mirror).wait()
    assert main(["prune", str(run), "--keep-optimizer=1"]) == 0
    assert get(run, step=1, mirror=mirror) == (1, 1)
    assert main(["prune", str(run), "--after=1", "--mirror", str(mirror)]) == 0
    assert get(run, mirror=mirror) == (1, 1)


@pytest.mark.parametrize("option", ["--after=2", "--step=3"])
def test_prune_does_not_drop_the_last_optimizer(run, mirror, option, capsys):
    for step in (1, 2, 3):
        put(run, step, keep_optimizer=1, mirror=mirror).wait()
    assert main(["prune", str(run), option, "--mirror", str(mirror)]) == 1
    assert "nothing that can resume" in capsys.readouterr().err
    assert get(run) == get(mirror) == (3, 3)
