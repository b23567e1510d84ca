import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from spark_tf_runner import ConfigError, MirroredStrategyRunner, TrainingError, get_context
from spark_tf_runner._base import storage_urls
from spark_tf_runner._storage import claims, opening, snapshot
from spark_tf_runner._storage.file_systems import ArrowFileSystem, TensorFlowFileSystem
from spark_tf_runner._storage.run_storage import RunStorage, require_tensorflow_opens
from spark_tf_runner._storage.streams import StorageError
from tests.keras import small_models
from tests.keras.reference import assert_equal
from tests.storage import training


def keep(storage, epoch):
    with storage.write("fit.zip") as file:
        snapshot.write(file, "run", {"epoch": epoch, "weights": np.arange(3.0)})


def kept_epoch(storage):
    with storage.read("fit.zip") as file:
        state = snapshot.read(file, "run")
    np.testing.assert_equal(state["weights"], [0, 1, 2])
    return state["epoch"]


@pytest.fixture
def without_renames(monkeypatch):
    monkeypatch.setattr(ArrowFileSystem, "replace", lambda *_: False)


@pytest.mark.fast
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_write_that_fails_leaves_the_earlier_state(tmp_path, scheme):
    storage = RunStorage(f"{scheme}{tmp_path}/a b%20c", "run")
    keep(storage, 2)
    with pytest.raises(OSError, match="full"), storage.write("fit.zip") as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "full")
    assert kept_epoch(storage) == 2
    assert os.listdir(tmp_path / "a b%20c" / "spark-tf-runner-run") == ["fit.zip"]


@pytest.mark.fast
def test_without_renames_a_kill_at_any_step_leaves_a_whole_state(
    tmp_path, without_renames, monkeypatch
):
    live, moments = tmp_path / "live", []

    def noting_the_folder(operation):
        def noted(*arguments):
            result = operation(*arguments)
            moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            return result

        return noted

    storage = RunStorage(str(live), "run")
    keep(storage, 8)
    with monkeypatch.context() as patch:
        for name in ("create", "remove"):
            patch.setattr(ArrowFileSystem, name, noting_the_folder(getattr(ArrowFileSystem, name)))
        for epoch in (9, 10):
            keep(storage, epoch)
    after_kills = [RunStorage(str(each), "run") for each in moments]
    found = [epoch for epoch, _ in itertools.groupby(map(kept_epoch, after_kills))]
    assert found == [8, 9, 10]
    for each in after_kills:
        keep(each, 11)
        assert (kept_epoch(each), len(os.listdir(each.folder))) == (11, 2)


@pytest.mark.fast
def test_state_that_an_earlier_release_kept_is_found(tmp_path, without_renames):
    storage = RunStorage(str(tmp_path), "run")
    os.mkdir(storage.folder)
    shutil.copy(Path(__file__).with_name("format-1.zip"), f"{storage.folder}/fit.zip")
    with storage.read("fit.zip") as file:
        assert snapshot.read(file, "run")["epoch"] == 2
    keep(storage, 3)
    assert kept_epoch(storage) == 3


@pytest.mark.fast
@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_stored_file_that_is_cut_short_counts_as_damaged(tmp_path, length):
    storage = RunStorage(str(tmp_path), "run")
    keep(storage, 2)
    os.truncate(f"{storage.folder}/fit.zip", length)
    with pytest.raises(snapshot.UnusableError, match="damaged"):
        kept_epoch(storage)


@pytest.mark.fast
def test_a_file_that_cannot_be_read_does_not_count_as_damaged(tmp_path, monkeypatch):
    storage = RunStorage(str(tmp_path), "run")
    keep(storage, 2)
    monkeypatch.setattr(ArrowFileSystem, "open", lambda _, path: open(path, "ab"))  # noqa: SIM115
    with pytest.raises(StorageError):
        kept_epoch(storage)


@pytest.mark.fast
def test_a_worker_that_does_not_see_the_drivers_folder_says_so(tmp_path):
    claim = claims.Claim(RunStorage(str(tmp_path / "driver"), "run"), "token")
    with pytest.raises(ConfigError, match="Rank 1 does not see the driver's files"):
        claims.verify(RunStorage(str(tmp_path / "worker"), "run"), "token", 1)
    claim.release(keep_state=False)


