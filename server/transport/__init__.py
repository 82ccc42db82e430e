"""Hosting on Hypercorn, and all repairs to it."""
