"""A real Spark cluster on this machine, for tests."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from spark_tf_runner._base import gpu_facts
from spark_tf_runner._base.options import whole_number
from spark_tf_runner._launch.spark import checks, private, session
from spark_tf_runner._patches import environment, registry
from spark_tf_runner.errors import ConfigError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

__all__ = ["local_cluster"]

_START_SECONDS = 120
# The optimising compiler takes cores from the workers for longer than a test lasts.
_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
# Spark logs its first warnings before a program can set a level.
_LOGGING = """\
rootLogger.level = error
logger.gateway.name = org.apache.spark.api.python.PythonGatewayServer
logger.gateway.level = error
rootLogger.appenderRef.console.ref = console
appender.console.type = Console
appender.console.name = console
appender.console.target = SYSTEM_ERR
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d{yy/MM/dd HH:mm:ss} %p %c{1}: %m%n%ex
"""
# Spark 4 starts Java with a module that Java warns of, and Java has no option against that.
_START_SCRIPT = "exec 2> >(grep -av --line-buffered '^WARNING: Using incubator modules' >&2)\n"


def _stand_in_gpus(gpus: int, folder: Path) -> dict[str, str]:
    """Return the settings by which Spark finds GPUs that do not exist."""
    script = folder / "gpus.sh"
    listing = json.dumps({"name": "gpu", "addresses": [str(index) for index in range(gpus)]})
    script.write_text(f"#!/bin/sh\necho '{listing}'\n")
    script.chmod(0o700)
    return {
        **{
            f"spark.{who}.resource.gpu.amount": str(gpus)
            for who in ("worker", "executor", "driver")
        },
        **{
            f"spark.{who}.resource.gpu.discoveryScript": str(script) for who in ("worker", "driver")
        },
        "spark.task.resource.gpu.amount": "1",
        f"spark.executorEnv.{gpu_facts.STAND_INS}": "1",
    }


def _spark_home(folder: Path) -> str:
    """Link Spark's files under another root, since executors write their work to SPARK_HOME."""
    home = folder / "spark"
    home.mkdir()
    for entry in Path(registry.SPARK_HOME.get()()).iterdir():
        if entry.name != "work":
            (home / entry.name).symlink_to(entry)
    if not (home / "conf").exists():  # pip's pyspark has none.
        (home / "conf").mkdir()
        (home / "conf" / "log4j2.properties").write_text(_LOGGING)
        (home / "conf" / "spark-env.sh").write_text(_START_SCRIPT)
    return str(home)


@contextlib.contextmanager
def local_cluster(
    workers: int = 2,
    cores: int = 1,
    gpus: int = 0,
    conf: Mapping[str, str | float | bool | None] | None = None,
) -> Iterator[SparkSession]:
    """Start a session on `local-cluster`, where each executor is a JVM of its own.

    Args:
        workers: The number of executors.
        cores: The number of cores for each executor.
        gpus: Stand-in GPUs for each executor and for the driver. Spark assigns them like real ones.
            A worker that finds nothing behind them warns and trains on CPUs, whatever `use_gpu` is.
        conf: More Spark settings. They win over the defaults.
    """
    workers, cores = whole_number("workers", workers, 1), whole_number("cores", cores, 1)
    gpus = whole_number("gpus", gpus, 0)
    if not session.has_java():
        raise ConfigError(f"Spark needs Java, and none was found. {session.GET_JAVA}")
    from pyspark.sql import SparkSession

    if private.existing_session() is not None:
        raise ConfigError("A Spark session is running, and a process can have only one. Stop it.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="local-cluster-")))
        variables = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        variables = {name: os.environ.get(name, value) for name, value in variables.items()}
        if gpus:  # Local mode takes the driver's.
            variables[gpu_facts.STAND_INS] = "1"
        stack.enter_context(environment({**variables, "SPARK_HOME": _spark_home(folder)}))
        package_root = str(Path(__file__).parent.parent)
        in_library = Path(package_root).name in ("site-packages", "dist-packages")
        settings = {
            "spark.master": f"local-cluster[{workers},{cores},1024]",
            "spark.app.name": "local_cluster",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": str(workers * cores),
            "spark.sql.warehouse.dir": str(folder / "warehouse"),
            "spark.driver.extraJavaOptions": _JAVA_OPTIONS,
            "spark.executor.extraJavaOptions": _JAVA_OPTIONS,
            **({} if in_library else {"spark.executorEnv.PYTHONPATH": package_root}),
            **(_stand_in_gpus(gpus, folder) if gpus else {}),
            **(conf or {}),
        }
        private.end_gateway()
        stack.callback(private.end_gateway)
        spark = SparkSession.Builder().config(map=settings).getOrCreate()
        stack.callback(spark.stop)
        spark.sparkContext.setLogLevel(str(settings.get("spark.log.level") or "ERROR"))
        deadline = time.monotonic() + _START_SECONDS
        # With dynamic allocation, executors come only when a job wants them.
        is_dynamic = checks.is_dynamic(spark.sparkContext.getConf().get)
        while not is_dynamic and private.executors(spark.sparkContext) < workers:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"The {workers} executors did not start within {_START_SECONDS} s. Check that "
                    "conf asks for no more than each has: 1 GiB and the given cores and GPUs."
                )
            time.sleep(0.1)
        yield spark
