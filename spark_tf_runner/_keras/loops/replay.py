"""Bringing the inputs of a `fit` that resumes to where its saved state has left them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

from spark_tf_runner._base.activity import Activity
from spark_tf_runner._input.feeding.feeds import Batch, Feed, RowsFeed
from spark_tf_runner._input.pipelines.replay import Replay


def drain(items: Iterable[object], activity: Activity) -> None:
    """A slow input must not count as a stall while it is read again."""
    for _ in items:
        activity.beat()


def finished_epochs(
    feed: Feed,
    opened: Iterator[Batch],
    validation: Feed | None,
    epochs: range,
    validates: Callable[[int], bool],
    activity: Activity,
    *,
    seeks: bool,
    rereads: Callable[[Feed], bool],
) -> tuple[bool, bool]:
    """Move past these epochs, of which the first is `opened`. With `seeks`, the feed needs none.

    Returns, for the feed and the validation, whether all batches have been added to its log.
    """

    def needed_by(each: Feed) -> Replay:
        return max(each.replay(), Replay.READ if rereads(each) else Replay.NOTHING)

    def one_pass(each: Feed, needed: Replay) -> Iterator[object]:
        return each.epoch() if each.log is not None and needed is Replay.READ else each.skip()

    of_feed = Replay.NOTHING if seeks else needed_by(feed)
    is_stream = validation is not None and not isinstance(validation, RowsFeed)
    of_validation = needed_by(validation) if validation and is_stream else Replay.NOTHING
    if not of_feed:
        feed.rewind()
    for epoch in epochs if of_feed or of_validation else ():
        if of_feed:
            drain(opened if epoch == epochs.start else one_pass(feed, of_feed), activity)
        if validation is not None and of_validation and validates(epoch):
            drain(one_pass(validation, of_validation), activity)
            validation.rewind()
    return of_feed is Replay.READ, of_validation is Replay.READ


def peeked(batches: Iterator[Batch]) -> tuple[Batch | None, Iterator[Batch]]:
    """The next batch, and all the batches from it on."""
    first = next(batches, None)
    return first, batches if first is None else itertools.chain([first], batches)
