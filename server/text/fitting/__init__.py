"""Fits a conversation to a chat template that would refuse it, or leave part of it out."""
