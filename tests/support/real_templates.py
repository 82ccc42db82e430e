"""Real models' chat templates, which are kept outside the project.

`make install` fetches those that come with trl. TRIOLET_TEMPLATES may name more folders of
.jinja files, such as llama.cpp's models/templates.
"""

import os
import re
import sys
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from tests.support.tokenizer import byte_tokenizer

_FOLDERS = [
    Path(sys.prefix, "templates", "trl", "chat_templates"),
    *map(Path, filter(None, os.environ.get("TRIOLET_TEMPLATES", "").split(os.pathsep))),
]
# What real tokenizers have as one token: <|im_end|>, <tool_call>, [TOOL_CALLS] and their like.
_MARKER = re.compile(r"<[|\uff5c][^<>\s]{1,40}>|</?[a-z_:]{3,30}\|?>|\[/?[A-Z_]{4,30}\]")


@cache
def real_templates():
    """By name. trl's variants for training are left out, and by default its revisions."""
    unwanted = re.compile(r"_training$" if len(_FOLDERS) > 1 else r"_training$|_v\d+$")
    paths = [path for folder in _FOLDERS for path in sorted(folder.glob("*.jinja"))]
    return {path.stem: path.read_text() for path in paths if not unwanted.search(path.stem)}


def tokenizer_for(source, *, single_tokens=True):
    """The byte tokenizer with this template, and a special token for each of its markers."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    markers = sorted(set(_MARKER.findall(source))) if single_tokens else []
    backend.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=source
    )
