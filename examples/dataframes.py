"""From Parquet through a Spark ML pipeline to a trained model, and back to a scored DataFrame.

The data is the Wisconsin diagnostic breast cancer set (UCI, CC BY 4.0) that scikit-learn ships.
"""

import tempfile

import keras
from pyspark.ml import Pipeline
from pyspark.ml.feature import StandardScaler, VectorAssembler
from sklearn.datasets import load_breast_cancer

from spark_tf_runner import MirroredStrategyRunner, predict
from spark_tf_runner.testing import local_cluster


def train(rows, validation):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(16, activation="relu"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
    model = keras.Sequential([keras.Input((30,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    model.fit(
        rows.to_tf("features", "target", batch_size=32, shuffle=True),
        validation_data=validation.to_tf("features", "target", batch_size=256),
        callbacks=[keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
        epochs=20,
    )
    return model


def main(spark, folder):
    load_breast_cancer(as_frame=True).frame.to_parquet(f"{folder}/tumours.parquet")
    table = spark.read.parquet(f"{folder}/tumours.parquet")
    rows, validation, test = table.randomSplit([0.6, 0.2, 0.2], seed=0)
    stages = [
        VectorAssembler(inputCols=table.drop("target").columns, outputCol="raw"),
        StandardScaler(inputCol="raw", outputCol="features", withMean=True),
    ]
    prepare = Pipeline(stages=stages).fit(rows).transform

    runner = MirroredStrategyRunner(num_slots=2)
    model = runner.run(train, rows=prepare(rows), validation=prepare(validation))

    scored = predict(model, prepare(test), features="features")
    accuracy = scored.selectExpr("avg(int(round(prediction) = target))").first()[0]
    print(f"test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    with local_cluster(workers=2) as spark, tempfile.TemporaryDirectory() as folder:
        main(spark, folder)
