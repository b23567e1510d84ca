"""Running a model over a DataFrame's rows, inside Spark's tasks. Start at `scoring.py`."""
