"""Reading what a `tf.data` pipeline consists of, and sharing its maps between the ranks."""
