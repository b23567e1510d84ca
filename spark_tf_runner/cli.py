"""The `spark-tf-runner` command."""

from __future__ import annotations

import argparse
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from spark_tf_runner import __version__
from spark_tf_runner._base.options import Options, seconds
from spark_tf_runner._driver import cluster_check, cluster_settings
from spark_tf_runner._driver.cluster_node import ClusterNode
from spark_tf_runner._launch.spark import private, session
from spark_tf_runner._launch.tasks.launcher import settings_of
from spark_tf_runner.cluster import ClusterConfig
from spark_tf_runner.errors import ConfigError, RunnerError, RunTimeoutError, TrainingError
from spark_tf_runner.runner import MirroredStrategyRunner

__all__: list[str] = []

_EXAMPLES = {
    "run": """\
  spark-tf-runner run --num-slots 2 --local task.py --epochs 5
  spark-tf-runner run --num-slots 8 --master spark://master:7077 task.py
  spark-tf-runner run --cluster cluster.yml --role worker --index 0 task.py
  spark-tf-runner run task.py   # the cluster in TF_CONFIG or PS_CONFIG, else a single node
""",
    "serve": "  spark-tf-runner serve --cluster cluster.yml --role ps --index 0\n",
    "check": "  spark-tf-runner check --num-slots 4 --master spark://master:7077\n",
}
_TOKEN = """
Nodes of a given cluster on several hosts need the same secret in SPARK_TF_RUNNER_TOKEN.
"""
_STATUS = """
exit status: 0, or the script's own; 1 if it raised; 2 for a wrong argument or setting;
124 at a deadline; 128 + N after signal N"""


def _port_range(text: str) -> range:
    if not (found := re.fullmatch(r"\s*(\d+)\s*[-:]\s*(\d+)\s*", text)):
        raise argparse.ArgumentTypeError("give the first and the last port, as in 20000-20099")
    return range(int(found[1]), int(found[2]) + 1)


def _add_launch(parser: argparse.ArgumentParser, slots: int | None) -> None:
    group = parser.add_argument_group("to launch all workers")
    add = group.add_argument
    add("--num-slots", type=int, default=slots, metavar="N", help="GPUs, or processes on CPUs")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--local", action="store_true", help="on this machine, without Spark")
    where.add_argument("--master", metavar="URL", help="a Spark master, or sc://... for Connect")
    add("--use-gpu", action=argparse.BooleanOptionalAction, help="default: where there are any")
    add("--gpu-resource-name", default="gpu", metavar="NAME", help="Spark's name for GPUs")
    add("--cpus-per-slot", type=int, metavar="N", help="cores a worker; default: spark.task.cpus")


def _add_node(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to start one node of a given cluster").add_argument
    add("--cluster", metavar="FILE", help="YAML or JSON; default: PS_CONFIG or TF_CONFIG")
    add("--role", help="chief, worker, ps or evaluator")
    add("--index", type=int, metavar="I", help="this node's place in its role, from 0")


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        prog="spark-tf-runner",
        description="Train TensorFlow on Spark, on this machine or on a given cluster.",
        epilog="examples:\n" + "".join(_EXAMPLES.values()),
        **style,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], int], text: str
    ) -> argparse.ArgumentParser:
        epilog = f"examples:\n{_EXAMPLES[name]}{_TOKEN * (name != 'check')}"
        epilog += _STATUS * (name == "run")
        sub = commands.add_parser(name, help=text, description=text, epilog=epilog, **style)
        sub.set_defaults(action=action)
        add = sub.add_argument
        add("--env", action="append", default=[], metavar="NAME=VALUE", help="for the workers")
        add("--start-timeout", type=float, default=120, metavar="S", help="for slots and peers")
        add("--keep-warm", type=float, default=300, metavar="S", help="0: import in each worker")
        add("--ports", type=_port_range, metavar="FIRST-LAST", help="all that may be opened")
        add("--encrypt", action=argparse.BooleanOptionalAction, help="default: all but NCCL")
        add("--open-ports", action="store_true", help="let anyone run code on TensorFlow's servers")
        return sub

    run = command("run", _run, "Run a script that builds its own strategy.")
    add = run.add_argument
    add("--timeout", type=float, metavar="S", help="seconds for the whole run")
    add("--stall-timeout", type=float, metavar="S", help="seconds without a step or output")
    add("--max-restarts", type=int, default=0, metavar="N", help="attempts after a failure")
    add("--storage-path", metavar="FOLDER", help="shared by all workers, for resuming fit")
    add("--name", help="go on from the state of an earlier run of this name")
    add("--save-every", type=float, default=300, metavar="S", help="seconds between saves")
    add("--min-slots", type=int, metavar="N", help="the fewest to start or go on with")
    add("--logs", choices=("chief", "all", "none"), default="chief", help="whose output to show")
    add("--verify", choices=("warn", "error", "off"), default="error", help="on a wrong result")
    add("--batch-norm", choices=("global", "per_replica"), default="global", help="whose rows")
    _add_launch(run, None)
    _add_node(run)
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its arguments")
    serve = command("serve", _serve, "Start a TensorFlow server as one node of a given cluster.")
    serve.add_argument("--lifetime", type=float, metavar="S", help="default: until it is stopped")
    _add_node(serve)
    check = command("check", _check, "Try a cluster out with a short real job.")
    check.add_argument("--storage-path", metavar="FOLDER", help="a folder or URL to try too")
    _add_launch(check, 2)
    return parser


