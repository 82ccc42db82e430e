"""The Triton back end. Without a GPU it runs in Triton's interpreter, for tests."""
