"""Looks after one worker process. Never imports TensorFlow or unpickles the function."""
