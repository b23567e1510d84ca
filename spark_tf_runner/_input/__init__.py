"""How an input, such as arrays or a `tf.data` pipeline, becomes each replica's piece of a batch.

`counting` decides whose rows count, and a feed (`feeding`) hands them out. `pipelines` reads what a
dataset consists of, and `batching` works on batches in memory. Nothing here imports Keras.
"""
