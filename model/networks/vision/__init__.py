"""Vision towers, which turn an image's patches into rows for the language model."""
