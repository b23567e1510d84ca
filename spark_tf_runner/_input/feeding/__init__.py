"""Feeds, which hand each replica its piece of every global batch.

Rows that can be read in any order take the feed in `feeds.py`, and a rank's own stream that in
`per_rank_feed.py`. A stream that is the same on all ranks is read by rank 0, in
`scattered_feed.py`, and `dealers.py` hands the work on its batches to all ranks.
"""
