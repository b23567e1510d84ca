"""The rules that say how an op is split, by a label for each of its axes."""
