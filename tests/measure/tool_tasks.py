"""How well a model whose template knows no tools uses them through the fallback's prompt.

python -m tests.measure.tool_tasks HuggingFaceTB/SmolLM2-1.7B-Instruct

A task passes if the model makes just the right call, or none where none is needed, and its next
reply is in words and has the answer. The tasks and their answers were written by a model.
"""

import json
import sys

import trio

import triolet


def _tool(name, description, **parameters):
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city="string"),
    _tool("multiply", "Multiply two numbers.", a="integer", b="integer"),
    _tool("order_status", "Look up an order by its number.", order_id="integer"),
]
_WEATHER = [
    ("What is the weather in Oslo?", "Oslo", "14 degrees and raining", "14"),
    ("How warm is it in Lima right now?", "Lima", '{"celsius": 23, "sky": "clear"}', "23"),
    ("Do I need an umbrella in Dublin today?", "Dublin", "Heavy rain all day", "rain"),
    ("Tell me the temperature in Cairo.", "Cairo", "37 C", "37"),
    ("I land in Tokyo soon. How is the weather?", "Tokyo", "Snow, -2 degrees", "snow"),
    ("weather Nairobi", "Nairobi", "Sunny, 26 degrees", "26"),
    ("Is it windy in Wellington?", "Wellington", '{"wind_kmh": 55}', "55"),
    ("Check the weather for Paris, please.", "Paris", "Fog", "fog"),
]
_PRODUCTS = [
    ("What is 371 times 29?", 371, 29),
    ("Multiply 1234 by 56.", 1234, 56),
    ("Compute 87 * 913.", 87, 913),
    ("A box has 144 pens. How many pens are in 37 boxes?", 144, 37),
    ("Give me the product of 612 and 78.", 612, 78),
    ("45 x 67?", 45, 67),
]
_ORDERS = [
    ("Where is order 5521?", 5521, "Shipped, arrives on Friday", "friday"),
    ("What is the status of my order, number 808?", 808, '{"status": "cancelled"}', "cancel"),
    ("Has order 1999 been delivered?", 1999, "Delivered to the neighbour", "neighbo"),
    ("Please look up order 42.", 42, "Error: no such order", "42"),
    ("I'm still waiting for order 7310.", 7310, "Delayed by 3 days", "3 days"),
    ("Track order #6004", 6004, "In transit in Hamburg", "hamburg"),
]
_NO_TOOL = [
    ("What is the capital of France?", "paris"),
    ("Say hello in Spanish.", "hola"),
    ("Who wrote Romeo and Juliet?", "shakespeare"),
    ("What colour is a ripe banana?", "yellow"),
    ("Which planet is the largest?", "jupiter"),
    ("What is the opposite of cold?", "hot"),
    ("Thanks, that is all!", ""),
    ("Hi! How are you?", ""),
    ("What language is spoken in Brazil?", "portuguese"),
    ("Which animal says moo?", "cow"),
]
# The question, the right call, its result, and a word of the answer.
TASKS = [
    *((q, ("get_weather", [city]), result, word) for q, city, result, word in _WEATHER),
    *((q, ("multiply", sorted([a, b])), str(a * b), str(a * b)) for q, a, b in _PRODUCTS),
    *((q, ("order_status", [number]), result, word) for q, number, result, word in _ORDERS),
    *((q, None, None, word) for q, word in _NO_TOOL),
]


def _made(call):
    try:
        return call.name, sorted(json.loads(call.arguments).values())
    except (ValueError, TypeError):
        return None


async def outcome_of(engine, question, wanted, result, word):
    messages = [{"role": "user", "content": question}]
    sampling = triolet.Sampling(max_tokens=48, temperature=0)
    reply = await engine.complete(triolet.Chat(messages, tools=TOOLS), sampling)
    if wanted is not None:
        if list(map(_made, reply.tool_calls)) != [wanted]:
            return "wrong or no call", reply
        answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}
        messages += [reply.message, answer]
        reply = await engine.complete(triolet.Chat(messages, tools=TOOLS), sampling)
    if reply.tool_calls or "<tool" in reply.text:
        return "needless call" if wanted is None else "no words after the result", reply
    return "passed" if word in reply.text.lower().replace(",", "") else "wrong answer", reply


async def run_tasks(engine):
    passed = []

    async def run(task):
        outcome, reply = await outcome_of(engine, *task)
        if outcome == "passed":
            passed.append(task[1] is not None)
        else:
            print(f"{outcome}: {task[0]} -> {reply.text!r} {list(map(_made, reply.tool_calls))}")

    async with trio.open_nursery() as nursery:
        for task in TASKS:
            nursery.start_soon(run, task)
    print(f"Passed {sum(passed)} of {len(TASKS) - len(_NO_TOOL)} that need a tool,", end=" ")
    print(f"and {passed.count(False)} of {len(_NO_TOOL)} that need none")


async def main(name):
    async with triolet.open_engine(name, max_model_len=2048) as engine:
        await run_tasks(engine)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
