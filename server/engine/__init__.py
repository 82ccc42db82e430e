"""The engine: a Trio half that owns requests, and a thread half that owns sequences."""
