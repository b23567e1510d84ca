"""Train a CNN on all of Fashion-MNIST (Zalando Research, MIT licence) on two Spark workers."""

import argparse
import gzip
from pathlib import Path

import numpy as np

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


def load():
    """The training set and the test set, each as images and labels."""
    if not DEBIAN.is_dir():
        import tensorflow as tf

        return tf.keras.datasets.fashion_mnist.load_data()

    def read(name, header):
        return np.frombuffer(gzip.decompress((DEBIAN / name).read_bytes()), np.uint8, offset=header)

    return [
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
            read(f"{part}-labels-idx1-ubyte.gz", 8),
        )
        for part in ("train", "t10k")
    ]


def build():
    import tensorflow as tf

    keras = tf.keras
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(images, labels, epochs):
    model = build()
    model.fit(images, labels, batch_size=128, epochs=epochs, verbose=2)
    return model


def main():
    import keras

    from spark_tf_runner import MirroredStrategyRunner
    from spark_tf_runner.testing import local_cluster

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", default="fashion_mnist.keras")
    parser.add_argument("--compare", action="store_true", help="also train in one plain process")
    args = parser.parse_args()
    (images, labels), test = load()
    with local_cluster(workers=2):
        runner = MirroredStrategyRunner(num_slots=2)
        runner.run(train, images=images, labels=labels, epochs=args.epochs).save(args.output)
    print(
        f"test accuracy: {keras.models.load_model(args.output).evaluate(*test, verbose=0)[1]:.4f}"
    )
    if args.compare:
        print(
            f"one process: {train(images, labels, args.epochs).evaluate(*test, verbose=0)[1]:.4f}"
        )


if __name__ == "__main__":
    main()
