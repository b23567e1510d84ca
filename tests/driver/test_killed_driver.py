import pytest

from tests import watching

PROGRAM = """
import sys, time
from spark_tf_runner import MirroredStrategyRunner, testing
from tests.watching import sign_in
folder, local = sys.argv[1], sys.argv[2] == "True"
if not local:
    cluster = testing.local_cluster(1)
    cluster.__enter__()
runner = MirroredStrategyRunner(1, local_mode=local, timeout=200)
runner.run(lambda: sign_in(folder) and time.sleep(900))
"""


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_killed_driver_leaves_nothing(python, tmp_path, local):
    driver = python("-c", PROGRAM, tmp_path, local, env={"TMPDIR": str(tmp_path)})
    watching.entries(tmp_path)
    driver.kill()
    watching.assert_nothing_is_left(tmp_path)
