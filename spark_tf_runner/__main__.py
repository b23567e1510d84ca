"""`python -m spark_tf_runner` is the `spark-tf-runner` command."""

from spark_tf_runner.cli import _main

raise SystemExit(_main())
