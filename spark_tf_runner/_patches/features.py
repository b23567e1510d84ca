"""What the registry's entries are needed for, and what the user is told if one has no target.

A feature refuses if a run that went on without it would be wrong, and its use can be seen.
Otherwise it warns.
"""

from __future__ import annotations

from spark_tf_runner._patches.entries import Feature, IfMissing

_WARN, _REFUSE = IfMissing.WARN, IfMissing.REFUSE
_ONE_SLOT = "Or use num_slots=1."

# Training with Keras.

KERAS_TRAINING = Feature(
    _REFUSE, "Keras cannot train or evaluate a model on several replicas", _ONE_SLOT
)
KERAS_METHODS = Feature(
    _WARN,
    "whatever has taken its place runs as it does in plain Keras, which may give another model",
)
BATCH_NORM_PER_REPLICA = Feature(
    _REFUSE, "batch_norm='per_replica' cannot be used", "Or leave that option out."
)
FEW_BATCH_NORM_EXCHANGES = Feature(_WARN, "BatchNormalization takes more exchanges")
SPARSE_EMBEDDINGS = Feature(
    _WARN, "each step copies the whole table of an embedding, which is slow"
)
FUSED_ADAM = Feature(_WARN, "Adam updates each weight with many ops, which is slow")
DISTRIBUTED_DATASETS = Feature(
    _WARN, "a shard's dataset may be cut between the workers a second time, and lose rows"
)
COMBINED_SHARDS = Feature(
    _WARN, "a dataset that is made of several shards' datasets may have larger batches than it says"
)
SHARD_ARGUMENTS = Feature(
    _WARN,
    "fit may refuse validation_split, or class_weight with a boolean label, on a shard's dataset",
    "Or use Shard.split, and cast the label.",
)
GLOBAL_ADAPT = Feature(
    _WARN, "adapt() learns from each rank's rows alone", "Or pass the vocabulary or the statistics."
)
SEED_OF_THE_RUN = Feature(
    _WARN, "the ranks may shuffle differently", "Or give each shuffle a seed."
)
REPEATED_DRAWS = Feature(
    _WARN, "a program without a seed may not be able to resume", "Or seed all that it draws."
)
FILE_SHARDING = Feature(
    _WARN,
    "a dataset cannot be cut between the workers by its files",
    "Or leave AutoShardPolicy.FILE out.",
)
DATASET_COMPARISON = Feature(
    _REFUSE,
    "the ranks' datasets cannot be compared, to see whether they hold the same rows",
    "Or give fit arrays or a DataFrame's shard.",
)
RECORD_COMPARISON = Feature(
    _WARN, "TFRecord files that hold the same examples in other bytes are taken to differ"
)
OTHER_BACKENDS = Feature(
    _WARN, "a Keras backend other than TensorFlow would train unconnected models unnoticed"
)

# Checking a run against one process.

REPLICA_COMPARISON = Feature(_WARN, "replicas whose weights drift apart may go unnoticed")

# TensorFlow in the strategy's scope.

LINKED_WORKERS = Feature(
    _WARN, "the workers of a strategy cannot be linked to each other, and fit fails on several"
)
LEAVING_THE_SCOPE = Feature(
    _REFUSE, "a model in a strategy's scope cannot be trained, saved or used to predict"
)
OWN_LOOPS = Feature(
    _REFUSE,
    "strategy.run cannot be used on several replicas",
    "Or move the loop's body into a model's train_step.",
)
PLAIN_LOOPS = Feature(
    _WARN,
    "outside fit and strategy.run, a loss may be divided by the number of replicas",
    "Or move the loop's body into a model's train_step.",
)
CUSTOM_LOOPS = Feature(_WARN, "the steps of custom loops take longer")
CLEARING_THE_SESSION = Feature(
    _WARN, "clear_session() drops the strategy's scope", "Or leave that call out."
)
LATE_SETTINGS = Feature(
    _WARN, "a call of tf.config that comes too late fails with TensorFlow's own error"
)
ONEDNN_WORKAROUND = Feature(
    _WARN,
    "on CPUs a strided 1x1 convolution with few channels may get wrong gradients from oneDNN",
    "Or pass env={'TF_ENABLE_ONEDNN_OPTS': '0'}.",
)
ONEDNN_SPEED = Feature(_WARN, "on CPUs the gradients of some convolutions are very slow")
STALL_DETECTION = Feature(
    _WARN, "some steps do not count as progress, and stall_timeout may end a run that is working"
)
COMPILED_PREDICTIONS = Feature(_WARN, "model.predict does not use XLA on a GPU")
GPU_DETECTION = Feature(_WARN, "it is not known whether this process has already opened its GPUs")

# Saving and returning models.

SAVING = Feature(
    _WARN, "ranks that save to one path may mix their files", "Or save on one rank only."
)
CSV_WITHOUT_APPENDS = Feature(
    _WARN,
    "CSVLogger may fail in a folder that allows no appends",
    "Or log to a local folder, and copy the file afterwards.",
)
NO_LEFTOVERS = Feature(_WARN, "a killed worker may leave AutoGraph's files in TMPDIR")
SHARED_DOWNLOADS = Feature(
    _WARN,
    "the workers of a host may download one file at the same time, and damage it",
    "Or download it on each host beforehand.",
)
MODEL_ARCHIVES = Feature(
    _WARN, "a model travels as a copy of its objects, which needs the same Keras where it arrives"
)
MODEL_COPIES = Feature(_REFUSE, "a model that its config does not describe cannot be sent")

# Servers.

SERVERS = Feature(_REFUSE, "the ports of TensorFlow's servers cannot be closed to other hosts")
SHARDED_TABLES = Feature(
    _REFUSE, "Keras 3 cannot work with a variable_partitioner", "Or leave that option out."
)
SERVER_CLIENT = Feature(_REFUSE, "this process cannot drive the servers of start_servers")

# What the function finds on a worker.

SHIPPED_LAMBDAS = Feature(
    _WARN, "AutoGraph cannot convert the lambdas of code that was sent by value", "Or use def."
)
CHILD_PROCESSES = Feature(
    _WARN, "multiprocessing cannot send functions and classes that came from the driver by value"
)
LOGGING_SET_UP = Feature(_WARN, "the function cannot replace the driver's logging set-up")
TASK_CONTEXT = Feature(_WARN, "TaskContext.get() does not describe the task in the function")
SPARK_FILES = Feature(_WARN, "SparkFiles.get() does not work in the function")
BROADCASTS = Feature(
    _REFUSE, "the function cannot use broadcast variables", "Or pass their values as arguments."
)
ACCUMULATORS = Feature(_WARN, "what the function adds to accumulators is lost")
EXISTING_SESSIONS = Feature(
    _WARN, "a Spark session that is not this thread's active one is not found", "Or pass spark=."
)
LOCAL_CLUSTERS = Feature(_REFUSE, "local_cluster cannot find Spark's files")
FRESH_SESSIONS = Feature(_WARN, "no further Spark session can be started in this process")

# Starting workers.

KEEP_WARM = Feature(_REFUSE, "workers cannot be forked from a warm process", "Or set keep_warm=0.")
