"""A whole run: making attempts until one succeeds or the retry policy gives up."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from spark_tf_runner._base.options import Options
from spark_tf_runner._driver import results, retry_policy, root_cause
from spark_tf_runner._driver.attempt import Attempt
from spark_tf_runner._driver.reporting.observer import Observer, observing
from spark_tf_runner._driver.reporting.run_state import Phase, RunState
from spark_tf_runner._driver.retry_policy import Decision
from spark_tf_runner._launch import warm_key
from spark_tf_runner._launch.base import Launcher
from spark_tf_runner._protocol import ports
from spark_tf_runner._protocol.failure import OUT_OF_TIME, Cause, Failure
from spark_tf_runner._protocol.spec import Program, Spec, UserCode
from spark_tf_runner._protocol.topology import Topology
from spark_tf_runner._storage.claims import Claim
from spark_tf_runner._storage.run_storage import RunStorage
from spark_tf_runner.errors import ConfigError, RunnerError

QUIET_WARNING = 300.0  # Seconds without progress on any rank, after which the caller is warned.
_PASSED_ON = ("TF_USE_LEGACY_KERAS",)


def make_spec(program: Program, topology: Topology, options: Options, launcher: Launcher) -> Spec:
    inherited = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return Spec(
        run_id=options.name or secrets.token_hex(8),
        program=program,
        topology=topology,
        gpus=launcher.plan.gpus,
        env={**inherited, **options.env},
        keep_warm=options.keep_warm,
        warm_key=warm_key.for_application(launcher.application),
        use_gpu=options.use_gpu,
        gpu_resource_name=options.gpu_resource_name,
        task_gpus=launcher.plan.task_gpus,
        cpus_per_slot=options.cpus_per_slot,
        ports=ports.to_text(options.ports),
        encrypt=True if options.encrypt is None and launcher.encrypts else options.encrypt,
        open_ports=options.open_ports,
        storage_path=options.storage_path,
        # With parameter servers, Keras keeps the state, and cannot do so at every URL.
        resumable=options.storage_path is not None
        and (not program.has_servers or options.max_restarts > 0 or options.name is not None),
        claim=secrets.token_hex(8),
        is_named=options.name is not None,
        is_elastic=options.min_slots is not None,
        save_every=options.save_every,
        start_timeout=options.start_timeout,
        stall_timeout=options.stall_timeout,
        quiet_warning=QUIET_WARNING,
        logs=options.logs,
        verify=options.verify,
        batch_norm=options.batch_norm,
        result_limit=launcher.result_limit,
        dataframes={name: list(each.columns) for name, each in launcher.dataframes.items()},
    )


def execute(
    spec: Spec,
    code: UserCode,
    options: Options,
    launcher: Launcher,
    state: RunState,
    cancel: threading.Event,
) -> object:
    """Return rank 0's result, or raise the error for the last attempt's root cause."""
    deadline = None if options.timeout is None else time.monotonic() + options.timeout
    with observing(state, options, spec) as observer, _claimed_storage(spec, state) as storage:
        state.seed = _seed_of_the_run(storage)
        spec = replace(spec, seed=state.seed)
        launcher.prepare(state.warn)
        port_retries = restarts = losses = 0
        smallest, given_token = spec.size, spec.token
        while True:
            observer.begin_attempt(spec)
            if not _get_slots_and_rows(launcher, observer, deadline, cancel):
                raise root_cause.to_error(OUT_OF_TIME, {}, {}, "")
            if launcher.plan.gpus != spec.gpus:
                observer.warn(f"This attempt runs {launcher.plan.describe()}, as the slots allow.")
                spec = replace(
                    spec, topology=Topology(launcher.plan.roles), gpus=launcher.plan.gpus
                )
                observer.begin_attempt(spec)
                losses = 0 if spec.size < smallest else losses
                smallest = min(smallest, spec.size)
            state.launched_as, saves = launcher.describe_tasks(), state.saves
            left = None if deadline is None else deadline - time.monotonic()
            spec = replace(spec, token=given_token or secrets.token_hex(32), seconds_left=left)
            with contextlib.closing(Attempt(spec, launcher, observer)) as attempt:
                failure = attempt.run(code, cancel)
                state.hosts = attempt.hosts
                if failure is None:
                    return results.load(attempt, storage)
            summary = root_cause.summary(failure, attempt.hosts)
            if failure.cause not in (Cause.RESIZED, Cause.STARTS_OVER):
                state.failures.append(summary)
            losses = 0 if state.saves > saves else losses
            # A machine that is taken back ends its processes with SIGTERM.
            cause = Cause.LOST if failure.exit_code == -signal.SIGTERM else failure.cause
            afresh = "." if storage else ", from the beginning: no storage_path is set."
            match retry_policy.decide(
                cause,
                restarts_left=options.max_restarts - restarts,
                port_retries=port_retries,
                has_time=deadline is None or time.monotonic() < deadline,
                losses=losses if spec.is_elastic else None,
            ):
                case Decision.GIVE_UP:
                    raise _error(OUT_OF_TIME if cause is Cause.RESIZED else failure, attempt, state)
                case Decision.TRY_ANOTHER_PORT:
                    port_retries += 1
                    observer.warn("Something took TensorFlow's port. Starting again on another.")
                case Decision.START_OVER:
                    spec = replace(spec, attempt=spec.attempt + 1)
                    observer.warn(failure.message)
                case Decision.GO_ON:
                    spec, losses = replace(spec, attempt=spec.attempt + 1), losses + 1
                    observer.warn(f"{summary}\nGoing on with the slots that there are{afresh}")
                case Decision.RESTART:
                    spec, restarts = replace(spec, attempt=spec.attempt + 1), restarts + 1
                    observer.warn(
                        f"{summary}\nRestart {restarts} of {options.max_restarts}{afresh}"
                    )


def _seed_of_the_run(storage: RunStorage | None) -> int:
    """A run that goes on from stored state takes the seed that is stored with it."""
    seed = secrets.randbits(32)
    if storage is None:
        return seed
    with storage.refusing("The driver"):
        return storage.stored_seed(seed)


def _get_slots_and_rows(
    launcher: Launcher, observer: Observer, deadline: float | None, cancel: threading.Event
) -> bool:
    """False if the deadline came first."""
    observer.phase(Phase.WAITING if launcher.may_wait_for_slots else observer.first_phase)
    try:
        if not launcher.wait_for_slots(deadline, cancel):
            return False
    except ConfigError as error:
        if not observer.state.failures:
            raise
        raise ConfigError(
            f"{observer.state.failures[-1]}\nThe run cannot start again. {error} "
            "With a lower min_slots, it would go on with the slots that are left."
        ) from None
    if not launcher.dataframes:
        return True
    observer.phase(Phase.PREPARING)
    return launcher.fetch_rows(deadline, cancel, observer)


@contextlib.contextmanager
def _claimed_storage(spec: Spec, state: RunState) -> Iterator[RunStorage | None]:
    if spec.storage_path is None:
        yield None
        return
    storage = RunStorage(spec.storage_path, spec.run_id)
    claim, state.name = Claim(storage, spec.claim), spec.run_id
    try:
        yield storage
    except BaseException as error:
        if _release(claim, state, keep_state=True):
            advice = f"The run's state is kept. To go on from it, pass name={spec.run_id!r}."
            if not isinstance(error, RunnerError):
                state.warn(advice)
            elif not (spec.is_named and isinstance(error, ConfigError)):
                error.args = (f"{error}\n{advice}",)
        raise
    _release(claim, state, keep_state=False)


def _release(claim: Claim, state: RunState, *, keep_state: bool) -> bool:
    try:
        return claim.release(keep_state=keep_state)
    except Exception as error:
        state.warn(f"Could not remove this run's files from storage_path: {error}")
        return False


def _error(failure: Failure, attempt: Attempt, state: RunState) -> RunnerError:
    original = attempt.job.exception  # Only a run in this process has it.
    if isinstance(original, ConfigError):
        return original
    stacks = {rank: outcome.stack for rank, outcome in attempt.outcomes.items()}
    output = "" if failure.rank is None else state.output_of(failure.rank)
    error = root_cause.to_error(failure, attempt.hosts, stacks, output)
    if original is not None:
        error.__cause__ = original
    return error
