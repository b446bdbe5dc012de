"""An S3 server in memory, for what the real one of the tests cannot be made to do."""

import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import uuid4
from xml.etree.ElementTree import Element, SubElement, tostring

BUCKET = "fake"


@dataclass
class Request:
    method: str
    target: str  # As sent. To a proxy, that is a whole URL.
    key: str
    query: dict
    access_key: str
    region: str
    body: bytes


class RefusedError(Exception):
    """Takes a status and a code. `before` raises it to refuse a request."""


def xml(root, **fields):
    element = Element(root)
    for name, value in fields.items():
        SubElement(element, name).text = str(value)
    return element


class FakeS3(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Connection)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.folder = uuid4().hex
        self.url = f"s3://{BUCKET}/{self.folder}"
        self.page_size = 1000
        self.before = lambda request: None
        self.requests = []
        self.objects = {}
        self.parts = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up."""

    def answer(self, request, headers):
        """Return the status and the body."""
        self.requests.append(request)
        self.before(request)
        key, query = request.key, request.query
        if "list-type" in query:
            return 200, tostring(self.page(query))
        if "uploads" in query or "uploadId" in query:
            return 200, self.in_parts(request)
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return 204, b""
        if request.method == "PUT":
            source = unquote(headers.get("x-amz-copy-source", "")).partition(f"{BUCKET}/")[2]
            self.objects[key] = self.objects[source] if source else request.body
            return 200, b""
        if request.method != "GET":
            raise RefusedError(501, "NotImplemented")
        if key not in self.objects:
            raise RefusedError(404, "NoSuchKey")
        return 206, self.objects[key]

    def in_parts(self, request):
        parts = self.parts.setdefault(request.key, {})
        if request.method == "PUT":
            parts[int(request.query["partNumber"])] = request.body
            return b""
        if request.method == "POST" and "uploadId" in request.query:
            self.objects[request.key] = b"".join(part for _, part in sorted(parts.items()))
        del self.parts[request.key]
        return tostring(xml("Result", UploadId="1", ETag="1"))

    def page(self, query):
        prefix = query.get("prefix", "")
        entries = {}
        for key, data in self.objects.copy().items():
            if key.startswith(prefix):
                first, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    folder = f"{prefix}{first}/"
                    entries[folder] = xml("CommonPrefixes", Prefix=folder)
                else:
                    date = "2026-01-01T00:00:00Z"
                    entries[key] = xml(
                        "Contents", Key=key, Size=len(data), ETag=hash(data), LastModified=date
                    )
        names = sorted(name for name in entries if name > query.get("continuation-token", ""))
        shown = names[: self.page_size]
        more = {"NextContinuationToken": shown[-1]} if shown != names else {}
        result = xml("ListBucketResult", **more)
        result.extend(sorted((entries[name] for name in shown), key=lambda entry: entry.tag))
        return result


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        scope = re.search("Credential=([^,]+)", self.headers["Authorization"])[1].split("/")
        request = Request(
            self.command,
            self.path,
            key=unquote(url.path).partition(f"/{BUCKET}/")[2],
            query=dict(parse_qsl(url.query, keep_blank_values=True)),
            access_key=scope[0],
            region=scope[2],
            body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        try:
            status, body = self.server.answer(request, self.headers)
        except RefusedError as refusal:
            status, code = refusal.args
            body = tostring(xml("Error", Code=code))
        self.send_response_only(status)
        if status == 206:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
            body = body[first : last + 1]
        self.send_header("ETag", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_DELETE = do_GET
