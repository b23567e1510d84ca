"""Naming the cause of an error from Spark.

This is the one place that goes by an error's text. What has failed in the JVM or on an executor
arrives in Python as text alone, whether through Py4J or over Spark Connect.
"""

from __future__ import annotations

import re

from spark_tf_runner._protocol.failure import Cause, Failure
from spark_tf_runner.errors import ConfigError

CANNOT_START = "spark-tf-runner cannot start: "  # Marks the problem in an ordinary task's error.
# How YARN, Kubernetes and a standalone worker report a container that the system has killed.
_KILLED_FOR_MEMORY = re.compile(
    r"exceeding (physical |virtual )?memory limits|beyond (the 'PHYSICAL'|physical) memory limit"
    r"|OOMKilled|(exit|exited with) (code|status)( is)?:? (137|-104)\b",
    re.IGNORECASE,
)


def no_profile(reason: str) -> str:
    return (
        "The run needs a task resource profile, for cpus_per_slot or for whole GPUs, but Spark "
        f"cannot give one here: {reason} Set spark.task.cpus, and a whole number of GPUs for a "
        "task, where the application starts, and leave cpus_per_slot out."
    )


def killed_for_memory(text: str) -> Failure | None:
    """The failure for an executor that Spark says was lost in this way, if memory is the cause."""
    found = _KILLED_FOR_MEMORY.search(text)
    if found is None:
        return None
    return Failure(
        Cause.LOST,
        f"An executor was killed, most likely for using too much memory (Spark says {found[0]!r}). "
        "A worker lives outside the JVM's heap, so raise spark.executor.memoryOverhead, or lower "
        "the batch size.",
        collateral=True,
    )


def _lines(error: BaseException) -> list[str]:
    lines = [each for each in str(error).splitlines() if not re.match(r"\s*(at |\.\.\. |$)", each)]
    return [each.strip().removeprefix("Caused by: ") for each in lines if "awaitResult" not in each]


def gist(error: BaseException) -> str:
    """The one line of an error from Spark that says what happened."""
    lines = _lines(error)
    line = next(
        (each for each in lines if re.search(r"Spark\w*Exception", each)), "".join(lines[:1])
    )
    return re.sub(r"^(: )?\(?org\.apache\.spark\.\w+[:)] ", "", line)[:400]


def explain(error: BaseException) -> Failure:
    """The failure for an error from Spark, with the one line of it that matters."""
    text = str(error)
    if isinstance(error, ConfigError):
        return Failure(Cause.CONFIG, text)
    if "PYTHON_VERSION_MISMATCH" in text or "has different version" in text:
        versions = " and ".join(re.findall(r"different version:? \(?(\d+[., ]+\d+)", text)[:1])
        return Failure(
            Cause.CONFIG,
            f"The executors' Python ({versions or 'unknown'}) is not the driver's minor version. "
            "Point PYSPARK_PYTHON at a Python of the driver's version that has TensorFlow.",
        )
    if found := re.search(r'Cannot run program "[^"]*"|\S+: Error while finding module.*', text):
        return Failure(
            Cause.CONFIG,
            f"The executors cannot start Python: {found[0]}. Point PYSPARK_PYTHON at a Python "
            "that exists on every host.",
        )
    if found := re.search(f"RuntimeError: {CANNOT_START}(.*)", text):
        return Failure(Cause.CONFIG, found[1])
    line = gist(error)
    if re.search("ResourceProfiles are only supported|number of cores per executor", text):
        return Failure(Cause.CONFIG, no_profile(line))
    if re.search("cancelled|CANCELED|SparkContext was shut down", line):
        return Failure(Cause.CANCELLED, f"The run's Spark job was cancelled: {line}")
    if "ExecutorLostFailure" in text and (failure := killed_for_memory(text)):
        return failure
    last_first = reversed(_lines(error))
    detail = next((each for each in last_first if re.match(r"[\w.]+(Error|Exception)\b", each)), "")
    text = f"The run's Spark job failed: {line} {detail[:300] * (detail not in line)}"
    return Failure(Cause.LOST, text.strip(), collateral=True)
