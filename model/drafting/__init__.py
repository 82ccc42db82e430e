"""Guesses at next tokens, which a step checks along with the real ones."""
