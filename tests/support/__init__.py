"""Fakes, checkpoints and clients that the tests share."""
