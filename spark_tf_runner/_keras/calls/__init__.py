"""What `fit`, `evaluate` and the `*_on_batch` methods share. Start at `model_call.py`."""
