"""Requests that are inside every stated limit, and as costly as they can be made."""

import json
import random

from tests.support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, say

MIB = 2**20
AMBIGUOUS = "root ::= text\ntext ::= text text | [a-zA-Z ,.]"
STOPS = ["a" * 1023 + "b", *(f"a{own:02}".ljust(1024, "x") for own in range(63))]


def chained_schema(links=4000):
    """llguidance overflows its stack on it."""
    chain = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)
    }
    return {"$ref": "#/$defs/d0", "$defs": chain | {f"d{links}": {"type": "integer"}}}


def chained_gbnf(rules=8000, end="a"):
    """Its conversion is quadratic."""
    chain = [f'r{i} ::= "a" r{i + 1}' for i in range(rules)]
    return "\n".join(["root ::= r0", *chain, f'r{rules} ::= "{end}"'])


def optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}


def calling(arguments, calls=1):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*say(), {"role": "assistant", "tool_calls": [call] * calls}]


def empty_arrays(count):
    return "[" + "[]," * count + "[]]"


def catalogue(vocab_size, context, letter_a):
    """Yields a name, a path, a body and the status that it should get."""
    chance = random.Random(0)

    def ids(count):
        return chance.choices(range(3, min(vocab_size, 30_000)), k=count)

    def long(**fields):
        return {"prompt": ids(8), "max_tokens": context, "ignore_eos": True} | fields

    def schema(value):
        return {"type": "json_schema", "json_schema": {"schema": value}}

    def offering(parameters):
        return {"messages": say(), "tools": [{"function": {"name": "f", "parameters": parameters}}]}

    everything = {str(token): 0.5 for token in range(vocab_size)}
    many = [ids(2) for _ in range(2048)]
    fullest = ids(context - 1)
    results = [{"role": "tool", "content": "a"}] * (context - 1)
    tools = [
        {"function": {"name": f"t{i}", "parameters": {"enum": [0.5] * 1900}}} for i in range(1024)
    ]
    namespace = {
        "type": "namespace",
        "name": "n" * 16 * MIB,
        "tools": [{"type": "function"}] * 1000,
    }
    words = [f"{own} " + "a " * 24 + "b" for own in range(1024)]
    repeated = ids(1) * 2**19
    deferred = [
        {"name": f"t{i}", "input_schema": {}, "defer_loading": i > 0} for i in range(10_000)
    ]
    references = [{"type": "tool_reference", "tool_name": "t1"}] * 200_000
    found = {"type": "tool_result", "tool_use_id": "1", "content": references}
    cut = {"truncate_prompt_tokens": 8}
    entries = [
        ("1,024 bad words", COMPLETIONS, long(bad_words=words, n=128), 200),
        ("524,288 allowed ids", COMPLETIONS, long(allowed_token_ids=repeated, n=128), 200),
        (
            "every id allowed, under a grammar",
            COMPLETIONS,
            long(allowed_token_ids=list(range(vocab_size)), guided_regex="[a-z ]+", n=128),
            200,
        ),
        ("15 prompts of 2M tokens, cut", COMPLETIONS, long(prompt=["1" * 2**21] * 15, **cut), 200),
        ("10,000 deferred tools", MESSAGES, {"messages": say(), "tools": deferred}, 200),
        ("200,000 tool references", MESSAGES, {"messages": say([found])}, 400),
        ("a schema that crashes", COMPLETIONS, long(response_format=schema(chained_schema())), 400),
        ("8,000 chained rules", COMPLETIONS, long(guided_grammar=chained_gbnf()), None),
        ("5,000 properties", COMPLETIONS, long(guided_json=optional_properties(5000)), 200),
        ("an ambiguous grammar", COMPLETIONS, long(guided_grammar=AMBIGUOUS, n=63), 200),
        ("128 choices of a schema", COMPLETIONS, long(guided_regex="[a-z ]+", n=128), 200),
        ("2,000,000 choices", COMPLETIONS, long(guided_choice=["a"] * 2_000_000), 400),
        ("penalties", COMPLETIONS, long(n=128, repetition_penalty=1.05, presence_penalty=1), 200),
        ("a bias on every token", COMPLETIONS, long(prompt=many, logit_bias=everything), 200),
        ("64 long stops", COMPLETIONS, long(stop=STOPS, logit_bias={letter_a: 100}, n=64), 200),
        ("1 MiB of <|", CHAT, {"messages": say("<|" * (MIB // 2))}, 400),
        (
            "31 MiB of <| as a name",
            CHAT,
            {"messages": [say()[0] | {"name": "<|" * 15 * MIB}]},
            None,
        ),
        ("arrays in arguments", CHAT, {"messages": calling(empty_arrays(10**7))}, 400),
        ("arrays in guided_json", COMPLETIONS, long(guided_json=empty_arrays(10**7)), 400),
        ("huge integers in arguments", CHAT, {"messages": calling({"a": [10**4000] * 7000})}, 400),
        ("a tool result for each token", CHAT, {"messages": [*say(), *results]}, 400),
        ("1,024 large tools", CHAT, {"messages": say(), "tools": tools}, 400),
        ("a long namespace", RESPONSES, {"input": "Hi", "tools": [namespace]}, 400),
        ("31 MiB of metadata", RESPONSES, {"input": "Hi", "metadata": {"a": "x" * 31 * MIB}}, 200),
        ("65,536 unknown items", RESPONSES, {"input": [{"type": "x"}] * 2**16}, 400),
        ("500,000 keys", COMPLETIONS, long(user=dict.fromkeys(range(500_000), "a")), 200),
        ("31 MiB, and one emoji", CHAT, {"messages": say("🙂" + "a\n" * 10 * MIB)}, 400),
        ("15 million escapes", MESSAGES, {"messages": say("\n" * 15 * MIB)}, 400),
        (
            "200,000 blocks",
            MESSAGES,
            {"messages": say([{"type": "text", "text": "a"}] * 200_000)},
            400,
        ),
        (
            "520,000 fractions in a tool",
            CHAT,
            offering({"enum": [1.2345678901234567e-300] * 520_000}),
            400,
        ),
        ("the largest tool", CHAT, offering({"title": "🙂" + "\x7f" * 4_000_000}), 400),
        (
            "31 MiB of schema",
            COMPLETIONS,
            long(guided_json={"title": "🙂" + "\x7f" * 31 * MIB}),
            400,
        ),
        (
            "31 MiB of system prompt",
            MESSAGES,
            {"system": "🙂" + " " * 31 * MIB, "messages": say()},
            400,
        ),
        ("262,144 sequences", COMPLETIONS, long(prompt=many, n=128), 400),
        ("4,096 sequences", COMPLETIONS, long(prompt=many, n=2, stream=True), 200),
        ("the best priority", COMPLETIONS, long(prompt=many, priority=-(2**63)), 200),
        ("20 logprobs, whole", COMPLETIONS, long(n=64, logprobs=20, max_tokens=30), 200),
        ("20 logprobs, streamed", COMPLETIONS, long(n=128, logprobs=20, stream=True), 200),
        ("the longest prompt", COMPLETIONS, long(prompt=fullest), 200),
        ("the same, scored", COMPLETIONS, long(prompt=fullest, echo=True, logprobs=20), 200),
        (
            "200 longest prompts",
            COMPLETIONS,
            long(prompt=[ids(context - 1) for _ in range(200)]),
            200,
        ),
        ("128 choices, deep", COMPLETIONS, long(prompt=ids(context // 4), n=128), 200),
        (
            "tokenize 2M tokens",
            "/tokenize",
            {"prompt": "1" * 2**21, "return_token_strs": True},
            200,
        ),
        ("tokenize 2M emoji", "/tokenize", {"prompt": "🙂" * 2**21}, 400),
        ("detokenize 2M ids", "/detokenize", {"tokens": ids(2_000_000)}, 400),
        ("detokenize 1M ids", "/detokenize", {"tokens": ids(1_000_000)}, 200),
    ]
    embed, rerank, page = "/v1/embeddings", "/v1/rerank", "word " * 250
    entries += [
        ("4,000 texts to embed", embed, {"input": [page] * 4000, "priority": -(2**63)}, 200),
        ("4,000 vectors as text", embed, {"input": ["a"] * 4000}, 200),
        ("4,000 long texts, cut", embed, {"input": [page * 6] * 4000, "truncate": True}, 200),
        ("15 texts of one word", embed, {"input": ["a" * 2 * MIB] * 15, "truncate": True}, 200),
        ("31 MiB of spaces to embed", embed, {"input": " " * 31 * MIB, "truncate": True}, 400),
        ("2M ids to embed", embed, {"input": [[5] * 500] * 4000, "add_special_tokens": False}, 400),
        ("2M texts", embed, {"input": [""] * 2_000_000}, 400),
        (
            "a long query, 4,000 times",
            rerank,
            {"query": page * 800, "documents": [page * 6] * 4000, "truncate": True},
            200,
        ),
    ]
    for name, path, body, status in entries:
        yield name, path, json.dumps(body, ensure_ascii=False).encode(), status
