"""What the engine and the text code both use: public values, errors, and bounded work."""
