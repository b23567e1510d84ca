"""What all launchers need of Spark: its session, settings, jobs and errors."""
