"""Works out a call format from the text that a template wrote for known calls."""

import json
import re
from contextlib import suppress

import attrs

from triolet.server.text.call_formats import CallFormat
from triolet.server.text.formats.arguments import (
    Arguments,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
)
from triolet.server.text.formats.patterns import ANY, KEY, MARKER, NAME, shared_start, split

FUNCTION = "probe"
IDS = "probeid01", "probeid02"
# Out of order, to show whether the template sorts them. Either way a string comes first and last.
ARGUMENTS = {"keya": "valuea", "keyc": 7431, "keyb": [7432], "keyd": "valued"}

_NUMBERING = re.compile("|".join([*IDS, r'(?<=[:"])\d(?=["<])']))
_OBJECT = re.compile(rf'\{{[^{{}}]*"(\w+)":\s*"{NAME}",\s*"(\w+)":\s*$')
# One marker, or two around a word, as in <|close|>argument<|sep|>.
CLOSER = re.compile(rf"\s*(?:{MARKER.pattern})(?:\w+(?:{MARKER.pattern}))?")


def format_of(sample: str) -> CallFormat | None:
    """`sample` has one or two calls of FUNCTION with ARGUMENTS, and nothing else."""
    sample = _NUMBERING.sub(ANY, sample).replace(FUNCTION, NAME)
    if (first := _find_arguments(sample)) is None or NAME not in first[0]:
        return None
    lead, arguments, after = first
    keys = None
    if isinstance(arguments, JsonArguments) and lead.count(NAME) == 1 and _OBJECT.search(lead):
        found = _OBJECT.search(lead)
        assert found is not None
        keys, start = (found[1], found[2]), found.start()
    else:
        start = lead.index(NAME)
    before, head, between = lead[:start], lead[start:], None
    if (second := _find_arguments(after)) is not None:
        between, after = second[0].removesuffix(head), second[2]
    tail = after[: after.find("}") + 1] if keys else ""
    # Mistral's models write the id only sometimes.
    without_id = re.sub(rf"(?:{MARKER.pattern}){ANY}(?={MARKER.pattern})", "", head)
    return CallFormat(
        before=before,
        head=head,
        other_heads=(without_id,) * (without_id != head),
        arguments=arguments,
        tail=tail,
        between=None if between is None else between.removeprefix(tail),
        after=after.removeprefix(tail),
        keys=keys,
    )


def _find_arguments(text: str) -> tuple[str, Arguments, str] | None:
    """The first call's: what is before them, how they are written, and what is after them."""
    found = re.search("keya(.*?)valuea(.*?)(key[bc]).*?valued", text, re.DOTALL)
    if found is None:
        return None
    lead, rest, (middle, gap, second) = text[: found.start()], text[found.end() :], found.groups()
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, start := lead.rindex("{"))
        if value == ARGUMENTS:
            return text[:start], JsonArguments(), text[end:]
    if lead.endswith(("(", "{")) and (assigned := re.fullmatch(r"(\s*[:=]\s*)(\S+)", middle)):
        assign, quote = assigned.groups()
        brackets = "()" if lead.endswith("(") else "{}"
        raw_quote = "" if quote in ("'", '"') else quote
        comma = gap.removeprefix(quote)
        literal = LiteralArguments(brackets, assign, comma, raw_quote, second == "keyb")
        return lead[:-1], literal, rest.removeprefix(quote + brackets[1])
    if (closer := CLOSER.match(gap)) is None:
        return None
    opening = gap[closer.end() :]
    tagged = TaggedArguments(f"{opening}{KEY}{middle}", closer[0])
    others = [re.search(f"{key}(.*?){value}", text, re.DOTALL) for key, value in _OTHERS]
    if not opening.strip() or not lead.endswith(opening.lstrip()) or not others[0] or not others[1]:
        return None
    if (number := others[0][1]) != middle:
        # The type's name may be in the tag.
        same = shared_start(number, others[1][1])
        other = number if same == number else same + ANY + "".join(split(number[len(same) :])[1:])
        tagged = attrs.evolve(tagged, other_opener=f"{opening}{KEY}{other}")
    return lead.removesuffix(opening.lstrip()).rstrip(), tagged, rest.removeprefix(closer[0])


_OTHERS = ("keyc", "7431"), ("keyb", r"\[7432")
