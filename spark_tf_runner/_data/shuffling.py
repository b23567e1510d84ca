"""The order of a shuffled pass, and how the ranks share each of its batches.

The order is a permutation of all rows by their places in the DataFrame. So it depends neither on
the number of ranks nor on the partitions. By chance, a rank then holds more or less than its part
of a batch. It hands what is too much to those that have too little.
"""

from __future__ import annotations

import numpy as np

from spark_tf_runner._data.conversion.values import Integers


def receivers(holders: Integers, batch_size: int, ranks: int) -> Integers:
    """Return the rank that works on each row, given the rank that holds it.

    The rows are whole batches, of which the last may be short. The parts of a batch are those of
    `_slots.spread`, and a row stays with its holder wherever that has room.
    """
    batch_of_row = np.arange(len(holders)) // batch_size
    sizes = np.bincount(batch_of_row)[:, None]
    wanted = (sizes // ranks + (np.arange(ranks) < sizes % ranks)).ravel()
    # A part is one rank's rows of one batch.
    parts = batch_of_row * ranks + holders
    held, by_part = np.bincount(parts, minlength=len(wanted)), np.argsort(parts, kind="stable")
    place_in_part = np.arange(len(parts)) - np.repeat(np.cumsum(held) - held, held)
    surplus = by_part[place_in_part >= np.repeat(wanted, held)]
    parts[surplus] = np.repeat(np.arange(len(wanted)), np.maximum(wanted - held, 0))
    return parts % ranks
