"""All that the driver has learnt of a run so far. Users see it through `RunRecord`."""

from __future__ import annotations

import enum
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from spark_tf_runner._base.log import log
from spark_tf_runner._protocol.events import MetricValue, Started, StepTimes
from spark_tf_runner._supervisor.output import Tail


class Phase(enum.Enum):
    """What a run is doing. The values are shown to the caller, and are the keys of `timings`."""

    WAITING = "waiting for slots"
    PREPARING = "preparing data"
    STARTING = "starting"
    TRAINING = "training"
    SERVING = "serving"
    FINISHING = "finishing"


@dataclass
class RunState:
    """It lasts over all attempts. Another thread may read it while the run changes it.

    Attributes:
        params: What a Spark ML stage wants logged to MLflow beside the runner's options.
        name: The name under which the run keeps its state, if it has a `storage_path`.
        saves: How many saves an elastic run has reported.
        launched_as: Words for the kind of tasks that the ranks ran in.
        checked: One line on what the run's checks of itself covered and found.
        failures: One line for each attempt that failed.
        reached_driver: The ranks that opened the live channel.
        placement: The process and GPUs of each rank that has started.
        step_times: Each rank's totals.
        epochs: The logs of each epoch, by the numbers of its `fit` call and of the epoch.
        reports: The values given to `report`, by their name in the history.
    """

    roles: list[str]
    params: Mapping[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    status: str = "running"
    phase: Phase | None = None
    phase_began: float = field(default_factory=time.monotonic)
    timings: dict[str, float] = field(default_factory=dict)
    attempts: int = 0
    name: str | None = None
    seed: int | None = None
    saves: int = 0
    launched_as: str = ""
    checked: str = ""
    failures: list[str] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    reached_driver: set[int] = field(default_factory=set)
    placement: dict[int, Started] = field(default_factory=dict)
    step_times: dict[int, StepTimes] = field(default_factory=dict)
    epochs: dict[tuple[int, int], dict[str, MetricValue]] = field(default_factory=dict)
    reports: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    output: dict[int, Tail] = field(default_factory=lambda: defaultdict(Tail))

    def enter(self, phase: Phase | None) -> None:
        """Add the time of the phase that ends to `timings`, whose "total" stays the last key."""
        now = time.monotonic()
        if self.phase is not None:
            name, spent = self.phase.value, now - self.phase_began
            total = self.timings.pop("total", 0.0) + spent
            self.timings[name] = self.timings.get(name, 0.0) + spent
            self.timings["total"] = total
        self.phase, self.phase_began = phase, now

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        log.warning("%s", text)

    def history(self) -> dict[str, list[MetricValue]]:
        history: dict[str, list[MetricValue]] = {}
        for _, logs in sorted(self.epochs.copy().items()):
            for name, value in logs.items():
                history.setdefault(name, []).append(value)
        for name, values in self.reports.copy().items():
            history[f"{name}/reported" if name in history else name] = list(values)
        return history

    def output_of(self, rank: int) -> str:
        return "".join(f"{text}\n" for _, text in list(self.output[rank].lines))
