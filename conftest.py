"""The fixtures that all tests share, and the order in which tests run.

docs/testing.md says which fixture a new test should take, and pyproject.toml lists the markers.
"""

import contextlib
import os
import signal
import subprocess
import sys
import types
from unittest import mock

import pytest
from hypothesis import settings

from spark_tf_runner._driver import live_channel
from spark_tf_runner._protocol import auth_socket
from spark_tf_runner._supervisor.warm import client
from spark_tf_runner.testing import local_cluster

pytest_plugins = ["tests.fast_guard"]

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# Some tests send Ctrl-C, which a process ignores if a script has started it in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Orders the tests by what they need, and groups those that must share a process.

    Two processes run the tests. One gets all that use Spark, so that one application runs at a
    time. The other tests stay together by module and layout, since they share launches.
    """
    for item in items:
        if item.get_closest_marker("fast"):
            group = f"fast.{item.module.__name__}"
        elif "clusters" in item.fixturenames or item.get_closest_marker("starts_spark"):
            group = "spark"
        else:
            layout = item.callspec.params.get("layout", "") if hasattr(item, "callspec") else ""
            group = f"{item.module.__name__} {layout}".strip()
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=_turn)


def _turn(item):
    # The guard of the fast tests sees an import of TensorFlow only if it is the process's first.
    if item.get_closest_marker("fast"):
        return 0
    # Tests that would stop the shared cluster come before it starts, so that it starts only once.
    takes_the_shared_cluster = "spark" in item.fixturenames and "spark" not in vars(item.module)
    if "clusters" in item.fixturenames and not takes_the_shared_cluster:
        return 1
    return 2 if item.get_closest_marker("xdist_group").args == ("spark",) else 3


class Clusters(contextlib.ExitStack):
    """A process can have one Spark application. This keeps it until a test needs another."""

    shape = session = None

    def get(self, **shape):
        """A session of `local_cluster(**shape)`."""
        if shape != self.shape:
            self.close()
            self.session, self.shape = self.enter_context(local_cluster(**shape)), shape
        return self.session

    def close(self):
        self.shape = self.session = None
        super().close()


@pytest.fixture(scope="session")
def clusters():
    with Clusters() as kept:
        yield kept


@pytest.fixture(scope="module")
def spark(clusters):
    """The shared cluster: two executors with one core each."""
    return clusters.get(workers=2, conf={"spark.driver.maxResultSize": "32m"})


@pytest.fixture(scope="module")
def no_spark(clusters):
    """Stops this process's Spark, for tests that start one by other means."""
    clusters.close()


@pytest.fixture(scope="module", autouse=True)
def fork_servers_stay(request):
    """Tests change their settings all the time, and each new fork server imports TensorFlow."""
    is_the_subject = request.module.__name__.endswith("test_keep_warm")
    keeping = mock.patch.object(client, "_retire_if_idle")
    with contextlib.nullcontext() if is_the_subject else keeping:
        yield


@pytest.fixture
def python(pytestconfig, tmp_path):
    """Starts this interpreter with the given arguments, and ends what is still running."""
    started = []

    def start(*arguments, env=None, **options):
        path = filter(None, [str(pytestconfig.rootpath), os.environ.get("PYTHONPATH")])
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path), **(env or {})}
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": tmp_path}
        command = [sys.executable, *map(str, arguments)]
        started.append(
            subprocess.Popen(command, env=variables, text=True, **{**defaults, **options})
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def stand_in(monkeypatch):
    """Local runs start `tests/stand_in_worker.py`, which needs no TensorFlow, as their worker."""
    entry_point = "spark_tf_runner._supervisor.process.WORKER_MODULE"
    monkeypatch.setattr(entry_point, "tests.stand_in_worker")


@pytest.fixture(scope="session")
def without_live_channel():
    """Gives a context manager in which workers cannot reach the driver, as behind a firewall."""

    class Closed(auth_socket.Listener):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.stop_listening()

    closed = types.SimpleNamespace(Listener=Closed)
    return lambda: mock.patch.object(live_channel, "auth_socket", closed)


@pytest.fixture
def no_live_channel(without_live_channel):
    """Workers cannot reach the driver during this test."""
    with without_live_channel():
        yield
