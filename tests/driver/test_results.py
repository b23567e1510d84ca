"""The shared cluster's spark.driver.maxResultSize is 32 MiB."""

import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner, get_context
from spark_tf_runner._driver.attempt import Attempt
from tests import watching

SIZE = 40 << 20


def test_without_a_live_channel_a_large_result_takes_storage_and_logs_come_at_the_end(
    spark, no_live_channel, tmp_path, capsys
):
    def train():
        sys.stdout.buffer.write(b"not \xff UTF-8\n")
        get_context().report(score=0.5)
        return bytes(SIZE)

    runner = MirroredStrategyRunner(1, storage_path=tmp_path)
    assert runner.run(train) == bytes(SIZE)
    assert runner.last_run.history == {"score": [0.5]}
    assert "[rank 0] not \ufffd UTF-8" in capsys.readouterr().out
    assert not os.listdir(tmp_path)


def test_with_no_way_back_the_error_says_where_the_result_is(spark, no_live_channel):
    with pytest.raises(ConfigError, match="maxResultSize") as caught:
        MirroredStrategyRunner(1).run(lambda: bytes(SIZE))
    kept = Path(re.search(r" in (\S+); open it", str(caught.value))[1])
    assert pickle.loads(kept.read_bytes()) == bytes(SIZE)
    shutil.rmtree(kept.parent)


@pytest.mark.slow
def test_a_gigabyte_of_output_is_not_kept(spark):
    def shout():
        import psutil

        supervisor = psutil.Process().parent()
        before, line = supervisor.memory_info().rss, b"x" * 65535 + b"\n"
        for _ in range(1 << 14):
            os.write(1, line)
        print("the end")
        return supervisor.memory_info().rss - before

    runner = MirroredStrategyRunner(1, logs="none")
    assert runner.run(shout) < 50 << 20
    assert runner.last_run.logs(0).endswith("x\nthe end\n")
    assert len(runner.last_run.logs(0)) < 1 << 19


def test_training_goes_on_when_the_live_channel_drops(spark, monkeypatch, tmp_path):
    def hang_up(attempt, channel):
        for message in channel:
            if message.kind == "lines":
                channel.close()
                (tmp_path / "dropped").touch()

    def train():
        print("before")
        watching.wait_until((tmp_path / "dropped").exists)
        print("after")
        return bytes(SIZE // 4)

    monkeypatch.setattr(Attempt, "_serve", hang_up)
    runner = MirroredStrategyRunner(1)
    assert runner.run(train) == bytes(SIZE // 4)
    assert runner.last_run.logs(0) == "before\nafter\n"
