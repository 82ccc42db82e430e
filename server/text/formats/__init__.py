"""Learns from a chat template how its model writes calls and reasoning, and reads them back."""
