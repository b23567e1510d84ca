"""Deciding whose rows count. `rule.py` has the rule, and the other modules measure for it."""
