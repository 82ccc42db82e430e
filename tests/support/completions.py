"""Completions through the raw clients."""

import json

import attrs


def body_of(prompt, **fields):
    defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return json.dumps({"prompt": prompt} | defaults | fields).encode()


async def start(client, prompt, **fields):
    """With `messages` among the fields, it is a chat, and the prompt is ignored."""
    if "messages" in fields:
        return await client.request("POST", "/v1/chat/completions", body_of(None, **fields))
    return await client.request("POST", "/v1/completions", body_of(prompt, **fields))


@attrs.frozen
class Outcome:
    status: int
    tokens: dict  # by choice
    finished: bool  # every choice has a finish reason, and a stream has its [DONE]
    error: str | None  # the code


async def finish(call, received=b""):
    """Read the rest of a reply, whole or streamed, of which `received` was read before."""
    body = received + await call.read()
    done = True
    if call.headers["content-type"].startswith("text/event-stream"):
        frames = [line[6:] for line in body.split(b"\n\n") if line.startswith(b"data: ")]
        done = frames[-1] == b"[DONE]"
        messages = [json.loads(frame) for frame in frames if frame != b"[DONE]"]
    else:
        messages = [json.loads(body)]
    tokens, reasons = {}, {}
    for message in messages:
        for choice in message.get("choices", ()):
            tokens.setdefault(choice["index"], []).extend(choice.get("token_ids") or ())
            reasons[choice["index"]] = choice["finish_reason"]
    finished = done and bool(reasons) and all(reasons.values())
    return Outcome(call.status, tokens, finished, messages[-1].get("error", {}).get("code"))


async def complete(client, prompt, **fields):
    return await finish(await start(client, prompt, **fields))


async def status_of(client, path):
    call = await client.request("GET", path)
    await call.read()
    return call.status
