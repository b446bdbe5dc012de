"""Buckets as they are set up at work: their keys, settings, rights, neighbours and links."""

import shutil
import ssl
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch

from mmweights import CheckpointError, CheckpointWarning, open_flat, save_flat
from mmweights.errors import MirrorError
from mmweights.mirror import backend, bucket, remote
from tests.mirror.fake_s3 import FakeS3, RefusedError
from tests.mirror.places import newest, put, restart, steps
from tests.support import steps_in


@pytest.fixture
def s3(monkeypatch, tmp_path):
    with FakeS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.endpoint)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        yield server
        restart()
        server.shutdown()


@pytest.fixture
def no_keys_in_the_environment(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def refusing(is_refused, status, code):
    def before(request):
        if is_refused(request):
            raise RefusedError(status, code)

    return before


@pytest.mark.usefixtures("no_keys_in_the_environment")
def test_temporary_keys_are_renewed_before_the_server_refuses_them(s3, run, tmp_path, impatient):
    issued = tmp_path / "issued.json"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {issued}\n")
    for step in (1, 2):
        soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 540))
        fields = f'"AccessKeyId": "key{step}", "SecretAccessKey": "dummy", "Expiration": "{soon}"'
        issued.write_text(f'{{"Version": 1, {fields}}}')
        s3.requests.clear()
        put(run, s3.url, step).wait()
        assert {request.access_key for request in s3.requests} == {f"key{step}"}


@pytest.mark.usefixtures("no_keys_in_the_environment")
def test_keys_that_another_program_has_renewed_in_the_file_are_taken(s3, run, tmp_path):
    for step in (1, 2):
        lines = f"[default]\naws_access_key_id = key{step}\naws_secret_access_key = dummy\n"
        (tmp_path / "credentials").write_text(lines)
        s3.before = refusing(lambda r, step=step: r.access_key != f"key{step}", 400, "ExpiredToken")
        put(run, s3.url, step).wait()
    assert steps(s3.url) == [1, 2]


@pytest.mark.usefixtures("no_keys_in_the_environment")
def test_with_no_keys_the_error_says_so(s3):
    with pytest.raises(CheckpointError, match="no AWS credentials"):
        steps(s3.url)
    assert not s3.requests


@pytest.mark.parametrize("keys_are_in", ["the environment", "the profile"])
def test_the_region_and_the_endpoint_of_a_profile_are_used(s3, run, tmp_path, request, keys_are_in):
    monkeypatch = request.getfixturevalue("monkeypatch")
    lines = ["[profile job]", "region = eu-north-1", f"endpoint_url = {s3.endpoint}"]
    if keys_are_in == "the profile":
        request.getfixturevalue("no_keys_in_the_environment")
        lines += ["aws_access_key_id = dummy", "aws_secret_access_key = dummy"]
    (tmp_path / "config").write_text("\n".join(lines))
    monkeypatch.setenv("AWS_PROFILE", "job")
    monkeypatch.setenv("AWS_PROXY_URL", s3.endpoint)  # So that even a fault reaches no real cloud.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    put(run, s3.url, 1).wait()
    assert {request.region for request in s3.requests} == {"eu-north-1"}
    assert all(request.target.startswith(s3.endpoint) for request in s3.requests)


def test_the_wrong_region_is_named_at_once(s3):
    s3.before = refusing(lambda request: True, 301, "PermanentRedirect")
    with pytest.raises(CheckpointError, match="Set AWS_REGION"):
        steps(s3.url)
    assert len(s3.requests) == 1


