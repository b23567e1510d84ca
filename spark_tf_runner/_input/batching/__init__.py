"""Batches in memory: describing, cutting and hashing them."""
