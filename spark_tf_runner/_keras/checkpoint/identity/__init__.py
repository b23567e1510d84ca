"""Describing a program and its data, in order to tell whether a stored state is of them.

`references` finds what the user's objects lead to, and the `*_facts` modules describe that.
"""
