"""The rules that say how an op is split, by a label for each of its axes."""

# Importing these registers their rules, so `signatures.RULES` is complete for whoever reads it.
from spark_tf_runner._partition.rules import arithmetic_rules, moving_rules

__all__ = ["arithmetic_rules", "moving_rules"]
