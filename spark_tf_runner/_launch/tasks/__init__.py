"""Launching the supervisors as the tasks of a Spark job. Start at `launcher.py`."""
