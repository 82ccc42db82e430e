"""The engine, its HTTP API, their hosting, and the command line."""
