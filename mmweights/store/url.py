"""Where something is: at a path, or at a URL in a bucket."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import urlsplit

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")


class Url(str):
    """A place in a bucket. It has no credentials in it, so it may be shown."""

    @staticmethod
    def parse(text: str) -> Url:
        scheme = text.partition("://")[0]
        if scheme not in SCHEMES:
            raise ValueError(f"a URL must start with s3://, gs:// or az://; found {scheme[:10]}://")
        bucket = urlsplit(text).netloc
        is_azure = scheme.startswith("a")
        has_user = "@" in bucket and not is_azure  # Azure names a container there.
        has_port_or_password = ":" in bucket
        if not bucket or has_user or has_port_or_password or "?" in text or "#" in text:
            raise ValueError(
                f"expected {scheme}://BUCKET/FOLDER. Credentials and a server's address go in "
                "environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
            )
        return Url(text.rstrip("/"))

    def __truediv__(self, name: str | Path) -> Url:
        return Url(f"{self}/{Path(name).as_posix()}".removesuffix("/."))


Location = Path | Url
