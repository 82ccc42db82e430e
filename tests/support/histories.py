"""Conversations as agents send them, with a word in each piece by which to find it in a prompt."""

import json

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Its name."}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]

# Each word is a turn: a role, or what a reply holds.
HISTORIES = {
    "a chat": "system user assistant user",
    "Codex": "system developer user user said+call tool assistant user user",
    "Claude Code": "system user system said+calls tool tool user system call tool system",
    "a loop of calls": "system user call tool call tool said+call tool",
    "a greeting first": "system assistant user assistant assistant user",
    "an empty reply": "user empty user",
    "only instructions": "system",
    "a call that was cut short": "user cut-call tool user",
    "a call that was never answered": "user call user",
    "a history that was shortened": "system tool assistant user",
}


def history(words):
    """The messages, and the pieces that the prompt must hold."""
    messages, pieces, open_calls = [], [], []

    def piece():
        pieces.append(f"Word{len(pieces)}q")
        return pieces[-1]

    def call(is_cut):
        open_calls.append(f"toolu_01AbCdEfGhIjKl{len(pieces)}")
        arguments = json.dumps({"city": piece()})[: -2 if is_cut else None]
        function = {"name": "weather", "arguments": arguments}
        return {"id": open_calls[-1], "type": "function", "function": function}

    for word in words.split():
        if word == "tool":
            call_id = open_calls.pop(0) if open_calls else "call_that_is_gone"
            messages.append({"role": word, "tool_call_id": call_id, "content": piece()})
        elif word == "empty":
            messages.append({"role": "assistant", "content": ""})
        elif "call" in word:
            open_calls.clear()
            content = piece() if "said" in word else None
            calls = [call("cut" in word) for _ in range(1 + word.endswith("calls"))]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        else:
            messages.append({"role": word, "content": piece()})
    return messages, pieces
