"""A real S3 server on the loopback interface, for the tests, the soak and the benchmark."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

BUCKET = "bucket"
MISSING = "needs SeaweedFS: micromamba create -p .seaweedfs -c conda-forge seaweedfs"


def program() -> str | None:
    installed = Path(__file__).resolve().parent.parent / ".seaweedfs" / "bin"
    return shutil.which("weed", path=f"{installed}{os.pathsep}{os.getenv('PATH', '')}")


def environment(port: int) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": ",".join(filter(None, ("127.0.0.1", os.getenv("NO_PROXY")))),
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


class Server:
    """Keeps its ports and its data across `kill` and `start`."""

    def __init__(self, directory: Path) -> None:
        parts = [
            f"{p}.port{kind}" for p in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self._directory, self._ports = directory, dict(zip(parts, _free_ports(len(parts))))
        self.environment = environment(self._ports["s3.port"])

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        options = {
            "dir": self._directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "master.electionTimeout": "1s",
            "volume.max": 200,
            "volume.preStopSeconds": 0,
            "s3.port.iceberg": 0,
            **self._ports,
        }
        command = [str(program()), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
        with open(self._directory / "log", "ab") as log:
            env = os.environ | self.environment
            self._process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, cwd=self._directory
            )
        try:
            self._wait_until_it_stores()
        except BaseException:
            self.kill()
            raise

    def _wait_until_it_stores(self) -> None:
        import boto3
        from botocore.config import Config

        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"
        keywords = "aws_access_key_id", "aws_secret_access_key", "region_name", "endpoint_url"
        given = dict(zip(keywords, map(self.environment.get, names)))
        client = boto3.client("s3", **given, config=Config(retries={"max_attempts": 0}, proxies={}))
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(Exception):
                client.create_bucket(Bucket=BUCKET)
            with suppress(Exception):
                for _ in range(2):  # A new server takes the first, and stalls 20 s on the second.
                    client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 16))
                return
            time.sleep(0.2)
        raise RuntimeError(
            f"SeaweedFS did not start:\n{(self._directory / 'log').read_text()[-2000:]}"
        )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
