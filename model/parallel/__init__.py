"""Tensor parallelism: how the ranks meet, and their collectives."""
