"""Why a model cannot be opened."""


class LoadError(Exception):
    """The engine cannot start as asked. The message is one line that names the cause."""
