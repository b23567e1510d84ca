"""Fixtures that all tests share."""

import contextlib
import os

import pytest
from hypothesis import settings

from spark_tf_runner.testing import local_cluster

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class Clusters(contextlib.ExitStack):
    """A process can have one Spark application. This keeps it until a test needs another."""

    shape = session = None

    def get(self, **shape):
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
    """Two executors with one core each."""
    return clusters.get(workers=2)


@pytest.fixture(scope="module")
def no_spark(clusters):
    clusters.close()
