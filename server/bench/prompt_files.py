"""Reads real prompts from a JSONL file."""

import json
from functools import cache
from os.path import expanduser
from pathlib import Path
from typing import Any


@cache
def read_prompts(file: str) -> tuple[dict[str, Any], ...]:
    """Each is `{"prompt": ...}` or `{"messages": ...}`. A line may have that under `body`, as
    in a batch file, and its other fields are ignored."""
    try:
        lines = Path(expanduser(file)).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    numbered = enumerate(lines, 1)
    prompts = tuple(_prompt_in(line, f"{file}, line {at}") for at, line in numbered if line.strip())
    if not prompts:
        raise ValueError(f"{file} has no prompts")
    return prompts


def _prompt_in(line: str, place: str) -> dict[str, Any]:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not JSON: {error}") from None
    match given:
        case {"messages": [_, *_] as chat} | {"body": {"messages": [_, *_] as chat}}:
            return {"messages": chat}
        case {"prompt": str(text)} | {"body": {"prompt": str(text)}} if text:
            return {"prompt": text}
    raise ValueError(f'{place} has neither a list of "messages" nor a "prompt" of text')
