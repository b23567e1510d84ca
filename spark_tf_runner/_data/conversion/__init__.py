"""Converting Arrow columns to a model's input, in the same way for training and for `predict`."""
