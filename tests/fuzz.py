"""Coverage-guided fuzzing of our own parsers, with the checks of their property tests.

python -m tests.fuzz [SECONDS]
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["triolet"]):
    from tests.server.text import test_parsers as checks

JSON_PARTS = [*'[]{}",:\\ a1-e.', "\\ud83d", "\\ude42", "\\u00", "null", "NaN", '"a":', "x" * 20]


def run(data):
    target, flag, *picks = data.ljust(2, b"\0")

    def text_of(parts):
        return "".join(parts[pick % len(parts)] for pick in picks)

    match target % 4:
        case 0:
            checks.check_sliced_json(text := text_of(JSON_PARTS))
            if checks.outcome(json.loads, text) != "invalid" and text.count("[") < 30:
                checks.check_measure(json.loads(text), 1 + flag % 9)
        case 1:
            format = checks.FORMATS[flag % len(checks.FORMATS)]
            checks.check_reply(text_of(checks.REPLY_PARTS), format, flag > 127)
        case 2:
            text, *stops = text_of("ab,").split(",")
            checks.check_stops([stop for stop in stops[:64] if stop] or ["c"], text, flag > 127)
        case 3:
            text, *words = text_of("<|a>,").split(",")
            checks.check_spellings(set(filter(None, words)) or {"c"}, text)


if __name__ == "__main__":
    seconds = sys.argv[1] if len(sys.argv) > 1 else "300"
    atheris.Setup([sys.argv[0], f"-max_total_time={seconds}", "-max_len=200", "-seed=1"], run)
    atheris.Fuzz()
