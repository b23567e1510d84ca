"""Train on handwritten digits, on two workers of a Spark cluster on this machine."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from spark_tf_runner import MirroredStrategyRunner
from spark_tf_runner.testing import local_cluster


def train(images, labels):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(images, labels, batch_size=64, epochs=15)
    return model


if __name__ == "__main__":
    images, test_images, labels, test_labels = train_test_split(
        *load_digits(return_X_y=True), random_state=0
    )
    with local_cluster(workers=2):
        model = MirroredStrategyRunner(num_slots=2).run(train, images=images, labels=labels)
    _, accuracy = model.evaluate(test_images, test_labels, verbose=0)
    print(f"test accuracy: {accuracy:.4f}")
