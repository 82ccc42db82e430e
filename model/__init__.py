"""Configs, weight loading, the transformer, sampling and the runner."""
