"""The process in which the training function runs."""
