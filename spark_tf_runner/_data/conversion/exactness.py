"""Refusing a conversion that would change a column's values by more than ordinary rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from spark_tf_runner._base.array_types import Array
from spark_tf_runner._data.conversion import columns
from spark_tf_runner._data.conversion.columns import Column
from spark_tf_runner.errors import ConfigError

# Three rows, with a number for each place of a vector or just one: the least finite value, the
# greatest, and the most by which float32 changes a value.
Spreads: TypeAlias = NDArray[np.float64]

MOST_LOST = 0.01  # The share of a column's range that rounding may take.
_NOISE = 256  # Doubles that are so few steps apart are one value, which was computed in two ways.
_SHIFT = (
    "Subtract an origin or rescale it in Spark, use keras.config.set_floatx('float64'), or cast it "
    "to float if that loss is meant."
)


def spreads_of(given: Array) -> Spreads:
    """Measure doubles: a matrix by its columns, and anything else as one column."""
    matrix = np.asarray(given, np.float64)
    matrix = matrix if matrix.ndim == 2 else matrix.reshape(-1, 1)
    low, high = matrix.min(0, initial=np.inf), matrix.max(0, initial=-np.inf)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        finite = np.isfinite(matrix)
        low = matrix.min(0, initial=np.inf, where=finite)
        high = matrix.max(0, initial=-np.inf, where=finite)
    errors = np.zeros_like(low)
    with np.errstate(all="ignore"):
        at_most = np.spacing(np.maximum(abs(low), abs(high)).astype(np.float32)) / np.float64(2)
        # More rows only widen the range, so an error that is small beside this one never matters.
        if (unsure := (low <= high) & ~(at_most <= MOST_LOST * (high - low))).any():
            part = matrix[:, unsure]
            changes = abs(part.astype(np.float32) - part)
            errors[unsure] = changes.max(0, initial=0, where=np.isfinite(part))
    return np.stack([low, high, errors])


def joined(one: Spreads, other: Spreads) -> Spreads:
    both = [one, other]
    if one.shape != other.shape:  # The vectors differ in size.
        both = [np.array([[x[0].min()], [x[1].max()], [x[2].max()]]) for x in both]
    return np.concatenate([np.min(both, 0)[:1], np.max(both, 0)[1:]])


def _refusal(column: Column, what_it_holds: str, cure: str) -> ConfigError:
    return ConfigError(f"The column {column.name!r} holds {what_it_holds}. {cure}")


def require_room(
    column: Column, dtype: np.dtype[np.generic], whole: Sequence[int] | None, real: Spreads | None
) -> None:
    """Raise if a value would overflow or wrap round, or a whole number would become another."""
    if whole and dtype.kind in "iu":
        low, high = (each // 10 ** getattr(column.type, "scale", 0) for each in whole)
        _require_integers(column, dtype, low, high)
    elif whole and dtype.kind == "f" and columns.is_whole(column.type):
        if abs(largest := max(whole, key=abs)) > 2 ** (np.finfo(dtype.name).nmant + 1):
            raise _refusal(
                column,
                f"whole numbers up to {largest:,}, which {dtype} cannot all tell apart",
                "If they are ids, give them an input of their own with an integer type, as in "
                "features={'id': ..., 'rest': [...]}. If they are amounts, cast them to double.",
            )
    elif real is not None and (real[0] <= real[1]).any():
        least, greatest = float(real[0].min()), float(real[1].max())
        most = max(least, greatest, key=abs)
        if dtype.kind in "iu":
            _require_integers(column, dtype, int(least), int(greatest))
        elif dtype.kind == "f" and abs(most) > float(np.finfo(dtype.name).max):
            raise _refusal(column, f"{most:g}, which is too large for {dtype}", _SHIFT)


def _require_integers(column: Column, dtype: np.dtype[np.generic], low: int, high: int) -> None:
    limits = np.iinfo(dtype.name)
    if low < limits.min or high > limits.max:
        wider = "Give the model's input the type int64" if dtype.itemsize < 8 else ""
        raise _refusal(
            column,
            f"{max(low, high, key=abs):,}, which does not fit in {dtype}",
            f"{wider or 'Cast it to string if these are ids'}, or number them anew in Spark.",
        )


def require_spread(
    column: Column,
    dtype: np.dtype[np.generic],
    whole: Sequence[int] | None,
    real: Spreads | None,
    *,
    most_lost: float = MOST_LOST,
    least_error: float = 0,
) -> None:
    """Raise if rounding would take more than this share of the range, and more than so much."""
    if dtype.kind != "f":
        return
    if whole and not columns.is_whole(column.type):
        unit = 10 ** getattr(column.type, "scale", 0)
        low, high, span = whole[0] / unit, whole[1] / unit, (whole[1] - whole[0]) / unit
        error = float(np.spacing(np.array(max(abs(low), abs(high)), dtype.name))) / 2
        found = [("", low, high)] * (span > 0 and error > max(most_lost * span, least_error))
    elif real is not None and dtype == np.float32:
        lows, highs, errors = real
        with np.errstate(invalid="ignore"):
            spans, are_whole = highs - lows, (lows % 1 == 0) & (highs % 1 == 0)
            noise = _NOISE * np.spacing(np.maximum(abs(lows), abs(highs))) * ~are_whole
            is_lost = (spans > noise) & (errors > np.maximum(most_lost * spans, least_error))
        places = [f"at place {at} " * (len(lows) > 1) for at in range(len(lows))]
        found = [(places[at], lows[at], highs[at]) for at in np.flatnonzero(is_lost)]
    else:
        return
    for place, low, high in found:
        held = f"{place}values from {low:.15g} to {high:.15g}, too close together for {dtype}"
        raise _refusal(column, held, _SHIFT)
