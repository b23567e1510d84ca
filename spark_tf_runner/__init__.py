"""Train TensorFlow on Spark. Importing this package imports neither TensorFlow nor pyspark."""

from spark_tf_runner.context import get_context
from spark_tf_runner.errors import ConfigError, RunnerError, RunTimeoutError, TrainingError
from spark_tf_runner.runner import MirroredStrategyRunner

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "MirroredStrategyRunner",
    "RunTimeoutError",
    "RunnerError",
    "TrainingError",
    "get_context",
]
