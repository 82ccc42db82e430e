"""What the grammar processes run. This is the only module that imports llguidance."""

import json
import os
import re
import resource
import signal
import socket
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from tokenizers import Tokenizer

from triolet.server.text.grammar.forking import serve_forks
from triolet.server.text.grammar.frames import HEADER, MOST_FORCED, FrameKind, frame
from triolet.server.text.grammar.relaxing import relax
from triolet.server.text.grammar.tokens import GrammarTokens

MAX_MEMORY = 2**30  # beyond the vocabulary's index
SLOW_MASK_SECONDS = 0.02
NICENESS = 10  # a tenth of a core that the engine also wants

# The library's limits on a step would end replies to large schemas part of the way through. Here
# time and memory are limited instead.
_LIMITS = LLParserLimits(
    max_items_in_row=2**22, step_max_items=2**40, step_lexer_fuel=2**40, verbose_errors=False
)
# The first rule tells them apart: Lark's has a single colon.
_GBNF = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]+\s*::=")
# A token's name, or a string, comment or regex, inside which there are no names.
_LARK_WORD = re.compile(r'<[^<>\s]+>|"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/')


def index_vocabulary(engine: socket.socket) -> None:
    given = _receive(engine)
    ends = given["end_tokens"]
    tokens = GrammarTokens(Tokenizer.from_str(given.pop("tokenizer")), given["size"], ends)
    index = LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)
    _send(engine, tokens.special_token_ids)
    serve_forks(engine, _reporting(partial(compile_grammar, index, tokens)))


def compile_grammar(index: LLTokenizer, tokens: GrammarTokens, engine: socket.socket) -> None:
    """Or relax schemas, under the same limits."""
    inherited = _peak_memory()
    with suppress(ValueError, OSError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (inherited + MAX_MEMORY,) * 2)
    with suppress(OSError):  # if the machine runs out of memory, this goes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    given = _receive(engine)
    if given["slow"]:
        os.nice(NICENESS)
    with _time_limit(given["seconds"]):
        if "job" in given:
            relax_schemas(engine, **json.loads(given["job"]))
            return
        parts = [_converted(part, tokens) for part in json.loads(given["grammar"])]
        source = json.dumps({"grammars": parts})
        compiled = LLMatcher(index, source, log_level=0, limits=_LIMITS)
        _mask(compiled)  # a grammar that allows nothing shows it only now
    _send(engine, _peak_memory() - inherited)
    serve_forks(engine, _reporting(partial(compute_masks, compiled)))


def relax_schemas(
    engine: socket.socket, schemas: list[tuple[str, bool]], room: int, most: int
) -> None:
    """Each schema comes with its `strict`. Together the results have at most `room` characters,
    and `most` relaxed keywords."""
    for text, strict in schemas:
        schema, pointers = relax(json.loads(text), strict, _problem_of)
        if (room := room - len(text := json.dumps(schema))) < 0:
            raise ValueError("the grammar grows too large")
        _send(engine, [text, pointers[:most]])
        most = max(0, most - len(pointers))


def _problem_of(schema: str) -> str | None:
    grammar = f'{{"grammars": [{{"json_schema": {schema}}}]}}'
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return messages[0] if failed else None


def compute_masks(compiled: LLMatcher, engine: socket.socket) -> None:
    matchers: dict[int, LLMatcher] = {}
    is_slow = False
    while True:
        given = _receive(engine)
        for sequence_id in given["ended"]:
            del matchers[sequence_id]
        for sequence_id, tokens, drafts in given["requests"]:
            began = time.process_time()
            with _time_limit(given["seconds"]):
                if sequence_id not in matchers:
                    matchers[sequence_id] = compiled.deep_copy()
                masks = _masks(matchers[sequence_id], tokens, drafts)
            engine.sendall(frame(FrameKind.MASKS, b"".join(masks)))
            if not is_slow and (is_slow := time.process_time() - began > SLOW_MASK_SECONDS):
                os.nice(NICENESS)


def _converted(part: dict[str, Any], tokens: GrammarTokens) -> dict[str, Any]:
    if "regex" in part:
        part["lark_grammar"] = f"start: /{regex_to_lark(part.pop('regex'), 'dw')}/"
    elif "lark_or_gbnf" in part:
        lark = gbnf_to_lark(text) if _GBNF.match(text := part.pop("lark_or_gbnf")) else text
        # llguidance knows only special tokens by name, and `<think>` is often an ordinary one.
        named = {name: f"<[{t}]>" for name, t in tokens.ordinary_added.items() if name[0] == "<"}
        part["lark_grammar"] = _LARK_WORD.sub(lambda word: named.get(word[0], word[0]), lark)
    if "lark_grammar" in part and not tokens.may_force(part["lark_grammar"]):
        part["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
    return part


def _masks(matcher: LLMatcher, tokens: list[int], drafts: list[int]) -> list[bytes]:
    """Take the tokens. Then: what may come next, and what may follow each draft."""
    for token in tokens:
        matcher.consume_token(token)
    masks, forced = [_mask(matcher)], [_forced(matcher)]
    for draft in drafts:
        # What follows a forbidden draft is never used, since no draw can agree with it.
        if matcher.is_stopped() or not masks[-1][draft // 8] >> draft % 8 & 1:
            break
        matcher.consume_token(draft)
        masks.append(_mask(matcher))
        forced.append(_forced(matcher))
    if taken := len(masks) - 1:
        matcher.rollback(taken)
    rows = list(map(bytes.__add__, forced, masks))
    return rows + rows[-1:] * (len(drafts) - taken)


def _forced(matcher: LLMatcher) -> bytes:
    tokens = [] if matcher.is_stopped() else matcher.compute_ff_tokens()
    return array("i", (tokens + [-1] * MOST_FORCED)[:MOST_FORCED]).tobytes()


def _mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():  # it would allow only the end token, which looks like success
        raise ValueError(matcher.get_error())
    return mask


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Of processor time, so that a busy machine refuses nothing. SIGPROF ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _reporting(run: Callable[[socket.socket], None]) -> Callable[[socket.socket], None]:
    def report(engine: socket.socket) -> None:
        try:
            run(engine)
        except BaseException as error:  # the converter of GBNF raises what it likes; Rust panics
            message = " ".join(str(error)[:4000].split())[:400] or type(error).__name__
            if message.startswith("NoExtensionBias"):
                message = "no text can satisfy it"
            engine.sendall(frame(FrameKind.REFUSED, message.encode(errors="replace")))

    return report


def _receive(engine: socket.socket) -> Any:
    _, size = HEADER.unpack(engine.recv(HEADER.size, socket.MSG_WAITALL))
    return json.loads(engine.recv(size, socket.MSG_WAITALL))


def _send(engine: socket.socket, value: Any) -> None:
    engine.sendall(frame(FrameKind.JSON, json.dumps(value).encode()))


if __name__ == "__main__":
    # A signal to the whole job is for the engine, which needs these processes while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _reporting(index_vocabulary)(socket.socket(fileno=0))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the engine has gone, however it went
