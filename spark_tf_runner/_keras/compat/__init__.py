"""What differs between Keras 3 and tf-keras, behind the interface in `_keras/adapter.py`."""