@pytest.mark.parametrize("variable", ["AWS_PROXY_URL", "HTTP_PROXY"])
def test_every_request_goes_through_the_proxy(s3, run, monkeypatch, variable):
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv(variable, s3.endpoint)
    s3.objects[f"{s3.folder}//odd"] = b""  # This takes boto3's client too.
    put(run, s3.url, 1).wait()
    assert steps(s3.url) == [1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_servers_own_certificate_is_trusted_once_it_is_named(
    s3, run, tmp_path, monkeypatch, impatient
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-days",
        "1",
    ]
    for extension in ("subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"):
        command += ["-addext", extension]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with FakeS3(tls) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        with pytest.raises(CheckpointError):
            steps(server.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        put(run, server.url, 1).wait()
        assert steps(server.url) == [1]
        server.shutdown()


def test_no_request_deletes_many_keys(s3, run):
    for step in (1, 2, 3):
        put(run, s3.url, step, keep=1).wait()  # The server answers such a request with 501.
    assert {key.split("/")[1] for key in s3.objects} == {"step-00000003"}


def test_keys_that_may_not_delete_save_and_roll_back_with_one_warning(s3, run):
    s3.before = refusing(lambda request: request.method == "DELETE", 403, "AccessDenied")
    with pytest.warns(CheckpointWarning, match="Could not tidy up") as warnings:
        for step in range(1, 21):
            put(run, s3.url, step, keep=2).wait()
        put(run, s3.url, 2, value=50, overwrite=True).wait()
        put(run, s3.url, 3, value=60).wait()
    assert len(warnings) == 1
    restart()
    assert (steps(s3.url), newest(s3.url, None)) == ([1, 2, 3], (3, 60))


@pytest.mark.parametrize("name", ["logs//a", "/a", "./a", "../a", "step-00000001/eval//a"])
def test_a_key_that_is_no_path_does_no_harm(s3, run, name):
    s3.page_size = 2
    s3.objects[f"{s3.folder}/{name}"] = b"theirs"
    for step in (1, 2, 3):
        put(run, s3.url, step, keep=2).wait()
    assert (steps(s3.url), newest(run / "new", s3.url)) == ([2, 3], (3, 3))
    assert s3.objects[f"{s3.folder}/{name}"] == b"theirs"


def test_other_peoples_folders_are_not_entered(s3, run):
    s3.page_size = 10
    s3.objects |= {f"{s3.folder}/samples/{number}.png": b"" for number in range(1000)}
    put(run, s3.url, 1).wait()
    assert len(s3.requests) < 20


def test_a_link_too_slow_for_many_parts_at_once_gets_them_one_by_one(s3, run, monkeypatch):
    monkeypatch.setattr(bucket, "SILENCE", timedelta(seconds=1))
    link = threading.Lock()

    def carry(request):
        if len(request.body) > 1 << 20:
            with link:
                time.sleep(1.2)

    s3.before = carry
    model = torch.nn.Linear(1600, 1600)
    save_flat(model, None, run, mirror=s3.url).wait()
    assert torch.equal(open_flat(s3.url)["weight"], model.weight)


def test_a_silent_bucket_does_not_hold_up_saves(s3, run, monkeypatch):
    monkeypatch.setattr(remote, "LONGEST_WAIT", 0.2)
    may_answer = threading.Event()
    s3.before = lambda request: may_answer.wait(600)
    try:
        for _ in range(3):
            saved = put(run, s3.url, None, value=5)
        assert (steps_in(run), s3.objects) == ([1, 2, 3], {})
    finally:
        may_answer.set()
    saved.wait()
    assert steps(s3.url) == [1, 2, 3]


@pytest.mark.parametrize(
    ("error", "tries"), [(backend.TransientError, 9), (backend.SilenceError, 2)]
)
def test_each_fault_in_a_long_call_gets_patience_but_not_for_ever(monkeypatch, error, tries):
    clock = [0]
    monkeypatch.setattr(backend, "time", type(sys)("time"))
    backend.time.monotonic = lambda: clock[-1]
    backend.time.sleep = lambda seconds: None

    def work_for_a_minute_and_fail():
        clock.append(clock[-1] + 60)
        raise error("cut off")

    with pytest.raises(MirrorError, match="cut off"):
        backend.with_retries(work_for_a_minute_and_fail)
    assert len(clock) - 1 == tries
