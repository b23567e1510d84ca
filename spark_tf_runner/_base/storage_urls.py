"""What a `storage_path` means, and how to show it without its secrets. Nothing here connects."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, unquote_plus

from spark_tf_runner.errors import ConfigError

# The schemes that pyarrow opens, each with pyarrow's own name for it.
ARROW_SCHEMES = {
    "s3": "s3",
    "s3a": "s3",
    "s3n": "s3",
    "gs": "gs",
    "gcs": "gs",
    "abfs": "abfs",
    "abfss": "abfss",
    "hdfs": "hdfs",
    "viewfs": "viewfs",
}
HADOOP_SCHEMES = ("hdfs", "viewfs")
_AZURE_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")  # These put the container before the "@".
# The value of any other option is taken for a secret.
_HARMLESS_OPTIONS = ("region", "scheme", "retry_limit_seconds", "enable_tls")

_PLAIN_USER = re.compile(r"([^/?]*)@")
# AWS's secret keys contain slashes, and people paste them as they are.
_USER_WITH_SLASHES = re.compile(r"([^/?:@\[]*:[^@]*)@")
_HOST_AND_PORT = re.compile(r"[^/?:]*:\d+($|[/?])")


@dataclass(frozen=True)
class Url:
    """The parts of `scheme://user@host/path?query`. `str()` leaves out those that may be secret.

    As in Spark and TensorFlow, the path is literal: "%20" and "#" mean themselves.
    """

    scheme: str
    user: str = field(repr=False)
    host: str
    path: str
    query: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Url | None:
        """Split the text, or return None if it is the path of a folder."""
        scheme, separator, rest = text.partition("://")
        if not separator:
            return None
        scheme = scheme.lower()
        has_port = ARROW_SCHEMES.get(scheme) != "s3" and _HOST_AND_PORT.match(rest)
        user = _PLAIN_USER.match(rest) or (None if has_port else _USER_WITH_SLASHES.match(rest))
        place, _, query = rest[user.end() if user else 0 :].partition("?")
        host, slash, path = place.partition("/")
        return cls(scheme, user[1] if user else "", host, slash + path, query)

    @property
    def _user_is_secret(self) -> bool:
        return bool(self.user) and (self.scheme not in _AZURE_SCHEMES or ":" in self.user)

    @property
    def has_options(self) -> bool:
        """Whether it says more than where the folder is."""
        return self._user_is_secret or bool(self.query)

    def secrets(self) -> list[str]:
        """Every piece of text that must not be shown."""
        options = [each.partition("=") for each in self.query.split("&")]
        found = [value for name, _, value in options if name not in _HARMLESS_OPTIONS]
        found += [name for name, equals, _ in options if not equals]
        if self._user_is_secret:
            found += self.user.split(":", 1)
        return [each for each in found if each]

    def __str__(self) -> str:
        container = f"{self.user}@" if self.user and not self._user_is_secret else ""
        return f"{self.scheme}://{container}{self.host}{self.path}"


def shown(path: str) -> str:
    """The path as messages may show it."""
    return str(Url.parse(path) or path)


def without_secrets(text: str, path: str) -> str:
    """Blank the path's secrets out of a library's message, however it has escaped them."""
    url = Url.parse(path)
    forms = {
        form
        for secret in (url.secrets() if url else ())
        for form in (
            secret,
            unquote(secret),
            unquote_plus(secret),
            quote(secret, safe="%"),
            quote(unquote(secret), safe=""),
        )
    }
    for form in sorted(forms, key=len, reverse=True):
        # Values such as "r" and "true" also occur inside ordinary words.
        pattern = re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def checked(path: object) -> str:
    """Return the option as an absolute path or a URL, or raise a ConfigError with the cure."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ConfigError(
            f"storage_path must be a folder's path or URL; got a {type(text).__name__}."
        )
    if not text or "\0" in text:
        raise ConfigError("storage_path must be a folder's path or URL, not empty and without NUL.")
    scheme, colon, rest = text.partition(":")
    scheme = scheme.lower() if colon else ""
    if scheme == "dbfs":
        return _databricks_mount(rest)
    if scheme == "file" and rest.startswith("/"):
        text = re.sub(r"^//(localhost(?=/))?", "", rest)
    elif scheme in (*ARROW_SCHEMES, *_AZURE_SCHEMES) and re.match(r"/(?!/)", rest):
        raise ConfigError(
            f"storage_path starts with '{scheme}:/', but a URL starts with '{scheme}://'. "
            "Pass it as a string, since pathlib.Path drops the second slash."
        )
    url = Url.parse(text)
    if url is None:
        return os.path.abspath(os.path.expanduser(text))  # Executors work in another folder.
    if url.scheme in ARROW_SCHEMES and url.scheme not in HADOOP_SCHEMES and not url.host:
        raise ConfigError(
            f"storage_path {str(url)!r} names no bucket. Write {url.scheme}://bucket/folder."
        )
    return text


def _databricks_mount(rest: str) -> str:
    """The path at which Databricks shows `dbfs:<rest>` to ordinary programs."""
    path = os.path.normpath("/" + rest.partition("?")[0].lstrip("/"))
    is_volume = path.split("/")[1] == "Volumes"
    mount, mapped = ("/Volumes", path) if is_volume else ("/dbfs", f"/dbfs{path}".rstrip("/"))
    if not os.path.ismount(mount):
        raise ConfigError(
            f"storage_path starts with 'dbfs:', but Databricks has not mounted {mount} on this "
            "machine. Pass the path of a folder that all hosts share, such as "
            "/Volumes/<catalog>/<schema>/<volume>/runs on Databricks, or a bucket's URL."
        )
    return mapped
