"""A mirror in S3, GCS or Azure, through obstore."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from mmweights.errors import MirrorError, printable
from mmweights.mirror.backend import Item, T, TransientError
from mmweights.store.url import Url

_LEAST_PART_SIZE = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000 in one upload.
_BYTES_IN_FLIGHT = 96 << 20

_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")
_REFUSAL = re.compile(r"\b40[0134] [A-Z]")  # An HTTP status, as in "403 Forbidden".
_AWS_FILES = {  # Each variable, and the path that is used without it.
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}


class Bucket:
    """The `Backend` for the keys under a URL. Secrets are taken out of the errors it raises."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._store = self._connect()

    def _connect(self) -> Any:
        """Return obstore's client for the URL."""
        try:
            import obstore.store

            options = _aws_profile_options() if self._url.startswith("s3") else {}
        except ImportError:
            advice = 'needs the "buckets" extra: pip install obstore boto3'
            raise MirrorError(f"{self._url} {advice}") from None
        except Exception as error:
            raise MirrorError(f"cannot use {self._url}: {_without_secrets(error)}") from None
        # Only silence ends a request: by default, one that takes 30 s does.
        options["client_options"] = {
            "allow_http": True,  # It matters only to somebody who gives an http:// endpoint.
            "timeout": timedelta(hours=1),
            "read_timeout": timedelta(minutes=2),
        }
        options["retry_config"] = {"max_retries": 4, "retry_timeout": timedelta(seconds=10)}
        return self._call(lambda: obstore.store.from_url(self._url, **options))

    def _call(self, call: Callable[[], T]) -> T:
        """Return the result of a call to obstore, or raise its error as one of `Backend`'s."""
        try:
            return call()
        except Exception as error:
            kind = type(error)
            reason = _without_secrets(error)
        # Raised outside the handler, so that obstore's own error is in no traceback.
        raise self._translated(kind, reason)

    def _translated(self, kind: type[Exception], reason: str) -> Exception:
        if issubclass(kind, FileNotFoundError) and "NoSuchBucket" not in reason:
            return FileNotFoundError(reason)
        message = f"the mirror {self._url} failed: {reason}"
        is_refused = _REFUSAL.search(reason) and "RequestTimeout" not in reason
        # Trouble with the network or the server is among what obstore calls generic.
        if kind.__name__ == "GenericError" and not is_refused:
            return TransientError(message)
        return MirrorError(message)

    def items(self, folder: str = "") -> dict[str, Item]:
        try:
            listed = self._call(lambda: self._store.list(folder or None, chunk_size=1000).collect())
        except FileNotFoundError as error:
            raise MirrorError(f"the bucket of {self._url} does not exist: {error}") from None
        return {
            entry["path"]: Item(entry["size"], (entry["e_tag"], entry["last_modified"]))
            for entry in listed
        }

    def read(self, key: str, start: int, stop: int) -> memoryview:
        if start == stop:
            return memoryview(b"")
        return memoryview(self._call(lambda: self._store.get_range(key, start=start, end=stop)))

    def write(self, key: str, data: bytes) -> None:
        self._call(lambda: self._store.put(key, data, use_multipart=False))

    def send(self, key: str, file: Path) -> None:
        part_size = max(_LEAST_PART_SIZE, file.stat().st_size // _MOST_PARTS)
        parts_at_once = max(_BYTES_IN_FLIGHT // part_size, 2)
        self._call(
            lambda: self._store.put(key, file, chunk_size=part_size, max_concurrency=parts_at_once)
        )

    def copy(self, source: str, key: str) -> bool:
        try:
            self._call(lambda: self._store.copy(source, key))
        except (MirrorError, FileNotFoundError):
            return False
        return True

    def delete(self, key: str) -> None:
        # One at a time: not every server can delete many in one request.
        with suppress(FileNotFoundError):
            self._call(partial(self._store.delete, key))


def _aws_profile_options() -> dict[str, Any]:
    """Return the options that make obstore use the credentials and endpoint of an AWS profile.

    It reads the environment by itself, but not the files of AWS's own tools.
    """
    if "AWS_ACCESS_KEY_ID" in os.environ or not _has_aws_profile():
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    options: dict[str, Any] = {"credential_provider": Boto3CredentialProvider(session)}
    endpoint = session.client("s3").meta.endpoint_url
    if not endpoint.endswith(".amazonaws.com") and "AWS_ENDPOINT" not in os.environ:
        options["endpoint"] = endpoint
    return options


def _has_aws_profile() -> bool:
    if "AWS_PROFILE" in os.environ:
        return True
    paths = [os.getenv(variable, default) for variable, default in _AWS_FILES.items()]
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def _without_secrets(error: Exception) -> str:
    """Return an error's message as one line that is safe to show.

    A request's query may hold a signature, and a server's answer may repeat a key.
    """
    message, _, _debug_text = str(error).partition("\n\nDebug source")
    # Of the server's answer, which is XML, only the error codes are kept.
    text, _, answer = message.partition("<")
    text += " ".join(re.findall(r"<?Code>(\w+)</", answer))
    # A URL loses its user and password, and its query.
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    return printable(" ".join(text.split()))[:500]
