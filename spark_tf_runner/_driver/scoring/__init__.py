"""The driver's part of `predict`. What runs in Spark's tasks is in `_data/prediction`."""
