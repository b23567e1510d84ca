"""Pieces that need neither Spark nor TensorFlow."""
