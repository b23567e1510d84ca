"""What each form of `storage_path` means. Nothing here connects."""

import os
from pathlib import Path
from types import SimpleNamespace

import pyarrow.fs
import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner
from spark_tf_runner._base import storage_urls
from spark_tf_runner._base.options import Options
from spark_tf_runner._base.storage_urls import Url
from spark_tf_runner._protocol.spec import Program, Spec
from spark_tf_runner._protocol.topology import Topology
from spark_tf_runner._storage import opening
from spark_tf_runner.context import Context

pytestmark = pytest.mark.fast
WITH_SECRETS = {
    "s3://KEY:s3cret@bucket/runs": "s3://bucket/runs",
    "s3://KEY:12/s3cret+/x@bucket/runs?region=eu-west-1": "s3://bucket/runs",
    "s3://KEY:s3cret@s3cret@bucket/me@example.com": "s3://bucket/me@example.com",
    "abfss://box@acme.dfs.core.windows.net/runs?sp=r&sig=s3cret%2B": (
        "abfss://box@acme.dfs.core.windows.net/runs"
    ),
    "abfss://box:s3cret@acme.dfs.core.windows.net/runs": "abfss://acme.dfs.core.windows.net/runs",
    "hdfs://node:8020/user/me@example.com?kerb_ticket=s3cret": "hdfs://node:8020/user/me@example.com",
    "plugin://s3cret@host/runs?s3cret": "plugin://host/runs",
}


def meaning(path):
    return Options(storage_path=path).storage_path


@pytest.fixture
def databricks(monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path in ("/dbfs", "/Volumes"))


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("/runs/a/", "/runs/a"),
        (Path("runs"), "{cwd}/runs"),
        ("~/runs", "{home}/runs"),
        ("runs:1/a?b", "{cwd}/runs:1/a?b"),
        ("dbfs", "{cwd}/dbfs"),
        ("file:/runs", "/runs"),
        ("file:///runs", "/runs"),
        ("file://localhost/runs", "/runs"),
        ("file://runs", "{cwd}/runs"),
        ("file:///my runs/100%/a%20b#c", "/my runs/100%/a%20b#c"),
    ],
)
def test_a_folder_becomes_an_absolute_path(given, folder):
    assert meaning(given) == folder.format(cwd=Path.cwd(), home=Path.home())


@pytest.mark.parametrize("url", [*WITH_SECRETS, "gs://bucket/a b", "hdfs:///runs", "ram://runs"])
def test_a_url_reaches_the_function_as_it_was_given(url):
    assert meaning(url) == url


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("dbfs:/runs", "/dbfs/runs"),
        ("dbfs:///runs/", "/dbfs/runs"),
        ("DBFS:/", "/dbfs"),
        (Path("dbfs:/Volumes/main/ml/runs"), "/Volumes/main/ml/runs"),
    ],
)
def test_dbfs_is_mapped_to_its_mount(databricks, given, folder):
    assert meaning(given) == folder


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ("dbfs:/runs", "has not mounted /dbfs .* /Volumes/<catalog>"),
        ("dbfs:/Volumes/main/ml/runs", "has not mounted /Volumes"),
        (Path("s3://KEY:s3cret@bucket/runs"), "pathlib.Path drops the second slash"),
        ("s3://KEY:s3cret@/runs", "names no bucket"),
        (b"s3://KEY:s3cret@bucket", "got a bytes"),
        ("", "not empty"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_cure(given, cure):
    with pytest.raises(ConfigError, match=cure) as caught:
        MirroredStrategyRunner(1, storage_path=given)
    assert "s3cret" not in str(caught.value)


def test_making_a_runner_opens_no_file_system(python):
    code = (
        "import sys, spark_tf_runner as s; sys.modules['pyarrow.fs'] = None;"
        "s.MirroredStrategyRunner(2, storage_path='s3://bucket/runs'); print('made')"
    )
    assert python("-c", code).communicate()[0] == "made\n"


@pytest.mark.parametrize(("url", "shown"), WITH_SECRETS.items())
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert storage_urls.shown(url) == shown


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_librarys_message_loses_the_secrets(url):
    said = f"Cannot parse {url} or {opening.arrow_uri(Url.parse(url.replace('plugin', 's3')))}"
    cleaned = storage_urls.without_secrets(said, url)
    assert cleaned.startswith("Cannot parse ")
    assert "s3cret" not in cleaned


def test_no_repr_shows_a_secret():
    url = "s3://KEY:s3cret@bucket/runs"
    holders = [
        Url.parse(url),
        Options(storage_path=url),
        Context("scratch", storage_path=url),
        Spec("run", Program.PLAIN, Topology(["worker"]), [0], storage_path=url),
    ]
    assert [type(each).__name__ for each in holders if "s3cret" in repr(each)] == []


@pytest.mark.parametrize(
    ("url", "for_arrow"),
    [
        ("s3a://K:a/b+c%2F@bucket/a b%/?region=x", "s3://K:a%2Fb%2Bc%2F@bucket/a%20b%25?region=x"),
        ("gs://bucket/runs", "gs://bucket/runs?retry_limit_seconds=30"),
        ("gs://bucket?retry_limit_seconds=5", "gs://bucket?retry_limit_seconds=5"),
        ("hdfs://node:8020/runs?user=me", "hdfs://node:8020/runs?user=me"),
        ("abfss://box@acme.dfs.core.windows.net/a", "abfss://box@acme.dfs.core.windows.net/a"),
    ],
)
def test_pyarrow_gets_the_url_with_its_options(url, for_arrow, monkeypatch):
    opener = SimpleNamespace(from_uri=lambda uri: (None, uri))
    monkeypatch.setattr(pyarrow.fs, "FileSystem", opener)
    assert opening.with_arrow(Url.parse(url)).path == for_arrow


@pytest.mark.matrix
@pytest.mark.parametrize(
    "url",
    [
        "gs://anonymous@bucket/my runs/a%20b?endpoint_override=127.0.0.1:1&scheme=http",
        "abfss://acme@127.0.0.1:1/bucket/my runs/a%20b?credential_kind=anonymous",
    ],
)
def test_pyarrow_takes_the_path_literally(url):
    assert opening.with_arrow(Url.parse(url)).path == "bucket/my runs/a%20b"


def test_hdfs_without_a_host_is_the_clusters_own(monkeypatch):
    calls = []
    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", lambda *a, **k: calls.append((a, k)))
    assert opening.with_arrow(Url.parse("hdfs:///runs?user=me&replication=2")).path == "/runs"
    assert calls == [(("default", 0), {"user": "me", "replication": 2})]
