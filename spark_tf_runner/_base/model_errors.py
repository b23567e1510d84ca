"""Wording the errors of a model that cannot take its input."""

import re

from spark_tf_runner.errors import ConfigError

# What a model raises as it is traced for an input that it cannot take.
REFUSALS = (AttributeError, NotImplementedError, TypeError, ValueError)


def gist_of(error: Exception) -> str:
    """Return the part of an error from a model that says what went wrong, without its stack."""
    text = re.sub(r"\x1b\[\d+m|^\s*(File |Detected at|\[\[).*$", "", str(error), flags=re.M)
    return f"{type(error).__name__}: {' '.join(text.split()):.400}"


def unpadded_input(error: Exception) -> ConfigError:
    return ConfigError(
        "The lists among the features differ in length, so they arrive as a RaggedTensor, and the "
        "model failed on that. Pass pad=True to pad them to the longest of each batch, or pad=N to "
        f"pad or cut them to N.\n{gist_of(error)}"
    )
