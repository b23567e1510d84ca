"""Opening one of the feeds of `_input` for what was passed to `fit` or `evaluate`."""
