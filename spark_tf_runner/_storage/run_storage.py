"""Reading and writing a run's own files under `storage_path`, which is a folder or a URL."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, cast

from spark_tf_runner._base import storage_urls
from spark_tf_runner._base.storage_urls import Url
from spark_tf_runner._storage import opening, versions
from spark_tf_runner._storage.streams import StorageError, Stream, translated_errors
from spark_tf_runner.errors import ConfigError

RESULT = "result.pickle"  # The file for a result that is too large to go back through Spark.
SEED = "seed.json"
_READ_AHEAD = 8 << 20  # In a bucket, each read is a request.

_FOLDER_CURE = "Choose a folder with free space that the driver and all workers can write to."
_BUCKET_CURE = (
    "Check the URL and its options, that the bucket exists, and that the driver and all workers "
    "reach it with credentials to list, read, write and delete."
)
_HADOOP_CURE = (
    "Check the URL and the folder's permissions. On the driver and all workers, pyarrow needs "
    "JAVA_HOME, HADOOP_HOME, and the output of `hadoop classpath --glob` in CLASSPATH."
)


def require_tensorflow_opens(storage_path: str, who: str) -> None:
    """Raise a ConfigError unless TensorFlow, on which `who` depends, can use the folder itself."""
    url = Url.parse(storage_path)
    if url is not None and not opening.tensorflow_opens(url):
        raise ConfigError(
            f"{who} needs TensorFlow's checkpoints in storage_path, but TensorFlow cannot open "
            f"{str(url)!r}{' with a user or options' * url.has_options}. "
            "Use a folder that all hosts share, or a plain gs:// URL."
        )


class RunStorage:
    """One run's folder inside `storage_path`. Nothing is opened before it is used.

    Its methods raise StorageError if the file system fails.

    Attributes:
        root: `storage_path` as messages may show it.
        folder: The same for this run's folder.
    """

    def __init__(self, root: str, run_id: str) -> None:
        self._storage_path = root
        self._name = f"spark-tf-runner-{run_id}"
        self.run_id = run_id
        self.root = storage_urls.shown(root)
        self.folder = posixpath.join(self.root, self._name)
        self.is_local = Url.parse(root) is None

    @functools.cached_property
    def _opened(self) -> opening.Root:
        return opening.open_root(self._storage_path)

    def _at(self, *names: str) -> str:
        return posixpath.join(self._opened.path, *names)

    def _translating(self) -> contextlib.AbstractContextManager[None]:
        return translated_errors(self._storage_path)

    def path(self, name: str) -> str:
        """The path at which Keras can keep a folder of its own."""
        require_tensorflow_opens(self._storage_path, "Resuming fit with parameter servers")
        return posixpath.join(self._storage_path, self._name, name)

    def has(self, name: str) -> bool:
        with self._translating():
            return versions.newest(self._opened.files, self._at(self._name, name)) is not None

    def _newest(self, name: str) -> str:
        path = versions.newest(self._opened.files, self._at(self._name, name))
        if path is None:
            raise StorageError(f"{name} is not in {self.folder}")
        return path

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file that replaces the earlier one only if the block ends without an error."""
        with self._translating():
            version = versions.NewVersion(self._opened.files, self._at(self._name, name))
        try:
            with self._translating():
                file = self._opened.files.create(version.path)
            with Stream(file, self._storage_path, reads=False) as stream:
                yield cast("IO[bytes]", stream)
        except BaseException:
            version.discard()
            raise
        with self._translating():
            version.commit()

    def read(self, name: str) -> IO[bytes]:
        with self._translating():
            file = self._opened.files.open(self._newest(name))
        return io.BufferedReader(Stream(file, self._storage_path, reads=True), _READ_AHEAD)

    @contextlib.contextmanager
    def refusing(self, who: str) -> Iterator[None]:
        """Inside, a failure of the file system is a ConfigError with its cure."""
        try:
            with self._translating():
                yield
        except StorageError as error:
            url = Url.parse(self._storage_path)
            is_hadoop = url and url.scheme in storage_urls.HADOOP_SCHEMES
            cure = _HADOOP_CURE if is_hadoop else _BUCKET_CURE if url else _FOLDER_CURE
            raise ConfigError(
                f"{who} cannot write to storage_path {self.root!r}: {error}. {cure}"
            ) from None

    def names(self) -> list[str]:
        with self._translating():
            return [each.rstrip("/") for each in self._opened.files.names(self._at(self._name))]

    def put(self, name: str, content: bytes) -> None:
        """Write a small file in place."""
        with self._translating(), self._opened.files.create(self._at(self._name, name)) as file:
            file.write(content)

    def get(self, name: str) -> bytes:
        """What `put` has written, which is nothing if the file is not there just now."""
        path = self._at(self._name, name)
        with contextlib.suppress(Exception), self._opened.files.open(path) as file:
            return file.read()
        return b""

    def stored_seed(self, new: int) -> int:
        """Return the seed of the run that has left this folder. Without one, store the new one."""
        if self.has(SEED):
            with self.read(SEED) as file, contextlib.suppress(ValueError, KeyError, TypeError):
                return int(json.load(file)["seed"])  # If it is damaged, `fit` sees what differs.
        with self.write(SEED) as file:
            file.write(json.dumps({"format": 1, "seed": new}).encode())
        return new

    def remove(self, name: str) -> None:
        if name in self.names():
            with self._translating():
                self._opened.files.remove(self._at(self._name, name))

    def remove_folder(self) -> None:
        with self._translating():
            self._opened.files.remove_folder(self._at(self._name))

    def keep_only_whole_files(self, is_ignored: Callable[[str], bool]) -> bool:
        """Remove what killed writers have left. Returns whether any other file is there."""
        names = [each for each in self.names() if not is_ignored(each)]
        unfinished = versions.unfinished(names)
        unfinished += [each for each in names if each.endswith((".probe", ".partial"))]
        for name in unfinished:
            self.remove(name)
        return any(not (each in unfinished or each.startswith("seed.")) for each in names)
