"""How the rows of a Spark DataFrame become tensors, for training and for `predict`.

For training, `transfer` brings each row to a rank, and the user's function gets them as a `shard`.
`Shard.to_tf` converts the columns (`conversion`), keeps the arrays on disk (`held_rows`, `stores`),
reads batches (`passes`), and presents them as a dataset (`datasets`). `chaining` gives what the
user chains on that dataset the meaning that it has in one process.
"""
