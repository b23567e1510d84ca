"""What a pickled result calls on the driver. Kept results name it, so it must stay here."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def rebuild_keras_object(
    package: str, custom: dict[str, Any], load: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    with importlib.import_module(package).utils.custom_object_scope(custom):
        return load(*arguments)
