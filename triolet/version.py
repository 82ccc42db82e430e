"""The version of the installed package."""

from functools import cache
from importlib import metadata


@cache
def installed_version() -> str:
    try:
        return metadata.version("triolet")
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        return "unknown"
