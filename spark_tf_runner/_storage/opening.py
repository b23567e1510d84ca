"""Finding the file system behind a `storage_path`. This is the first step that may connect."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from spark_tf_runner._base.storage_urls import ARROW_SCHEMES, HADOOP_SCHEMES, Url, checked
from spark_tf_runner._storage.file_systems import ArrowFileSystem, FileSystem, TensorFlowFileSystem
from spark_tf_runner.errors import ConfigError

ANSWER_SECONDS = 60.0  # Hadoop's client would try a silent host for a quarter of an hour.
_GCS_RETRY_SECONDS = 30  # Google's client would go on as long, for every request.
_HADOOP_NUMBERS = ("replication", "buffer_size", "default_block_size")


class Root(NamedTuple):
    """A file system, and its name for the folder that `storage_path` means."""

    files: FileSystem
    path: str


def open_root(storage_path: str) -> Root:
    storage_path = checked(storage_path)
    url = Url.parse(storage_path)
    if url is None:
        from pyarrow.fs import LocalFileSystem

        return Root(ArrowFileSystem(LocalFileSystem()), storage_path)
    if url.scheme not in ARROW_SCHEMES:
        return _with_tensorflow(url, storage_path)
    # A plugin that has been loaded may have settings, such as an endpoint, that pyarrow lacks.
    # TensorFlow knows gs:// without one.
    if url.scheme != "gs" and "tensorflow" in sys.modules and tensorflow_opens(url):
        return _with_tensorflow(url, storage_path)
    try:
        return _in_time(lambda: _reached(with_arrow(url)))
    except TimeoutError:
        raise
    except Exception:
        # This pyarrow may have been built without the scheme, or may not find the credentials.
        if tensorflow_opens(url):
            with contextlib.suppress(Exception):
                return _in_time(lambda: _reached(_with_tensorflow(url, storage_path)))
        raise


def tensorflow_opens(url: Url) -> bool:
    """Whether `tf.io.gfile` takes the URL for the same folder as we do."""
    has_arrow_options = url.scheme in ARROW_SCHEMES and url.has_options
    return not has_arrow_options and TensorFlowFileSystem().knows(url.scheme)


def _with_tensorflow(url: Url, storage_path: str) -> Root:
    if not tensorflow_opens(url):
        raise ConfigError(
            f"Neither pyarrow nor TensorFlow opens the {url.scheme}:// of storage_path. Use "
            "s3://, gs://, hdfs://, abfss:// or a folder that all hosts share, or install "
            "TensorFlow's plugin for that scheme on every host."
        )
    return Root(TensorFlowFileSystem(), storage_path)


def with_arrow(url: Url) -> Root:
    """For S3 with neither a region nor an endpoint, pyarrow asks AWS for the region here."""
    from pyarrow import fs

    if url.scheme in HADOOP_SCHEMES and not url.host:
        # `from_uri` does not look the cluster's own name node up (apache/arrow#42050).
        options = {
            name: int(value) if name in _HADOOP_NUMBERS else value
            for name, value in parse_qsl(url.query)
        }
        return Root(ArrowFileSystem(fs.HadoopFileSystem("default", 0, **options)), url.path or "/")
    arrow, path = fs.FileSystem.from_uri(arrow_uri(url))
    return Root(ArrowFileSystem(arrow), path or "/")


def arrow_uri(url: Url) -> str:
    """The URL as pyarrow's strict parser needs it."""
    scheme, query = ARROW_SCHEMES[url.scheme], url.query
    if scheme == "gs" and "retry_limit_seconds" not in dict(parse_qsl(query)):
        query = "&".join(filter(None, [query, f"retry_limit_seconds={_GCS_RETRY_SECONDS}"]))
    user = ":".join(quote(part, safe="%") for part in url.user.split(":", 1))
    place = url.host + quote(url.path.rstrip("/"))
    return f"{scheme}://{user}{'@' * bool(user)}{place}{'?' * bool(query)}{query}"


def _reached(root: Root) -> Root:
    root.files.exists(root.path)
    return root


def _in_time(connect: Callable[[], Root]) -> Root:
    """The clients cannot be interrupted, so one that hangs is left behind in its thread."""
    outcome: Future[Root] = Future()

    def run() -> None:
        try:
            outcome.set_result(connect())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="spark-tf-runner-storage", daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if not outcome.done():
        raise TimeoutError(f"it gave no answer in {ANSWER_SECONDS:g} s")
    return outcome.result()
