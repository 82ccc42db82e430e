"""A package, so that its one browser closes before other tests need this thread's event loop."""