def _options(args: argparse.Namespace) -> dict[str, Any]:
    if not all("=" in each for each in args.env):
        raise ConfigError("--env takes NAME=VALUE.")
    given = {**vars(args), "env": dict(each.split("=", 1) for each in args.env)}
    return vars(Options.among({**given, "local_mode": given.get("local", False)}))


def _runner(args: argparse.Namespace, **more: object) -> MirroredStrategyRunner:
    runner = MirroredStrategyRunner(args.num_slots, **{**_options(args), **more})
    if args.master is not None:
        session.get_or_start(None, args.master)
    return runner


def _node(args: argparse.Namespace) -> ClusterNode:
    if args.cluster is not None:
        config = ClusterConfig.from_file(args.cluster, args.role, args.index)
    elif args.role is not None or args.index is not None:
        raise ConfigError("--role and --index pick a node from a file. Name it with --cluster.")
    else:
        config = ClusterConfig.from_env()
    # The node keeps whatever GPUs it would have under plain `python`.
    options = {**_options(args), "local_mode": True, "use_gpu": False}
    if not options["max_restarts"]:
        options["keep_warm"] = 0  # There is no second worker to gain by it.
    return ClusterNode(config, Options(**options))


def _run(args: argparse.Namespace) -> int:
    script, *rest = args.script
    if args.num_slots is None:
        if args.name or args.min_slots:
            raise ConfigError("--name and --min-slots need --num-slots. Say how many.")
        if args.local or args.master or args.use_gpu is not None:
            raise ConfigError("--local, --master and --use-gpu need --num-slots. Say how many.")
        _node(args)._run_script(script, rest)
    elif (args.cluster, args.role, args.index) != (None, None, None):
        raise ConfigError("--num-slots launches all workers, and --cluster one. Give one of them.")
    else:
        _runner(args).run_script(script, *rest)
    return 0


def _serve(args: argparse.Namespace) -> int:
    _node(args).serve(None if args.lifetime is None else seconds("--lifetime", args.lifetime))
    return 0


def _show(findings: Iterable[tuple[str, str]]) -> bool:
    """Print the findings, and return whether one is a failure."""
    verdicts = []
    for verdict, text in findings:
        print(f"{verdict:<5}{text}", flush=True)
        verdicts.append(verdict)
    return "FAIL" in verdicts


def _check(args: argparse.Namespace) -> int:
    runner = _runner(args, stall_timeout=60, logs="none")
    spark = session.get_or_start(None) if not args.local and session.can_start() else None
    if spark is not None:  # This comes first, since a pyspark that does not fit fails cryptically.
        import pyspark

        versions, is_connect = (pyspark.__version__, spark.version), private.is_connect(spark)
        if _show([cluster_settings.version_finding(*versions, is_connect=is_connect)]):
            return 1
    ranks = runner.run(cluster_check.probe)
    assert runner.last_run is not None
    findings = list(cluster_check.findings(ranks, runner.last_run._state, runner._options))
    if spark is not None:
        most = max(each.mebibytes for each in ranks)
        findings += cluster_settings.memory_findings(settings_of(spark), most)
    return int(_show(findings))


def _status(error: RunnerError) -> int:
    if isinstance(error, TrainingError) and error.exit_code:
        return 128 - error.exit_code if error.exit_code < 0 else error.exit_code % 256 or 1
    return 2 if isinstance(error, ConfigError) else 124 if isinstance(error, RunTimeoutError) else 1


def _main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return int(args.action(args))
    except RunnerError as error:
        print(f"spark-tf-runner: error: {error}", file=sys.stderr)
        return _status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
