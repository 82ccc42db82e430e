"""The engine: a Trio half, a thread half, and text in and out."""
