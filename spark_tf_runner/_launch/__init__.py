"""Ways to get supervisors running: a Spark job, or this machine."""
