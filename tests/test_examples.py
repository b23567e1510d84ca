"""Each example, started as a user would start it."""

import os
import re

import pytest

pytestmark = pytest.mark.usefixtures("no_spark")


@pytest.fixture
def examples(pytestconfig):
    return pytestconfig.rootpath / "examples"


def accuracy_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return float(re.search(r"accuracy: ([\d.]+)", output)[1]), output


def test_digits(python, examples):
    assert accuracy_of(python(examples / "digits.py"))[0] >= 0.95


@pytest.mark.slow
def test_dataframes(python, examples):
    assert accuracy_of(python(examples / "dataframes.py"))[0] >= 0.94


@pytest.mark.slow
def test_parameter_server(python, examples):
    accuracy, output = accuracy_of(python(examples / "parameter_server.py"))
    assert accuracy >= 0.93
    assert "after epoch 15," in output


@pytest.mark.slow
def test_cnn_script(python, examples, tmp_path):
    command = ["-m", "spark_tf_runner", "run", "--num-slots", 2, "--local"]
    process = python(*command, examples / "cnn_script.py", "--output", "out", "--epochs", 4)
    assert accuracy_of(process)[0] >= 0.95
    assert sorted(os.listdir(tmp_path / "out")) == [*(f"epoch-{n}.keras" for n in "1234"), "logs"]
    assert len(list(tmp_path.glob("out/logs/*/events*"))) == 2  # Training and validation.


@pytest.mark.slow
def test_fashion_mnist(python, examples):
    if not os.path.isdir("/usr/share/datasets/fashion-mnist"):
        pytest.skip("Needs Debian's dataset-fashion-mnist")
    accuracy, output = accuracy_of(python(examples / "fashion_mnist.py", "--compare"))
    print(output)
    assert accuracy >= 0.88
    assert abs(accuracy - float(re.search(r"one process: ([\d.]+)", output)[1])) <= 0.01


@pytest.mark.slow
def test_notebook_in_a_real_kernel(examples, pytestconfig, monkeypatch, tmp_path):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    notebook = nbformat.read(examples / "notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    _, _, run, summary, plot, scored, _ = (
        c.outputs for c in notebook.cells if c.cell_type == "code"
    )
    assert "epoch 8/8" in "".join(output.get("text", "") for output in run)
    assert [output.output_type for output in run].count("display_data") == 1
    assert "<polyline" in summary[0].data["text/html"]
    assert ["image/png" in output.data for output in plot if "data" in output] == [True]
    assert float(re.search(r"accuracy: ([\d.]+)", "".join(o.text for o in scored))[1]) >= 0.93
