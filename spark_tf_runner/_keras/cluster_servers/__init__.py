"""The hooks for TensorFlow's own servers, which parameter servers and NCCL need."""
