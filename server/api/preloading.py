"""Reads at the start what a request would read on first use, when no descriptor may be left."""

import codecs
import importlib

from triolet.server.api.openapi import describe
from triolet.server.engine.core import EngineCore
from triolet.server.page.files import page_files

# For a Host header, one that is not ASCII, and the strings in a chat template.
_CODECS = ("idna", "punycode", "unicode-escape")
# For a chat template that raises, and for the traceback of a fault.
_MODULES = ("jinja2.debug", "ast", "unicodedata")


def preload(core: EngineCore) -> None:
    for name in _CODECS:
        codecs.lookup(name)
    for name in _MODULES:
        importlib.import_module(name)
    page_files()
    describe()
    if core.encoder.backend is not None:
        # Its first call sizes a pool of threads from the container's limits.
        core.encoder.tokenize("a", core.capacity.max_model_len)
