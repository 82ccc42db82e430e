"""Why a model cannot be opened."""


class LoadError(Exception):
    """The engine cannot start as asked. The message is one line that names the cause."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def unsupported(setting: str, value: object) -> LoadError:
    return LoadError(f"{setting} {value!r:.80} in config.json is not supported")
