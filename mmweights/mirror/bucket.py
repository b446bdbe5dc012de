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

_PART, _MOST_PARTS, _IN_FLIGHT = 8 << 20, 9000, 96 << 20
_ADVICE = 'needs the "buckets" extra: pip install obstore boto3'
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")


class Bucket:
    def __init__(self, url: Url) -> None:
        self._url = url
        try:
            import obstore.store

            options = _profile() if url.startswith("s3") else {}
        except ImportError:
            raise MirrorError(f"{url} {_ADVICE}") from None
        except Exception as error:
            raise MirrorError(f"cannot use {url}: {_without_secrets(error)}") from None
        # Only silence ends a request: by default, one that takes 30 s does.
        options["client_options"] = {
            "allow_http": True,  # It matters only to somebody who gives an http:// endpoint.
            "timeout": timedelta(hours=1),
            "read_timeout": timedelta(minutes=2),
        }
        options["retry_config"] = {"max_retries": 4, "retry_timeout": timedelta(seconds=10)}
        self._store: Any = self._call(lambda: obstore.store.from_url(url, **options))

    def _call(self, call: Callable[[], T]) -> T:
        """Raises outside the handler, so that obstore's own error is in no traceback."""
        try:
            return call()
        except Exception as error:
            kind, reason = type(error), _without_secrets(error)
        if issubclass(kind, FileNotFoundError) and "NoSuchBucket" not in reason:
            raise FileNotFoundError(reason)
        refused = re.search(r"\b40[0134] [A-Z]", reason) and "RequestTimeout" not in reason
        lasting = refused or kind.__name__ != "GenericError"
        raise (MirrorError if lasting else TransientError)(
            f"the mirror {self._url} failed: {reason}"
        )

    def items(self, folder: str = "") -> dict[str, Item]:
        try:
            found = self._call(lambda: self._store.list(folder or None, chunk_size=1000).collect())
        except FileNotFoundError as error:
            raise MirrorError(f"the bucket of {self._url} does not exist: {error}") from None
        return {o["path"]: Item(o["size"], (o["e_tag"], o["last_modified"])) for o in found}

    def read(self, key: str, start: int, stop: int) -> memoryview:
        if start == stop:
            return memoryview(b"")
        return memoryview(self._call(lambda: self._store.get_range(key, start=start, end=stop)))

    def write(self, key: str, data: bytes) -> None:
        self._call(lambda: self._store.put(key, data, use_multipart=False))

    def send(self, key: str, file: Path) -> None:
        part = max(_PART, file.stat().st_size // _MOST_PARTS)
        at_once = max(_IN_FLIGHT // part, 2)
        self._call(lambda: self._store.put(key, file, chunk_size=part, max_concurrency=at_once))

    def copy(self, source: str, key: str) -> bool:
        try:
            self._call(lambda: self._store.copy(source, key))
        except (MirrorError, FileNotFoundError):
            return False
        return True

    def delete(self, key: str) -> None:
        """One at a time: not every server can delete many in one request."""
        with suppress(FileNotFoundError):
            self._call(partial(self._store.delete, key))


def _profile() -> dict[str, Any]:
    """obstore reads the environment by itself, but not the files of AWS's own tools."""
    files = {
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
        "AWS_CONFIG_FILE": "~/.aws/config",
    }
    exist = (os.path.exists(os.path.expanduser(os.getenv(*pair))) for pair in files.items())
    if "AWS_ACCESS_KEY_ID" in os.environ or not ("AWS_PROFILE" in os.environ or any(exist)):
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    options = {"credential_provider": Boto3CredentialProvider(session)}
    endpoint = session.client("s3").meta.endpoint_url
    is_set = endpoint.endswith(".amazonaws.com") or "AWS_ENDPOINT" in os.environ
    return options if is_set else {**options, "endpoint": endpoint}


def _without_secrets(error: Exception) -> str:
    """A request's query may hold a signature, and a server's answer may repeat a key."""
    text, _, answer = str(error).partition("\n\nDebug source")[0].partition("<")
    text += " ".join(re.findall(r"<?Code>(\w+)</", answer))
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    return printable(" ".join(text.split()))[:500]
