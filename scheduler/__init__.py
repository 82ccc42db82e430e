"""Sequences, KV blocks, the prefix cache and batching. No torch, trio, threads or clock."""
