"""Choosing the feed for what was passed to `fit` or `evaluate`.

`rule.py` decides whose rows count, from what `dataset_checks.py` and `stream_checks.py` measure.
`selection.py` then opens a feed. For a stream that counts once, `dataset_sharing.py` and
`indexed_sharing.py` find the costly work that the other ranks can take over from rank 0.
"""
