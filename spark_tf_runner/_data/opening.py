"""Making the shards that the user's function gets, of spooled rows or of a table in memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from spark_tf_runner._data import fit_arguments, held_tables
from spark_tf_runner._data.conversion.column_stats import ColumnStats
from spark_tf_runner._data.held_rows import HeldRows
from spark_tf_runner._data.shard import Shard
from spark_tf_runner._data.transfer import spool
from spark_tf_runner._input.rows import shard_reads
from spark_tf_runner._patches import Patches
from spark_tf_runner._peers.group import PeerGroup
from spark_tf_runner._protocol.row_summary import RowSummary
from spark_tf_runner.errors import ConfigError


def open_shards(
    folder: Path,
    summaries: Sequence[Mapping[str, RowSummary]],
    kwargs: Mapping[str, object],
    peers: PeerGroup,
    patches: Patches,
) -> dict[str, Shard]:
    """Return this rank's shards by keyword. All ranks that hold rows must call it.

    `summaries` has what `spool.write` returned on each of them. The shards among `kwargs` came from
    pandas, and are dealt to the ranks here.
    """
    held = [
        HeldRows(
            name,
            spool.schema(folder, index),
            functools.partial(spool.read, folder, index),
            ColumnStats.merged(each[name] for each in summaries),
            folder,
            peers,
        )
        for index, name in enumerate(summaries[peers.rank])
    ]
    for name, value in kwargs.items():
        if isinstance(value, Shard) and peers.size > 1:
            held.append(held_tables.hold(name, value.to_arrow(), folder.parent, peers))
    for each in held:
        if not each.stats.rows:
            raise ConfigError(
                f"The DataFrame passed as {each.name}= has no rows. "
                "Check its source and its filters."
            )
    if held:
        fit_arguments.install(patches)
    if held and peers.size > 1:
        from spark_tf_runner._data import chaining

        chaining.install(patches)
        shard_reads.has_shards = True
        peers.all_gather(None, "opening the shards")  # After this, any rank can ask for rows.
    return {each.name: Shard(each, each.layout) for each in held}
