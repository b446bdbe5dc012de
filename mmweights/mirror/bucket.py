"""A mirror in S3, GCS or Azure, through obstore."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mmweights.errors import MirrorError, printable
from mmweights.mirror.backend import Item, SilenceError, T, Top, TransientError
from mmweights.store.url import Url

if TYPE_CHECKING:
    from mmweights.mirror.aws import Aws

_LEAST_PART_SIZE = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000 in one upload.
_BYTES_IN_FLIGHT = 96 << 20
_MAY_BE_SLOW = 256 << 10  # A smaller request that times out has met silence, and not a slow link.

# How long a request may go unanswered. The time that its own bytes take to leave counts too.
SILENCE = timedelta(minutes=2)
_SILENCE_ON_A_SLOW_LINK = timedelta(minutes=30)

# The settings of its HTTP client that obstore takes from variables such as AWS_PROXY_URL.
_CLIENT_SETTINGS = (
    *("allow_http", "allow_invalid_certificates", "user_agent", "default_content_type"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    *("timeout", "connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    "http2_keep_alive_while_idle",
)
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")
_REFUSAL = re.compile(r"\b(40[01345]|501) [A-Z]")  # An HTTP status, as in "403 Forbidden".
_EXPIRED_KEYS = re.compile("ExpiredToken|TokenRefreshRequired")
_WRONG_REGION = re.compile("configured region|AuthorizationHeaderMalformed")


class _OddKeyError(MirrorError):
    """A listing has a key that obstore cannot name, such as one with `//` in it."""


class _Clients(NamedTuple):
    usual: Any
    patient: Any  # For a slow link.
    aws: "Aws | None"


class Bucket:
    """The `Backend` for the keys under a URL. Secrets are taken out of the errors it raises."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._clients: _Clients | None = None

    def _connected(self) -> _Clients:
        clients = self._clients
        if clients is None:
            try:
                clients = _connect(self._url)
            except ImportError:
                advice = 'needs the "buckets" extra: pip install obstore boto3'
                raise MirrorError(f"{self._url} {advice}") from None
            except Exception as error:
                raise MirrorError(f"cannot use {self._url}: {_without_secrets(error)}") from None
            self._clients = clients
        return clients

    def _call(self, call: Callable[[_Clients], T]) -> T:
        """Return the result of a call to a client, or raise its error as one of `Backend`'s."""
        clients = self._connected()
        try:
            return call(clients)
        except Exception as error:
            translated = self._translated(error)
        # Raised outside the handler, so that the client's own error is in no traceback.
        raise translated

    def _translated(self, error: Exception) -> Exception:
        kind = type(error).__name__
        reason = _without_secrets(error)
        if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in reason:
            return FileNotFoundError(reason)
        message = f"the mirror {self._url} failed: {reason}"
        if kind == "InvalidPathError":
            return _OddKeyError(message)
        if _EXPIRED_KEYS.search(reason):
            self._clients = None  # Another program may have put new keys in AWS's files.
            return TransientError(message)
        if _WRONG_REGION.search(reason):
            return MirrorError(f"{message}. Set AWS_REGION to the bucket's region.")
        if "kind: Timeout" in str(error):
            return SilenceError(f"{message}: timed out")
        is_refused = _REFUSAL.search(reason) and "RequestTimeout" not in reason
        # Trouble with the network or the server is among what obstore calls generic.
        if kind == "GenericError" and not is_refused:
            return TransientError(message)
        return MirrorError(message)

    def top(self) -> Top:
        listed = self._list("", recursive=False)
        return Top([entry["path"] for entry in listed["objects"]], listed["common_prefixes"])

    def items(self, folder: str) -> dict[str, Item]:
        items = {}
        for entry in self._list(folder, recursive=True)["objects"]:
            name = entry["path"].removeprefix(folder).removeprefix("/")
            if name:  # Some tools stand for a folder with an empty object.
                items[name] = Item(entry["size"], (entry["e_tag"], entry["last_modified"]))
        return items

    def _list(self, folder: str, recursive: bool) -> Any:
        def with_obstore(clients: _Clients) -> Any:
            if recursive:
                return {"objects": clients.usual.list(folder or None, chunk_size=1000).collect()}
            return clients.usual.list_with_delimiter()

        try:
            return self._call(with_obstore)
        except FileNotFoundError as error:
            raise MirrorError(f"the bucket of {self._url} does not exist: {error}") from None
        except _OddKeyError:
            aws = self._connected().aws
            if not aws:
                raise
        return self._call(lambda _: aws.list(self._url, folder, recursive))

    def read(self, key: str, start: int, stop: int) -> memoryview:
        if start == stop:
            return memoryview(b"")
        return memoryview(self._call(lambda c: c.usual.get_range(key, start=start, end=stop)))

    def write(self, key: str, data: bytes) -> None:
        self._put(key, data, len(data))

    def send(self, key: str, file: Path) -> None:
        self._put(key, file, file.stat().st_size)

    def _put(self, key: str, source: bytes | Path, size: int) -> None:
        """Upload many parts at once. If they time out, the link may be slow: send one at a time."""
        part_size = max(_LEAST_PART_SIZE, size // _MOST_PARTS)

        def put(client: Any, parts_at_once: int) -> None:
            client.put(key, source, chunk_size=part_size, max_concurrency=parts_at_once)

        try:
            self._call(lambda clients: put(clients.usual, max(_BYTES_IN_FLIGHT // part_size, 2)))
        except SilenceError:
            if size < _MAY_BE_SLOW:
                raise
            self.top()  # A server that is silent does not answer this either.
            self._call(lambda clients: put(clients.patient, 1))

    def copy(self, source: str, key: str) -> bool:
        try:
            self._call(lambda clients: clients.usual.copy(source, key))
        except (MirrorError, FileNotFoundError):
            return False
        return True

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda clients: clients.usual.delete(key))


def _connect(url: Url) -> _Clients:
    """Make the clients for a URL, with the settings that the user has now."""
    import obstore.store

    aws = None
    options: dict[str, Any] = {}
    http: Any = {
        "allow_http": True,  # It matters only to somebody who gives an http:// endpoint.
        "timeout": timedelta(hours=1),  # By default, a request that takes 30 s is ended.
        "read_timeout": SILENCE,
    }
    if url.startswith("s3"):
        from mmweights.mirror.aws import Aws

        aws = Aws()
        options = aws.store_options()
        http |= aws.client_options()
    # Once it is given any of these settings, obstore reads none of them from the environment.
    prefix = {"s3": "AWS", "gs": "GOOGLE"}.get(url[:2], "AZURE")
    for name in _CLIENT_SETTINGS:
        if value := os.getenv(f"{prefix}_{name.upper()}"):
            http[name] = value
    options["retry_config"] = {"max_retries": 4, "retry_timeout": timedelta(seconds=10)}
    patient_http: Any = {**http, "read_timeout": _SILENCE_ON_A_SLOW_LINK}
    return _Clients(
        usual=obstore.store.from_url(url, client_options=http, **options),
        patient=obstore.store.from_url(url, client_options=patient_http, **options),
        aws=aws,
    )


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
