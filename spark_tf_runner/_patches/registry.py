"""Every place where this package patches another library, and the private names that it relies on.

To add a patch, write an entry here, and pass it to a method of `Patches` beside the code that
replaces the target. Name the target by its public path if it has one, and say why nothing public
serves. The tests in `tests/patches` look for every target in the installed libraries, and for
patches in a worker that bypass this list.
"""

from __future__ import annotations

from spark_tf_runner._patches import features
from spark_tf_runner._patches.entries import KERAS_PACKAGES, LIBRARIES, Entry, Use, Versions

# An older Keras 3 is refused on several replicas, and left as it is on one.
_SUPPORTED_KERAS = Versions("keras", since=LIBRARIES["keras"].oldest)


def _each(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


def _in_each_keras(paths: str) -> list[str]:
    return [target for package in KERAS_PACKAGES for target in _each(f"{package}:", paths)]


# TensorFlow: strategies.

STRATEGY_CREATION = Entry(
    ["tensorflow:distribute.MultiWorkerMirroredStrategy.__init__"],
    "Users' code builds this class by name, and no option keeps it from starting a server. It "
    "becomes a thin strategy over our own links.",
    features.LINKED_WORKERS,
)
LOCAL_STRATEGY_CREATION = Entry(
    ["tensorflow:distribute.MirroredStrategy.__init__"],
    "Users' code builds this class by name too, and no option gives it plain variables.",
    features.LINKED_WORKERS,
)
DISTRIBUTE_DATASET = Entry(
    ["tensorflow:distribute.Strategy.experimental_distribute_dataset"],
    "A shard's dataset is already cut between the workers, and a distributed dataset does not "
    "show the one behind it, which fit needs.",
    features.DISTRIBUTED_DATASETS,
    Use.PATCH_WHERE_DEFINED,
)
DISTRIBUTE_FROM_FUNCTION = Entry(
    ["tensorflow:distribute.Strategy.distribute_datasets_from_function"],
    "What that function chains on a shard's dataset is one worker's pipeline, and nothing tells a "
    "dataset that it is made there.",
    features.DISTRIBUTED_DATASETS,
    Use.PATCH_WHERE_DEFINED,
)
STEP_STARTS = Entry(
    [
        "tensorflow:distribute.Strategy.run",
        "tensorflow.python.distribute.coordinator.cluster_coordinator:Closure.execute_on",
    ],
    "Each step of a custom loop counts as progress, and such a loop has no callbacks.",
    features.STALL_DETECTION,
    Use.PATCH_WHERE_DEFINED,
)
FUNCTION_CALL_AS_PROGRESS = Entry(
    ["tensorflow:__internal__.function.Function.__call__"],
    "Each call of a tf.function counts as progress, and TensorFlow has no hook for it.",
    features.STALL_DETECTION,
)
THREAD_MODES = Entry(
    _each(
        "tensorflow.python.distribute.distribute_lib:",
        "_get_default_replica_mode _push_per_thread_mode _pop_per_thread_mode",
    ),
    "TensorFlow has no public way to step out of a strategy's scope and back into it.",
    features.LEAVING_THE_SCOPE,
    Use.READ,
)
VARIABLE_CREATORS = Entry(
    ["tensorflow:Graph._variable_creator_stack"],
    "Outside the scope, the strategy must not create the variables, so this is emptied meanwhile.",
    features.LEAVING_THE_SCOPE,
    Use.READ,
)
EAGER_CONTEXT_IF_ANY = Entry(
    ["tensorflow.python.eager.context:context_safe"],
    "The public functions that list devices would open them, which cannot be undone.",
    features.GPU_DETECTION,
    Use.READ,
)

# TensorFlow: reading a step's graph, and writing a rank's.

OP_DEFINITIONS = Entry(
    ["tensorflow.python.framework.op_def_registry:get"],
    "It says which attributes and outputs an op has, and whether it has state.",
    features.KERAS_TRAINING,
    Use.READ,
)
FUNCTION_DEFINITION = Entry(
    ["tensorflow.core.framework.function_pb2:FunctionDef"],
    "A rank's graph is written in this form, which is far faster than making it op by op.",
    features.KERAS_TRAINING,
    Use.READ,
)
FUNCTION_TO_GRAPH = Entry(
    ["tensorflow.python.framework.function_def_to_graph:function_def_to_graph"],
    "It gives the ops of a function that a step calls, if its own graph has changed since.",
    features.KERAS_TRAINING,
    Use.READ,
)

KERNELS_OF_AN_OP = Entry(
    ["tensorflow.python.framework.kernels:get_registered_kernels_for_op"],
    "It tells whether XLA can compile an op.",
    features.KERAS_TRAINING,
    Use.READ,
)

# TensorFlow: the thin strategy.

_DISTRIBUTE = "tensorflow.python.distribute."
INPUT_WORKERS = Entry(
    [_DISTRIBUTE + "input_lib:InputWorkers"],
    "It tells a distributed dataset which devices it serves.",
    features.OWN_LOOPS,
    Use.READ,
)
DISTRIBUTED_DATASET = Entry(
    [_DISTRIBUTE + "input_util:get_distributed_dataset"],
    "A distributed dataset gives the batches that it gives under TensorFlow's own strategies.",
    features.OWN_LOOPS,
    Use.READ,
)
DATASETS_FROM_FUNCTION = Entry(
    [_DISTRIBUTE + "input_util:get_distributed_datasets_from_function"],
    "So does one that is made by a function.",
    features.OWN_LOOPS,
    Use.READ,
)
REGROUP = Entry(
    [_DISTRIBUTE + "distribute_utils:regroup"],
    "It makes one distributed value of the replicas' own.",
    features.OWN_LOOPS,
    Use.READ,
)
SELECT_REPLICA = Entry(
    [_DISTRIBUTE + "distribute_utils:select_replica"],
    "It gives a replica its own part of each distributed argument.",
    features.OWN_LOOPS,
    Use.READ,
)
CALL_IN_THREADS = Entry(
    [_DISTRIBUTE + "mirrored_run:_call_for_each_replica"],
    "It lets the replicas of one worker take turns, and meet at each all-reduce.",
    features.OWN_LOOPS,
    Use.READ,
)
VARIABLE_ACCESS = Entry(
    ["tensorflow.python.ops.resource_variable_ops:variable_accessed"],
    "A variable gets rank 0's value before strategy.run first reads it. Only a tape can watch "
    "reads, and only within one graph.",
    features.OWN_LOOPS,
)
VARIABLE_WRITES = Entry(
    [
        f"tensorflow.python.ops.resource_variable_ops:{kind}.{method}"
        for kind in ("BaseResourceVariable", "ResourceVariable")  # Each has methods of its own.
        for method in ("assign", "assign_add", "assign_sub")
    ],
    "What the replicas write in strategy.run is aggregated, and a plain variable has no hook for "
    "writes.",
    features.OWN_LOOPS,
)
TENSORFLOW_LOSSES = Entry(
    _each("tensorflow:nn.", "compute_average_loss scale_regularization_loss"),
    "Outside strategy.run they must work as in one process, but they take the number of replicas "
    "from the scope, and from no argument.",
    features.PLAIN_LOOPS,
)
DEFAULT_REPLICA_COUNT = Entry(
    [_DISTRIBUTE + "distribute_lib:_DefaultDistributionExtended._num_replicas_in_sync"],
    "In a step, a replica's batch size times the number of replicas must be the global batch "
    "size, and the default strategy cannot be replaced.",
    features.KERAS_TRAINING,
)
AUTOGRAPH_CONTEXTS = Entry(
    _each("tensorflow.python.autograph.core.ag_ctx:", "ControlStatusCtx Status"),
    "AutoGraph converts a function only if it is given a context in which it is enabled.",
    features.KERAS_TRAINING,
    Use.READ,
)

# TensorFlow: custom loops.

_INPUTS = "tensorflow.python.distribute.input_lib:"
FUNCTION_CALL_IN_A_LOOP = Entry(
    ["tensorflow:__internal__.function.Function.__call__"],
    "TensorFlow passes on only the text of an error of our exchange, such as the loss of a peer.",
    features.CUSTOM_LOOPS,
)
TRACED_CALL = Entry(
    ["tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction._call_flat"],
    "On one core a step runs faster on the calling thread. The public setting for that would also "
    "apply to graphs that need threads.",
    features.CUSTOM_LOOPS,
)
ITERATE_DISTRIBUTED = Entry(
    _each(_INPUTS, "DistributedDataset.__iter__ DistributedDatasetsFromFunction.__iter__"),
    "A worker with one CPU replica needs no iterator that copies batches to devices, but only the "
    "user could pass the option for that.",
    features.CUSTOM_LOOPS,
)
NEXT_BATCH = Entry(
    [_INPUTS + "DistributedIteratorBase.get_next"],
    "TensorFlow's way of asking all ranks whether the data has ended is slow, and no option "
    "replaces it.",
    features.CUSTOM_LOOPS,
)
NEXT_OPTIONAL_BATCH = Entry(
    [_INPUTS + "DistributedIteratorBase.get_next_as_optional"],
    "It asks the other ranks too, and nothing else keeps that in order with the loop's sums.",
    features.CUSTOM_LOOPS,
)
EMPTY_BATCH = Entry(
    [_INPUTS + "_dummy_tensor_fn"],
    "It makes the batch that TensorFlow gives a rank whose data has ended.",
    features.CUSTOM_LOOPS,
    Use.READ,
)
AS_PER_REPLICA = Entry(
    [_INPUTS + "_create_per_replica"],
    "It wraps a batch as TensorFlow's own iterator does.",
    features.CUSTOM_LOOPS,
    Use.READ,
)

# TensorFlow: settings, kernels and AutoGraph.

GRAPH_RESET = Entry(
    ["tensorflow.python.framework.ops:_default_graph_stack.reset"],
    "clear_session would drop the default graph with the strategy's scope, and has no hook.",
    features.CLEARING_THE_SESSION,
)
THREAD_COUNTS = Entry(
    _each(
        "tensorflow.python.eager.context:Context.",
        "intra_op_parallelism_threads inter_op_parallelism_threads",
    ),
    "TensorFlow raises for a late thread count, which need not end the run, and the call is in "
    "the user's own code.",
    features.LATE_SETTINGS,
)
DEVICE_SETTINGS = Entry(
    _each(
        "tensorflow.python.eager.context:Context.",
        "set_visible_devices set_logical_device_configuration",
    ),
    "TensorFlow's error for a late choice of devices does not give the cure, and the user's code "
    "may catch it.",
    features.LATE_SETTINGS,
)
MEMORY_GROWTH = Entry(
    ["tensorflow.python.eager.context:Context.set_memory_growth"],
    "Programs often set it at their start, which on a worker is too late but need not end the run.",
    features.LATE_SETTINGS,
)
CONVOLUTION_GRADIENTS = Entry(
    _each(
        "tensorflow.python.ops.gen_nn_ops:",
        "conv2d_backprop_filter depthwise_conv2d_native_backprop_filter",
    ),
    "For a strided 1x1 convolution oneDNN can overrun a buffer, and for some others it is slow. "
    "It has no setting for single ops.",
    features.ONEDNN_WORKAROUND,
)
CONVOLUTION_GRADIENT_3D = Entry(
    ["tensorflow.python.ops.gen_nn_ops:conv3d_backprop_filter_v2"],
    "With padding, oneDNN takes a hundred times as long, and it has no setting for single ops.",
    features.ONEDNN_SPEED,
)
CONVOLUTION_INPUT_GRADIENT = Entry(
    ["tensorflow.python.ops.gen_nn_ops:conv2d_backprop_input"],
    "oneDNN is slow for a wide kernel on few channels, and has no setting for single ops.",
    features.ONEDNN_SPEED,
)
PARSE_LAMBDA = Entry(
    ["tensorflow.python.autograph.pyct.parser:_parse_lambda"],
    "AutoGraph insists on a lambda's module, which a worker may never have imported.",
    features.SHIPPED_LAMBDAS,
)

# The run's seed.

_OWN_SEED_WINS = "A generator that the user has seeded is not seeded again inside alone()."
SEEDING_PYTHON = Entry(["random:seed"], _OWN_SEED_WINS, features.SEED_OF_THE_RUN)
SEEDING_NUMPY = Entry(["numpy.random:seed"], _OWN_SEED_WINS, features.SEED_OF_THE_RUN)
SHUFFLE = Entry(
    ["tensorflow:data.Dataset.shuffle"],
    "A shuffle without a seed gets the run's, which no setting but the global seed would give it.",
    features.SEED_OF_THE_RUN,
)
_NO_SETTING = "No setting makes this repeat without making all ranks and all runs draw alike."
NUMPY_ENTROPY = Entry(["numpy.random.bit_generator:randbits"], _NO_SETTING, features.REPEATED_DRAWS)
GENERATOR_ENTROPY = Entry(
    ["tensorflow.python.ops.stateful_random_ops:non_deterministic_ints"],
    _NO_SETTING,
    features.REPEATED_DRAWS,
)
SEEDS_OF_AN_OP = Entry(
    ["tensorflow.python.framework.random_seed:get_seed"], _NO_SETTING, features.REPEATED_DRAWS
)

# TensorFlow: datasets.

GLOBAL_SEED = Entry(
    ["tensorflow.python.eager.context:global_seed"],
    "With a global seed a shuffle repeats in a new process, so a resumed fit replays its epochs.",
    features.KERAS_TRAINING,
    Use.READ,
)
EAGER_CONTEXT = Entry(
    ["tensorflow.python.eager.context:context"],
    "It runs a rank's graph, and holds the generator of ops' seeds, which a resumed run needs.",
    features.KERAS_TRAINING,
    Use.READ,
)
DATASET_COMBINATIONS = Entry(
    _each("tensorflow:data.Dataset.", "zip sample_from_datasets choose_from_datasets"),
    "Datasets of shards are combined as a whole. These are static methods, so a subclass cannot "
    "override them.",
    features.COMBINED_SHARDS,
)
DATASET_CONCATENATION = Entry(
    ["tensorflow:data.Dataset.concatenate"],
    "A shard's dataset may be the argument, where a subclass cannot override the method.",
    features.COMBINED_SHARDS,
)
SHARD_BY_FILES = Entry(
    ["tensorflow.python.distribute.input_ops:auto_shard_dataset"],
    "It gives a worker the files that TensorFlow's own FILE policy would give it.",
    features.FILE_SHARDING,
    Use.READ,
)
V1_DATASET = Entry(
    ["tensorflow.python.data.ops.dataset_ops:DatasetV1Adapter"],
    "It wraps a stage of a dataset without listing it among its inputs.",
    features.DATASET_COMPARISON,
    Use.READ,
)
FLATTEN_ELEMENT = Entry(
    ["tensorflow.python.data.util.nest:flatten"],
    "tf.data orders the parts of an element in its own way.",
    features.DATASET_COMPARISON,
    Use.READ,
)
RECORD_ITERATOR = Entry(
    ["tensorflow.python.lib.io._pywrap_record_io:RecordIterator"],
    "It reads a TFRecord file without building a dataset.",
    features.RECORD_COMPARISON,
    Use.READ,
)

# TensorFlow: comparing the ranks.

LOOKUP_TABLE = Entry(
    ["tensorflow.python.ops.lookup_ops:LookupInterface"],
    "Lookup tables must be equal on all ranks too, and have no public base class.",
    features.REPLICA_COMPARISON,
    Use.READ,
)

# TensorFlow: saving, loading and returning models.

SAVED_MODEL = Entry(
    [  # Each of these holds the function under a name of its own.
        "tensorflow.python.saved_model.save:save",
        "tensorflow:saved_model.save",
        "tensorflow:compat.v1.saved_model.save",
        "tensorflow:compat.v2.saved_model.save",
    ],
    "Several ranks may write to one path, and no option writes a SavedModel atomically.",
    features.SAVING,
)
TRACKING_WRAPPERS = Entry(
    _each("tensorflow.python.trackable.data_structures:", "_DictWrapper _TupleWrapper"),
    "Their own way of being pickled drops the wrapper, and keeps only the dict or the tuple.",
    features.MODEL_COPIES,
    Use.READ,
)
FUNCTION = Entry(
    ["tensorflow:__internal__.function.Function"],
    "A tf.function is copied without its traces.",
    features.MODEL_COPIES,
    Use.READ,
)
RESOURCE = Entry(
    ["tensorflow.python.trackable.resource:CapturableResource"],
    "Such a resource is bound to its process, and is left out of a copy.",
    features.MODEL_COPIES,
    Use.READ,
)
EXPORTED_NAME = Entry(
    ["tensorflow.python.util.tf_export:get_canonical_name_for_symbol"],
    "TensorFlow wraps its functions, so that pickle does not find them by their own names.",
    features.MODEL_COPIES,
    Use.READ,
)

# TensorFlow: servers, and the client of standing ones.

_CLOSES_THE_PORT = "TensorFlow has no setting that keeps a server from listening on all interfaces."
SERVER_DEFINITION = Entry(
    ["tensorflow.python.training.server_lib:_make_server_def"], _CLOSES_THE_PORT, features.SERVERS
)
COLLECTIVE_SERVER = Entry(
    ["tensorflow.python.eager.context:Context.enable_collective_ops"],
    _CLOSES_THE_PORT,
    features.SERVERS,
)
CLUSTER_CONNECTION = Entry(
    ["tensorflow.python.eager.context:set_server_def"],
    "A client starts a server too, and TensorFlow tells the others that it is at localhost.",
    features.SERVERS,
)
CLUSTER_UPDATE = Entry(
    ["tensorflow.python.eager.context:update_server_def"],
    "A client that connects again must name the servers by their tunnels again.",
    features.SERVERS,
)
COORDINATOR_CREATION = Entry(
    ["tensorflow:distribute.coordinator.ClusterCoordinator.__init__"],
    "The user builds each coordinator, which has no public way to be woken or stopped when the "
    "servers end.",
    features.SERVER_CLIENT,
)
COORDINATOR_ERROR = Entry(
    [
        "tensorflow.python.distribute.coordinator.cluster_coordinator:_CoordinatedClosureQueue._error"
    ],
    "A coordinator raises this error, where it would wait for ever for its workers to come back.",
    features.SERVER_CLIENT,
    Use.PATCH_INSTANCE,
)
COORDINATOR_STOP = Entry(
    ["tensorflow.python.distribute.coordinator.cluster_coordinator:Cluster.stop"],
    "A coordinator calls it again as it is collected, and would block.",
    features.SERVER_CLIENT,
    Use.PATCH_INSTANCE,
)

# Both Keras 3 and tf-keras.

MODEL_LOOPS = Entry(
    _in_each_keras("Model.fit Model.evaluate Model.train_on_batch Model.test_on_batch"),
    "Keras's own loops cannot cut uneven batches exactly, and users' models do not derive from a "
    "class of ours.",
    features.KERAS_METHODS,
    Use.PATCH_WHERE_DEFINED,
)
MODEL_PREDICTION = Entry(
    _in_each_keras("Model.predict Model.predict_on_batch"),
    "Under a strategy Keras would make all ranks predict together, and no argument turns that off.",
    features.KERAS_METHODS,
    Use.PATCH_WHERE_DEFINED,
)
PREDICT_STEP = Entry(
    _in_each_keras("Model.predict_step"),
    "Keras turns XLA off under any strategy, though a prediction uses only one GPU.",
    features.COMPILED_PREDICTIONS,
    Use.PATCH_INSTANCE,
)
MODEL_STRATEGY = Entry(
    ["keras:Model._distribute_strategy", "tf_keras:Model._distribution_strategy"],
    "A model that predicts must not use the strategy that it was built under.",
    features.LEAVING_THE_SCOPE,
    Use.PATCH_INSTANCE,
    Versions("keras", since=(3, 0)),
)
KERAS_LOSSES = Entry(
    [
        *_in_each_keras("losses.Loss.__call__"),
        "keras:Model.compute_loss",
        "tf_keras.src.engine.compile_utils:LossesContainer.__call__",
    ],
    "Outside strategy.run they must work as in one process, but they take the number of replicas "
    "from the scope, and from no argument.",
    features.PLAIN_LOOPS,
    Use.PATCH_WHERE_DEFINED,
    _SUPPORTED_KERAS,
)
BATCH_NORM_CALL = Entry(
    _in_each_keras("layers.BatchNormalization.call"),
    "In a step that sees the global batch, the layer has no setting for one replica's rows.",
    features.BATCH_NORM_PER_REPLICA,
    Use.PATCH_WHERE_DEFINED,
    _SUPPORTED_KERAS,
)
VALIDATION_SPLIT = Entry(
    [
        "keras.src.trainers.data_adapters.array_slicing:train_validation_split",
        "tf_keras.src.engine.data_adapter:train_validation_split",
    ],
    "Keras splits only arrays, but the rows behind a shard's dataset can be split too.",
    features.SHARD_ARGUMENTS,
    versions=_SUPPORTED_KERAS,
)
CLASS_WEIGHTS = Entry(
    [
        "keras.src.trainers.data_adapters.tf_dataset_adapter:make_class_weight_map_fn",
        "tf_keras.src.engine.data_adapter:_make_class_weight_map_fn",
    ],
    "Keras takes a boolean label from arrays, but fails on one from a dataset.",
    features.SHARD_ARGUMENTS,
    versions=_SUPPORTED_KERAS,
)
ADAPT = Entry(
    _in_each_keras(
        """layers.Discretization.adapt layers.IntegerLookup.adapt layers.Normalization.adapt
        layers.StringLookup.adapt layers.TextVectorization.adapt utils.FeatureSpace.adapt"""
    ),
    "Keras's adapt knows no strategy and has no callbacks, and the ranks must find out whether "
    "each has a part of the rows.",
    features.GLOBAL_ADAPT,
)
FINISHING_A_VOCABULARY = Entry(
    _in_each_keras("layers.StringLookup.finalize_state"),
    "The ranks' counts must be added up before this drops them, and Keras has no public way to "
    "merge them.",
    features.GLOBAL_ADAPT,
    Use.PATCH_WHERE_DEFINED,
)
FINISHING_QUANTILES = Entry(
    _in_each_keras("layers.Discretization.finalize_state"),
    "The ranks' summaries must be joined before this uses them, and Keras has no public way to "
    "merge them.",
    features.GLOBAL_ADAPT,
)
MODEL_FILES = Entry(
    [
        *_each("keras.src.saving.saving_lib:", "save_model save_weights_only"),
        "keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5",
        *_each("tf_keras.src.saving.saving_lib:", "save_model save_weights_only"),
        "tf_keras.src.saving.legacy.hdf5_format:save_model_to_hdf5",
    ],
    "Several ranks may write to one path, or to a folder that allows no seeks, and no option "
    "writes the file elsewhere first.",
    features.SAVING,
    versions=_SUPPORTED_KERAS,
)
REGISTERED_NAME = Entry(
    [
        "keras.src.saving.object_registration:get_registered_name",
        "tf_keras.src.saving.object_registration:get_registered_name",
    ],
    "Keras does not report which of the user's classes and functions an archive names, and those "
    "must go along.",
    features.MODEL_ARCHIVES,
)
LAMBDA_DUMP = Entry(
    ["keras.src.utils.python_utils:func_dump", "tf_keras.src.utils.generic_utils:func_dump"],
    "Keras does not report the lambdas in an archive, which lose their globals there.",
    features.MODEL_ARCHIVES,
)

# Keras 3.

KERAS3_INTERNALS = Entry(
    [
        "keras.src.backend:compute_output_spec",
        "keras.src.backend.common.global_state:GLOBAL_STATE_TRACKER",
        "keras.src.backend.tensorflow.trainer:TFEpochIterator",
        "keras.src.trainers.data_adapters:get_data_adapter",
        "keras.src.trainers.data_adapters.array_data_adapter:can_convert_arrays",
        *_each(
            "keras.src.trainers.data_adapters.array_slicing:",
            "convert_to_sliceable train_validation_split TensorflowSparseWrapper",
        ),
        "keras.src.trainers.trainer:model_supports_jit",
        *_each(
            "keras:Model.",
            """_assert_compile_called _compute_loss _flatten_layers _flatten_metrics_in_order
            _should_eval _symbolic_build""",
        ),
    ],
    "Our loops read their input and build the model with Keras's own code, to get the same result.",
    features.KERAS_TRAINING,
    Use.READ,
    _SUPPORTED_KERAS,
)
KERAS3_APPLY = Entry(
    _each("keras:optimizers.", "Optimizer.apply LossScaleOptimizer.apply"),
    "In strategy.run, Keras would clip each replica's gradients before summing them, and no "
    "option changes that order.",
    features.KERAS_TRAINING,
    Use.PATCH_WHERE_DEFINED,
    _SUPPORTED_KERAS,
)
KERAS3_COMPILE = Entry(
    ["keras:Model.compile"],
    "Keras turns jit_compile off under a strategy, where our step can use XLA.",
    features.KERAS_TRAINING,
    Use.PATCH_WHERE_DEFINED,
    _SUPPORTED_KERAS,
)
KERAS3_OPTIMIZER = Entry(
    ["keras:Model.optimizer"],
    "Only a model's own train_step knows which variables its optimizer must be built for.",
    features.KERAS_TRAINING,
    Use.PATCH_INSTANCE,
    _SUPPORTED_KERAS,
)
KERAS3_NEXT_SEED = Entry(
    ["keras:random.SeedGenerator.next"],
    "In strategy.run, all replicas would otherwise draw the same dropout mask.",
    features.KERAS_TRAINING,
    versions=_SUPPORTED_KERAS,
)
MOMENTS = Entry(
    ["tensorflow:nn.moments"],
    "TensorFlow 2.22 takes the variance after the mean, which would need more exchanges.",
    features.FEW_BATCH_NORM_EXCHANGES,
)
KERAS3_MOMENTS = Entry(
    ["keras:layers.BatchNormalization._moments"],
    "Under a mask, Keras takes the variance after the mean, which would need more exchanges.",
    features.FEW_BATCH_NORM_EXCHANGES,
    versions=_SUPPORTED_KERAS,
)
KERAS3_TAKE = Entry(
    ["keras.src.ops:take"],
    "Keras reads a whole embedding table for a few rows, which after a sparse update is a copy.",
    features.SPARSE_EMBEDDINGS,
    versions=_SUPPORTED_KERAS,
)
KERAS3_BUILD_EMBEDDING = Entry(
    ["keras:layers.Embedding.build"],
    "Of the variables of Keras 3, only an embedding's table can be spread over the servers.",
    features.SHARDED_TABLES,
)
KERAS3_CREATE_VARIABLE = Entry(
    ["keras.src.backend:Variable._initialize"],
    "Its other variables must stay whole, which a partitioner cannot tell from their shapes.",
    features.SHARDED_TABLES,
    Use.PATCH_WHERE_DEFINED,
)
KERAS3_INITIALIZE_VARIABLE = Entry(
    ["keras.src.backend:Variable._initialize_with_initializer"],
    "Keras would have each server compute the whole table, to keep a part of it.",
    features.SHARDED_TABLES,
    Use.PATCH_WHERE_DEFINED,
    _SUPPORTED_KERAS,
)
KERAS3_TRAINABLE = Entry(
    ["keras:Layer.trainable_variables", "keras:Layer.trainable_weights"],
    "A tape and an optimizer need the shards of a table, as tf-keras lists them.",
    features.SHARDED_TABLES,
)
KERAS3_TAKE_OF_SHARDS = Entry(
    ["keras.src.ops:take"],
    "Keras would join all shards of a table to look up a few rows.",
    features.SHARDED_TABLES,
)
KERAS3_ADAM_UPDATE = Entry(
    ["keras.src.optimizers.adam:Adam.update_step"],
    "Keras makes a dozen temporary copies of an embedding table to apply a sparse gradient.",
    features.SPARSE_EMBEDDINGS,
    versions=_SUPPORTED_KERAS,
)
KERAS3_UPDATE_WEIGHTS = Entry(
    ["keras.src.backend.tensorflow.optimizer:TFOptimizer._backend_update_step"],
    "Keras's Adam takes some thirty ops for each weight, where TensorFlow has one.",
    features.FUSED_ADAM,
    versions=_SUPPORTED_KERAS,
)
KERAS3_NODE_KEY = Entry(
    ["keras.src.ops.function:make_node_key"],
    "A functional model knows its nodes by the ids of objects, which differ in a copy.",
    features.MODEL_COPIES,
    Use.READ,
)
KERAS3_TRAINING_ON_OTHER_BACKENDS = Entry(
    _each("keras:Model.", "fit train_on_batch"),
    "JAX and PyTorch ignore TensorFlow's strategy in silence, and only the call shows that the "
    "program trains.",
    features.OTHER_BACKENDS,
)

# tf-keras.

TF_KERAS_INTERNALS = Entry(
    [
        *_each(
            "tf_keras.src.engine.data_adapter:",
            """DataHandler ListsOfScalarsDataAdapter TensorLikeDataAdapter select_data_adapter
            train_validation_split unpack_x_y_sample_weight""",
        ),
        "tf_keras.src.engine.training:flatten_metrics_in_order",
        *_each(
            "tf_keras.src.mixed_precision.loss_scale_optimizer:",
            "LossScaleOptimizer LossScaleOptimizerV3",
        ),
        *_each(
            "tf_keras:Model.",
            """_assert_compile_was_called _flatten_layers _maybe_load_initial_counters_from_ckpt
            _should_eval""",
        ),
    ],
    "Our loops read their input and build the model with Keras's own code, to get the same result.",
    features.KERAS_TRAINING,
    Use.READ,
)
TF_KERAS_APPLY = Entry(
    [
        *_each(
            "tf_keras:optimizers.", "Optimizer.apply_gradients legacy.Optimizer.apply_gradients"
        ),
        *_each(
            "tf_keras.src.mixed_precision.loss_scale_optimizer:",
            "LossScaleOptimizer.apply_gradients LossScaleOptimizerV3.apply_gradients",
        ),
    ],
    "In strategy.run, the update must be made once for all replicas, and tf-keras expects "
    "distributed variables for that.",
    features.KERAS_TRAINING,
)
TF_KERAS_RNN = Entry(
    ["tf_keras:layers.RNN.__init__"],
    "tf-keras refuses a stateful RNN under any strategy, though our step can split one.",
    features.KERAS_METHODS,
)
TF_KERAS_SAVED_MODEL = Entry(
    ["tf_keras.src.saving.legacy.saved_model.save:save"],
    "Several ranks may write to one path, and no option makes that write atomic.",
    features.SAVING,
)
TF_KERAS_CASTING_VARIABLE = Entry(
    ["tf_keras.src.mixed_precision.autocast_variable:create_autocast_variable"],
    "In the copy of a model with mixed precision, the variables must cast themselves again.",
    features.MODEL_COPIES,
    Use.READ,
)

# Files: downloads, temporary ones, and folders that allow no seeks or appends.

_DATASETS = "boston_housing cifar10 cifar100 fashion_mnist imdb mnist reuters"

DOWNLOADS = Entry(
    [
        "keras.src.utils.file_utils:get_file",
        "keras.src.datasets.california_housing:get_file",
        "tf_keras.src.utils.data_utils:get_file",
        *(f"{package}:utils.get_file" for package in KERAS_PACKAGES),
        *(f"{x}.src.datasets.{y}:get_file" for x in KERAS_PACKAGES for y in _DATASETS.split()),
    ],
    "Keras takes no lock on its cache. Each module that has imported the function is named.",
    features.SHARED_DOWNLOADS,
)
AUTOGRAPH_FILES = Entry(
    ["tensorflow.python.autograph.pyct.loader:tempfile"],
    "AutoGraph removes the files of converted functions only when the process exits by itself.",
    features.NO_LEFTOVERS,
)
CSV_LOG = Entry(
    [f"{package}:callbacks.CSVLogger.on_train_begin" for package in KERAS_PACKAGES],
    "CSVLogger opens its file itself, and appends to it, which some folders do not allow.",
    features.CSV_WITHOUT_APPENDS,
)
TF_KERAS_LEGACY_WEIGHTS = Entry(
    ["tf_keras.src.saving.legacy.save:save_weights"],
    "It writes either a checkpoint or an HDF5 file, and the latter needs seeks.",
    features.SAVING,
)

# Spark.

TASK_CONTEXT = Entry(
    _each("pyspark:", "TaskContext._taskContext BarrierTaskContext._taskContext"),
    "The worker is not the task's own process, and pyspark has no public way to set a context.",
    features.TASK_CONTEXT,
)
TASK_FIELDS = Entry(
    _each(
        "pyspark:TaskContext.",
        "_attemptNumber _cpus _localProperties _partitionId _resources _stageId _taskAttemptId",
    ),
    "They are copied from the task's context to the worker's.",
    features.TASK_CONTEXT,
    Use.READ,
)
FILES_CONTEXT = Entry(
    ["pyspark:SparkFiles._sc"],
    "On the driver, the application's files have a folder only while this context is running.",
    features.SPARK_FILES,
    Use.READ,
)
FILES_FOLDER = Entry(
    ["pyspark:SparkFiles._root_directory"],
    "The function should find the application's files, and only pyspark's own worker sets this.",
    features.SPARK_FILES,
)
FILES_ARE_ON_A_WORKER = Entry(
    ["pyspark:SparkFiles._is_running_on_worker"],
    "Unless this is set, pyspark asks the driver's JVM where the files are.",
    features.SPARK_FILES,
)
BROADCASTS = Entry(
    ["pyspark.broadcast:_broadcastRegistry"],
    "A pickled broadcast variable is looked up there, so the worker adds the task's.",
    features.BROADCASTS,
    Use.READ,
)
ACCUMULATORS = Entry(
    ["pyspark.accumulators:_accumulatorRegistry"],
    "It holds what the function has added to accumulators.",
    features.ACCUMULATORS,
    Use.READ,
)
ACTIVE_CONTEXT = Entry(
    ["pyspark:SparkContext._active_spark_context"],
    "It tells whether this process has a Spark application, without starting one.",
    features.EXISTING_SESSIONS,
    Use.READ,
)
SPARK_HOME = Entry(
    ["pyspark.find_spark_home:_find_spark_home"],
    "A cluster for tests links to Spark's files, wherever pyspark would look for them.",
    features.LOCAL_CLUSTERS,
    Use.READ,
)
GATEWAY = Entry(
    _each("pyspark:SparkContext.", "_gateway _jvm"),
    "pyspark must forget a JVM that has been ended, so that it starts a new one.",
    features.FRESH_SESSIONS,
)

# The standard library.

BASIC_LOGGING = Entry(
    ["logging:basicConfig"],
    "It does nothing once there is a handler, and a worker starts with the driver's handlers.",
    features.LOGGING_SET_UP,
)
CHILD_PICKLER = Entry(
    ["multiprocessing.reduction:ForkingPickler.reducer_override"],
    "Functions and classes that came by value have no name by which pickle could send them.",
    features.CHILD_PROCESSES,
    Use.ADD,
)
VARIABLE_READ = Entry(
    ["os:_Environ.__getitem__"],
    "The fork server must know which variables the import of TensorFlow reads, and Python has no "
    "audit event for that.",
    features.KEEP_WARM,
)
VARIABLES_COPIED = Entry(
    ["os:_Environ.copy"],
    "An import that copies the environment for a subprocess does not depend on all of it.",
    features.KEEP_WARM,
)
