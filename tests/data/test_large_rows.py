"""Rows that are large or many: memory stays bounded, progress shows, and a full disk is named."""

import resource
import signal
import time

import numpy as np
import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner, Shard
from spark_tf_runner._data.transfer import large_rows
from spark_tf_runner._driver.reporting import console
from spark_tf_runner._protocol import events
from tests.keras import small_models


def count_bytes(rows):
    import pyarrow.compute as pc

    table = rows.to_arrow()
    return table["id"].to_pylist(), pc.sum(pc.binary_length(table["text"])).as_py()


@pytest.mark.sweep  # It matters on Spark 3, which does not limit the bytes of a batch.
@pytest.mark.matrix
@pytest.mark.parametrize("local", [True, False], ids=["local mode", "on Spark"])
def test_a_partition_larger_than_an_executors_memory_arrives_in_order(spark, local):
    setting = spark.conf.get(large_rows.SETTING)
    rows = spark.range(0, 600, 1, 1).selectExpr("id", "repeat(string(id % 10), 2000000) AS text")
    slots = 1 if local else 2
    found = MirroredStrategyRunner(slots, local_mode=local).run(count_bytes, rows=rows)
    assert found == (list(range(0, 600, slots)), 1_200_000_000 // slots)
    assert spark.conf.get(large_rows.SETTING) == setting


@pytest.mark.parametrize("local", [True, False], ids=["local mode", "on Spark"])
@pytest.mark.slow
def test_a_long_preparation_shows_its_rows(spark, local, monkeypatch, capsys):
    monkeypatch.setattr(console, "_PLAIN_ROWS_INTERVAL", 0)
    monkeypatch.setattr(events, "_ROW_PROGRESS_SECONDS", 0)

    def convert(rows):
        from spark_tf_runner._protocol import events

        events._ROW_PROGRESS_SECONDS = 0
        rows.to_tf("id", batch_size=8)

    MirroredStrategyRunner(2, local_mode=local).run(convert, rows=spark.range(0, 50_000, 1, 2))
    shown = capsys.readouterr().err
    assert "preparing data: 50,000 of 50,000 rows converted" in shown
    assert not local or "preparing data: 50,000 rows received" in shown


@pytest.mark.parametrize("chained", [False, True])
def test_a_row_that_map_row_cannot_handle_is_named_with_its_column(chained):
    import pandas as pd

    def train(rows):
        tf, keras = small_models.load()

        def decode(content):
            return tf.reshape(tf.cast(tf.io.decode_jpeg(content, 1), "float32"), [4])

        data = rows.to_tf("content", "y", batch_size=8, map_row=decode, shuffle=not chained)
        slow = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: time.sleep(0.1)
        )
        data = data.prefetch(50) if chained else data  # It reads far beyond the bad row.
        small_models.dense().fit(data, verbose=0, callbacks=[slow])

    whole = small_models.load()[0].io.encode_jpeg(np.zeros((2, 2, 1), "uint8")).numpy()
    contents = [whole[:99] if at == 37 else whole for at in range(90)]
    frame = pd.DataFrame({"path": [f"{at}.jpg" for at in range(90)], "content": contents, "y": 0.0})
    with pytest.raises(
        ConfigError, match=r"on 'content' in row 37 of rows.*\(path='37.jpg'\)"
    ) as got:
        MirroredStrategyRunner(2, local_mode=True).run(train, rows=Shard.from_pandas(frame))
    assert len(str(got.value).splitlines()) == 2


def allow_files_of(size):
    """Writing more then fails as it does on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_fills_in_to_tf_is_named_and_the_result_takes_another_way():
    import pandas as pd

    def work(rows):
        allow_files_of(1000)
        with pytest.raises(ConfigError, match=r"do not fit in /\S+ on .* spark\.local\.dir"):
            rows.to_tf("a", batch_size=8)
        return np.arange(2_000_000)

    rows = Shard.from_pandas(pd.DataFrame({"a": np.arange(5000)}))
    result = MirroredStrategyRunner(2, local_mode=True).run(work, rows=rows)
    np.testing.assert_equal(result, np.arange(2_000_000))
