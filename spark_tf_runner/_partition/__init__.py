"""Turning the graph of a one-process step into the graph that one rank runs.

Each value of the step is whole on every rank, split by rows, or a partial result that an exchange
completes. A rule says which of these an op can take and give. An op without a rule gets its inputs
whole, so it is slower and still right. This package knows nothing of Keras.

`program.py` is the way in, and `docs/architecture.md` follows a gradient through it.
"""
