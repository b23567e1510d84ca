"""The options that all runners share, checked when they are given."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias, cast

from spark_tf_runner._base import storage_urls
from spark_tf_runner.errors import ConfigError

# It gets the number of an epoch or a report, and that one's metrics.
OnMetrics: TypeAlias = "Callable[[int, dict[str, float]], object]"

_OWNED_VARIABLES = ("TF_CONFIG", "CUDA_VISIBLE_DEVICES")


def whole_number(name: str, value: object, minimum: int) -> int:
    """Return the argument called `name` as an int, or raise a ConfigError that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number, {minimum} or more; got {value!r}.")
    return int(value)


def seconds(name: str, value: object) -> float:
    """Return the argument called `name` as a duration, or raise a ConfigError that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name} must be a number of seconds; got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ConfigError(f"{name} must be a finite number of seconds above 0; got {value!r}.")
    return float(value)


def _seconds_or_zero(name: str, value: object) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= float(cast(float, value)) < math.inf):
        raise ConfigError(f"{name} must be a finite number of seconds, 0 or more; got {value!r}.")
    return float(cast(float, value))


def _flag(name: str, value: object) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise ConfigError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def _environment(env: object) -> dict[str, str]:
    """Values may be secrets, so no message here shows one."""
    if not isinstance(env, Mapping):
        raise ConfigError(f"env must be a dict of strings; got a {type(env).__name__}.")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ConfigError("The names in env must be non-empty strings without '=' or NUL.")
        if not isinstance(value, str) or "\0" in value:
            raise ConfigError(f"env[{name!r}] must be a string without NUL. Convert it with str().")
        if name == "SPARK_TF_RUNNER_TOKEN":
            raise ConfigError(
                f"Set {name} in each node's own environment, and remove it from env. Other users "
                "can read a command line, and a run that launches all its workers needs no token."
            )
        if name in _OWNED_VARIABLES:
            raise ConfigError(f"The runner sets {name} for each worker. Remove it from env.")
    return dict(env)


def _check_ports(ports: object) -> None:
    if not (isinstance(ports, range) and ports and all(0 < ports[at] < 65536 for at in (0, -1))):
        raise ConfigError(
            "ports must be a range of numbers from 1 to 65535, such as range(20000, 20100); "
            f"got {ports!r}."
        )


def _check_name(name: object, storage_path: str | None) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.+=@ -]{0,99}[\w+=@-]", name):
        raise ConfigError(
            "name becomes part of a folder's name, so it must be up to 100 letters, digits, spaces "
            f"and signs among . _ - + = @, and not end in a space or a dot; got {name!r}."
        )
    if storage_path is None:
        raise ConfigError("A named run keeps its state in storage_path. Set that too.")


@dataclass
class Options:
    """The keywords that the runners have in common. `MirroredStrategyRunner` describes them."""

    local_mode: bool = False
    use_gpu: bool | None = None
    gpu_resource_name: str = "gpu"
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Any path-like object is taken, and becomes a string. A URL may hold a secret.
    storage_path: str | None = field(default=None, repr=False)
    start_timeout: float = 120
    timeout: float | None = None
    stall_timeout: float | None = None
    max_restarts: int = 0
    logs: str = "chief"
    verify: str = "error"
    batch_norm: str = "global"
    keep_warm: float = 300
    cpus_per_slot: int | None = None
    ports: range | None = None
    encrypt: bool | None = None
    open_ports: bool = False
    name: str | None = None
    save_every: float = 300
    min_slots: int | None = None
    on_metrics: OnMetrics | None = field(default=None, repr=False)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Options:
        """Pick the options out of a function's arguments, such as its `locals()`."""
        return cls(
            **{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        )

    def __post_init__(self) -> None:
        self.local_mode = _flag("local_mode", self.local_mode)
        if self.use_gpu is not None:
            self.use_gpu = _flag("use_gpu", self.use_gpu)
        if not isinstance(self.gpu_resource_name, str) or not self.gpu_resource_name:
            raise ConfigError(
                f"gpu_resource_name must be a name such as 'gpu'; got {self.gpu_resource_name!r}."
            )
        self.env = _environment({} if self.env is None else self.env)
        if self.storage_path is not None:
            self.storage_path = storage_urls.checked(self.storage_path)
        self.start_timeout = seconds("start_timeout", self.start_timeout)
        if self.timeout is not None:
            self.timeout = seconds("timeout", self.timeout)
        if self.stall_timeout is not None:
            self.stall_timeout = seconds("stall_timeout", self.stall_timeout)
        self.max_restarts = whole_number("max_restarts", self.max_restarts, 0)
        self.keep_warm = _seconds_or_zero("keep_warm", self.keep_warm)
        if self.cpus_per_slot is not None:
            self.cpus_per_slot = whole_number("cpus_per_slot", self.cpus_per_slot, 1)
        if self.ports is not None:
            _check_ports(self.ports)
        if self.encrypt is not None:
            self.encrypt = _flag("encrypt", self.encrypt)
        self.open_ports = _flag("open_ports", self.open_ports)
        if self.encrypt and self.open_ports:
            raise ConfigError(
                "With open_ports=True TensorFlow's servers talk in the clear, which encrypt=True "
                "forbids. Leave one of them out."
            )
        if self.name is not None:
            _check_name(self.name, self.storage_path)
        self.save_every = seconds("save_every", self.save_every)
        if self.min_slots is not None:
            self.min_slots = whole_number("min_slots", self.min_slots, 1)
        if self.on_metrics is not None and not callable(self.on_metrics):
            raise ConfigError(
                f"on_metrics must be a function; got a {type(self.on_metrics).__name__}."
            )
        if self.logs not in ("chief", "all", "none"):
            raise ConfigError(f"logs must be 'chief', 'all' or 'none'; got {self.logs!r}.")
        if self.verify not in ("warn", "error", "off"):
            raise ConfigError(f"verify must be 'warn', 'error' or 'off'; got {self.verify!r}.")
        if self.batch_norm not in ("global", "per_replica"):
            raise ConfigError(
                f"batch_norm must be 'global' or 'per_replica'; got {self.batch_norm!r}."
            )
