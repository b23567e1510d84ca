"""The files that Keras writes, where several ranks write at once or a folder allows no seeks."""