@pytest.mark.fast
def test_a_file_system_that_never_answers_is_given_up(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(opening, "with_arrow", lambda url: over.wait(30))
    monkeypatch.setattr(opening, "ANSWER_SECONDS", 0.05)
    with pytest.raises(ConfigError, match=r"no answer in 0.05 s\. .* HADOOP_HOME"):
        claims.Claim(RunStorage("hdfs://127.0.0.1:1/runs?user=me", "run"), "token")
    over.set()


@pytest.mark.matrix
class TestWithTensorFlow:
    def test_a_scheme_that_only_tensorflow_knows_keeps_resume_state(self):
        tf, _ = small_models.load()
        runner = MirroredStrategyRunner(1, local_mode=True, name="a", storage_path="ram://a")
        with pytest.raises(TrainingError, match="meant to fail"):
            runner.run(training.fit, fails_after=2)
        state, epochs = runner.run(training.fit)
        assert epochs == [2, 3]
        assert_equal(state, training.fit()[0])
        assert tf.io.gfile.listdir("ram://a") == []

    def test_a_csv_log_at_a_url_has_each_epoch_once_after_a_restart(self, tmp_path):
        if small_models.load()[1].__version__.startswith("3.12."):
            pytest.skip("This Keras's own CSVLogger fails at a URL, as it closes the file")

        def train():
            _, keras = small_models.load()
            log = keras.callbacks.CSVLogger(f"file://{tmp_path}/log.csv")
            training.fit([log], fails_after=2)

        MirroredStrategyRunner(1, local_mode=True, max_restarts=1, storage_path=tmp_path).run(train)
        assert training.logged(tmp_path / "log.csv")["epoch"] == [0, 1, 2, 3]

    def test_state_that_cannot_be_read_fails_the_attempt_and_is_kept(self, tmp_path, monkeypatch):
        def refuse(files, path):
            raise OSError("Connection reset")

        def train():
            with monkeypatch.context() as patch:
                if get_context().attempt == 1:
                    patch.setattr(ArrowFileSystem, "open", refuse)
                return training.fit(fails_after=2)[1]

        runner = MirroredStrategyRunner(1, local_mode=True, max_restarts=2, storage_path=tmp_path)
        assert runner.run(train) == [2, 3]
        assert "cannot read its resume state" in runner.last_run.warnings[-1]

    def test_tensorflow_takes_over_where_pyarrow_fails(self, monkeypatch):
        def lacks_it(url):
            raise ValueError("Got GCS URI but Arrow compiled without GCS support")

        monkeypatch.setattr(opening, "with_arrow", lacks_it)
        monkeypatch.setattr(TensorFlowFileSystem, "knows", lambda *_: True)
        monkeypatch.setattr(TensorFlowFileSystem, "exists", lambda *_: True)
        files, path = opening.open_root("gs://bucket/runs")
        assert (type(files), path) == (TensorFlowFileSystem, "gs://bucket/runs")

    def test_a_loaded_plugin_comes_before_pyarrow(self, monkeypatch):
        small_models.load()
        tried = []
        monkeypatch.setitem(storage_urls.ARROW_SCHEMES, "ram", "ram")
        monkeypatch.setattr(opening, "with_arrow", tried.append)
        assert (opening.open_root("ram://runs").path, tried) == ("ram://runs", [])

    def test_an_unknown_scheme_is_refused_with_the_known_ones(self):
        runner = MirroredStrategyRunner(1, local_mode=True, storage_path="nosuch://s3cret@host/a")
        with pytest.raises(ConfigError, match=r"opens the nosuch:// .* Use s3://") as caught:
            runner.run(lambda: 1)
        assert "s3cret" not in str(caught.value)

    def test_what_needs_tensorflows_own_checkpoints_is_refused_in_s3(self):
        require_tensorflow_opens("ram://runs", "The evaluator")
        with pytest.raises(ConfigError, match="TensorFlow cannot open 's3://bucket/runs'"):
            RunStorage("s3://bucket/runs", "run").path("fit-0")
