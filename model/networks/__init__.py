"""What a model computes: its architecture, its parameters and its forward pass."""
