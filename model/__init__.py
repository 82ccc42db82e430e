"""Everything about a model, from its files to a step's sampled tokens."""
