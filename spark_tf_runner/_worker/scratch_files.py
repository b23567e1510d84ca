"""Keeping AutoGraph's files in the worker's own folder, which is removed even after a kill."""

from __future__ import annotations

import functools
import tempfile
import types

from spark_tf_runner._patches import Patches, registry
from spark_tf_runner._protocol.workspace import WorkspaceFiles


def install(files: WorkspaceFiles, patches: Patches) -> None:
    # TMPDIR stays as it is, since the user's own temporary files may be meant to outlast the run.
    in_folder = functools.partial(tempfile.NamedTemporaryFile, dir=files.root)
    patches.set(registry.AUTOGRAPH_FILES, types.SimpleNamespace(NamedTemporaryFile=in_folder))
