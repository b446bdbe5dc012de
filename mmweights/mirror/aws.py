"""What boto3 does for an S3 mirror: it knows AWS's settings, and can list a key of any name.

obstore moves the bytes. It reads AWS's variables by itself, but not the files of AWS's own tools.
"""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import boto3
import botocore.session
from botocore.config import Config
from obstore.auth.boto3 import Boto3CredentialProvider

_USUAL_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")


class Aws:
    """AWS's settings as they were when this was made."""

    def __init__(self) -> None:
        self._settings = botocore.session.Session()
        self._session = boto3.Session(
            botocore_session=self._settings, region_name=os.getenv("AWS_REGION")
        )
        proxy = os.getenv("AWS_PROXY_URL")  # This and AWS_ENDPOINT are obstore's own.
        self._is_anonymous = os.getenv("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        config = Config(
            proxies={"http": proxy, "https": proxy} if proxy else None,
            signature_version=botocore.UNSIGNED if self._is_anonymous else None,
        )
        endpoint = os.getenv("AWS_ENDPOINT")
        self._client = self._session.client("s3", endpoint_url=endpoint, config=config)

    def store_options(self) -> dict[str, Any]:
        """Return the keywords that give obstore's client the region, endpoint and credentials."""
        options: dict[str, Any] = {"disable_bulk_delete": True}  # Not every server has it.
        if region := self._session.region_name:
            options["region"] = region
        endpoint = self._client.meta.endpoint_url
        if not _USUAL_ENDPOINT.fullmatch(endpoint):
            options["endpoint"] = endpoint
        if self._is_anonymous:
            return options
        credentials = self._session.get_credentials()
        if credentials is None:
            raise LookupError("found no AWS credentials in the environment, a profile or a role")
        if credentials.method != "env":
            # obstore is to keep no keys. Only boto3 knows when they expire, and it renews them.
            options["credential_provider"] = Boto3CredentialProvider(self._session, ttl=timedelta())
        return options

    def client_options(self) -> dict[str, Any]:
        """Return what obstore's HTTP client needs to trust a server's own certificate."""
        bundle = self._settings.get_config_variable("ca_bundle")
        return {"root_certificate": Path(bundle).expanduser().read_bytes()} if bundle else {}

    def list(self, url: str, folder: str, recursive: bool) -> dict[str, Any]:
        """List a folder under a URL, in the form of obstore's `list_with_delimiter`."""
        parts = urlsplit(url)
        top = f"{unquote(parts.path).strip('/')}/".lstrip("/")
        query = {"Bucket": parts.netloc, "Prefix": f"{top}{folder}/" if folder else top}
        if not recursive:
            query["Delimiter"] = "/"
        objects = []
        folders = []
        while True:
            page = self._client.list_objects_v2(**query)
            for entry in page.get("Contents", ()):
                path = entry["Key"].removeprefix(top)
                version = {"e_tag": entry.get("ETag"), "last_modified": entry["LastModified"]}
                objects.append({"path": path, "size": entry["Size"], **version})
            for entry in page.get("CommonPrefixes", ()):
                folders.append(entry["Prefix"].removeprefix(top).removesuffix("/"))
            if "NextContinuationToken" not in page:
                return {"objects": objects, "common_prefixes": folders}
            query["ContinuationToken"] = page["NextContinuationToken"]
