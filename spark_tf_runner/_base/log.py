"""The package's logger."""

from __future__ import annotations

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints to the current stderr, as long as the application has set up no logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and len(log.handlers) == 1:
            print(f"spark-tf-runner: {record.getMessage()}", file=sys.stderr, flush=True)


log = logging.getLogger("spark_tf_runner")
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
