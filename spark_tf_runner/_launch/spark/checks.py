"""What Spark's settings mean for a run."""

from __future__ import annotations

import re
from collections.abc import Callable

from spark_tf_runner.errors import ConfigError

Settings = Callable[[str], "str | None"]

SPARK_IS_PLAIN = (
    "encrypt=True covers the run's own traffic, but Spark sends the function, the run's token and "
    "any DataFrame's rows unencrypted. Set spark.authenticate and spark.network.crypto.enabled."
)
_ENCRYPTION = (
    "spark.ssl.enabled",
    "spark.network.crypto.enabled",
    "spark.ssl.rpc.enabled",
    "spark.authenticate.enableSaslEncryption",
)


def _is_on(settings: Settings, key: str) -> bool:
    value = (settings(key) or "false").strip().lower()
    if value not in ("true", "false"):
        raise ConfigError(f"{key} must be true or false, but it is {settings(key)!r}.")
    return value == "true"


def is_single_jvm(settings: Settings) -> bool:
    return re.fullmatch(r"local(\[.*\])?", settings("spark.master") or "") is not None


def number(settings: Settings, key: str, default: float = 0) -> float:
    try:
        return float(settings(key) or default)
    except ValueError:
        raise ConfigError(f"{key} must be a number, but it is {settings(key)!r}.") from None


def is_dynamic(settings: Settings) -> bool:
    return _is_on(settings, "spark.dynamicAllocation.enabled") and not is_single_jvm(settings)


def encrypts(settings: Settings) -> bool:
    return any(str(settings(key)).strip().lower() == "true" for key in _ENCRYPTION)


def size_in_bytes(text: str) -> int | None:
    match = re.fullmatch(r"(\d+)\s*([kmgtp]?)b?", text.strip().lower())
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") if match else None


def result_limit(settings: Settings) -> int:
    """The largest result to hand to Spark, leaving room for the other ranks' outcomes."""
    size = size_in_bytes(settings("spark.driver.maxResultSize") or "1g")
    size = 1 << 30 if size is None else size
    # Spark holds a task's whole result in one array, and in the driver's heap too.
    return min(size * 3 // 4 or 1 << 62, 384 << 20)


def too_few_slots(settings: Settings, cpus_per_slot: int | None, needed: int, have: int) -> str:
    facts = {key: settings(key) for key in ("spark.executor.cores", "spark.task.cpus")}
    facts["cpus_per_slot"] = str(cpus_per_slot or "")
    listed = ", ".join(f"{key}={value}" for key, value in facts.items() if value)
    return (
        f"The run needs {needed} task slots at once, but the cluster has {have}"
        f"{f' ({listed})' if listed else ''}."
    )
