"""Handwritten digits with every role: chief, workers, ps, data worker and evaluator."""

import tempfile

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from spark_tf_runner import ParameterServerRunner, get_context

digits = load_digits()
x, test_x, y, test_y = train_test_split(
    digits.data.astype("float32") / 16, digits.target, random_state=0
)


def build():
    hidden = keras.layers.Dense(128, activation="relu")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])


def train(epochs):
    context = get_context()
    coordinator, strategy = context.coordinator, context.coordinator.strategy
    model, optimizer = build(), keras.optimizers.Adam(0.005)
    optimizer.build(model.trainable_variables)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    manager = tf.train.CheckpointManager(checkpoint, context.storage_path, max_to_keep=3)
    manager.restore_or_initialize()  # After a restart there is one to go on from.

    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(64)
    service = tf.data.experimental.service
    registered = service.register_dataset(context.data_service, rows).numpy().decode()

    def served():
        return service.from_dataset_id(
            service.ShardingPolicy.OFF, context.data_service, registered, rows.element_spec
        )

    def learn(images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    @tf.function
    def step(batches):
        strategy.run(learn, next(batches))

    batches = iter(coordinator.create_per_worker_dataset(served))
    for _ in range(int(checkpoint.save_counter.numpy()), epochs):
        for _ in range(len(x) // 64):
            coordinator.schedule(step, args=(batches,))
        coordinator.join()
        manager.save()


def evaluate(path):
    context, model, epoch = get_context(), build(), int(path.rpartition("-")[2])
    tf.train.Checkpoint(model=model).restore(path).expect_partial()
    accuracy = (model(test_x).numpy().argmax(axis=1) == test_y).mean()
    with tf.summary.create_file_writer(f"{context.storage_path}/logs").as_default():
        tf.summary.scalar("accuracy", accuracy, step=epoch)
    context.report(epoch=epoch, accuracy=accuracy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runner = ParameterServerRunner(
            num_workers=2,
            num_ps=1,
            num_data_workers=1,
            evaluator=evaluate,
            storage_path=folder,
            max_restarts=1,
            local_mode=True,
        )
        runner.run(train, epochs=15)
    history = runner.last_run.history
    print(f"after epoch {history['epoch'][-1]}, test accuracy: {history['accuracy'][-1]:.4f}")
