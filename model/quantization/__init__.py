"""Quantized weights: the formats that checkpoints have, and quantizing at load."""
