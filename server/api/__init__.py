"""The Quart app."""
