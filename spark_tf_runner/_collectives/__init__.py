"""How workers exchange tensors, such as gradients. Start at `collective.py`."""
