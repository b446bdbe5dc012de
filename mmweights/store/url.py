"""Where something is in a bucket."""

from pathlib import Path
from urllib.parse import urlsplit

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")


class Url(str):
    """Has no credentials in it, so it may be shown."""

    @staticmethod
    def parse(text: str) -> "Url":
        scheme = text.partition("://")[0]
        if scheme not in SCHEMES:
            raise ValueError(f"a URL must start with s3://, gs:// or az://; found {scheme[:10]}://")
        parts = urlsplit(text)
        # Azure's URLs name a container where others have a user.
        has_user = "@" in parts.netloc and not scheme.startswith("a")
        if has_user or ":" in parts.netloc or "?" in text or "#" in text or not parts.netloc:
            raise ValueError(
                f"expected {scheme}://BUCKET/FOLDER. Credentials and a server's address go in "
                "environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
            )
        return Url(text.rstrip("/"))

    def __truediv__(self, name: str | Path) -> "Url":
        return Url(f"{self}/{Path(name).as_posix()}".removesuffix("/."))


Location = Path | Url
