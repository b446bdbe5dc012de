"""Secrets and permissions stay where they are, and text stays text."""

import json
import logging
import os
import pickle
import stat
from dataclasses import asdict

import pytest
import torch
from torch import nn

import mmweights
from mmweights import CheckpointError, CheckpointWarning, checkpoints, load_flat, save_flat
from mmweights.cli.main import main
from mmweights.format import manifest
from tests.support import tiny_run, train


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("prefix", ["../outside", "/tmp/outside", "other", 7])
def test_a_header_names_no_directory_of_its_own(run, prefix):
    path = save_flat(*tiny_run(), run).path / "manifest.msgpack"
    header = asdict(manifest.decode_header(path.read_bytes(), ""))
    with pytest.raises(CheckpointError, match="prefix: expected"):
        manifest.decode_header(manifest.seal({**header, "prefix": prefix}, b""), "")


@pytest.mark.parametrize(
    "name, config, is_taken",
    [
        ("last.pt", {"model_type": "gpt2", "key": "secret"}, False),
        ("pytorch_model.bin", {"lr": 0.1, "key": "secret"}, False),
        ("pytorch_model.bin", {"model_type": "gpt2"}, True),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_takes_only_a_model_folders_config(tmp_path, name, config, is_taken, encoding):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    assert main(["convert", str(tmp_path / name), str(tmp_path / "out"), "--pretrained"]) == 0
    written = [json.loads(path.read_text("utf-8")) for path in tmp_path.glob("out/*.json")]
    assert written == ([config | {"dtype": "float32"}] if is_taken else [])


def test_a_config_that_is_not_json_is_named(tmp_path, capsys):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes(b'{"model_type": "caf\xe9"}')
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--pretrained"]) == 1
    assert "config.json is not JSON" in capsys.readouterr().err


@pytest.mark.parametrize("sharding", [[], ["--shard-size", "200B"]])
def test_a_file_that_convert_replaces_keeps_its_mode(run, tmp_path, sharding):
    save_flat(*tiny_run(), run)
    (out := tmp_path / "out" / "model.safetensors").parent.mkdir()
    out.touch(0o640)
    assert main(["convert", str(run), str(out), "--force", *sharding]) == 0
    assert modes(*out.parent.iterdir()) == {0o640}


@pytest.mark.parametrize("kind", ["step", "model folder", "tree"])
def test_a_checkpoint_that_is_replaced_keeps_its_modes(run, kind):
    model = nn.Linear(2, 2)

    def save():
        if kind != "tree":
            return save_flat(model, None, run, step=1, safetensors=kind == "model folder").path
        mmweights.save(model.state_dict(), run)
        return run

    path = save()
    for file in path.iterdir():
        file.chmod(0o600)
    path.chmod(0o700)
    save()
    assert (modes(path), modes(*path.iterdir())) == ({0o700}, {0o600})


@pytest.mark.parametrize("old", [0o600, 0o666])
def test_a_reused_file_gets_the_mode_of_a_new_one(run, old):
    model, opt = tiny_run(steps=1)
    for file in save_flat(model, opt, run).path.iterdir():
        file.chmod(old)
    for _ in range(3):
        train(model, opt)
        assert modes(*save_flat(model, opt, run, keep=1).path.iterdir()) == {0o644}


@pytest.mark.parametrize("far", ["me@backup:/data", "me@10.0.0.1:run", "backup:/data", "nas:~/run"])
def test_a_path_on_another_host_is_no_local_folder(tmp_path, monkeypatch, far):
    monkeypatch.chdir(tmp_path)
    for places in ({"path": far}, {"path": "run", "mirror": far}):
        with pytest.raises(ValueError, match="another host"):
            save_flat(nn.Linear(1, 1), **places)
    assert os.listdir() == []
    for near in ("lr:0.1", "run@2026-01-01T10:00", tmp_path / far):
        assert save_flat(nn.Linear(1, 1), None, near).path.is_dir()


def test_a_file_url_is_read_as_a_url(tmp_path):
    run = tmp_path / "my run"
    save_flat(nn.Linear(1, 1), None, run)
    path = run.as_uri().removeprefix("file://")
    for start in ("file://", "file://localhost", "FILE://", "file:"):
        assert [c.step for c in checkpoints(start + path)] == [1]
    for url in (f"file://server{path}", f"file://{path}?step=1", f"file://{path}#best"):
        with pytest.raises(ValueError, match="expected file:///"):
            checkpoints(url)


def test_names_from_a_file_are_escaped_in_errors_warnings_and_logs(tmp_path, caplog):
    name, model = "\x1b[2Jgone\nsecond", nn.Linear(1, 1)
    torch.save({**model.state_dict(), name: torch.ones(1)}, tmp_path / "odd.pt")
    with pytest.raises(CheckpointError) as caught:
        load_flat(model, None, tmp_path / "odd.pt")
    lines = str(caught.value).split("\n")
    assert len(lines) == 3 and lines[1].startswith(r"  \x1b[2Jgone\nsecond:")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    (run := tmp_path / name).mkdir()
    (run / "odd.pt").touch()
    with pytest.warns(CheckpointWarning) as heard, caplog.at_level(logging.INFO, "mmweights"):
        load_flat(model, None, run, missing_ok=True)
        save_flat(model, None, run)
    with pytest.raises(CheckpointError) as caught:
        load_flat(model, None, run, step=9)
    assert f"{heard[0].message}{caplog.messages[0]}{caught.value}".isprintable()
