"""Runs a model through transformers' own module, with our attention and matmuls inside it."""
