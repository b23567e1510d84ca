"""TensorFlow's graphs as plain Python objects: reading, writing and compiling them."""
