"""Finding a model's files, and reading them into parameters."""
