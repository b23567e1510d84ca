"""A plain TensorFlow script, which knows nothing of spark-tf-runner. Start it on two processes:

spark-tf-runner run --num-slots 2 --local examples/cnn_script.py --output /tmp/cnn
"""

import argparse

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--output", required=True)
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

strategy = tf.distribute.MultiWorkerMirroredStrategy()
digits = load_digits()
x, val_x, y, val_y = train_test_split(digits.images[..., None] / 16, digits.target, random_state=0)

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )

callbacks = []
if strategy.extended.should_checkpoint:  # True on the chief only.
    callbacks = [
        keras.callbacks.TensorBoard(f"{args.output}/logs"),
        keras.callbacks.ModelCheckpoint(f"{args.output}/epoch-{{epoch}}.keras"),
    ]
history = model.fit(
    x, y, batch_size=64, epochs=args.epochs, validation_data=(val_x, val_y), callbacks=callbacks
)
print(f"validation accuracy: {history.history['val_accuracy'][-1]:.4f}")
