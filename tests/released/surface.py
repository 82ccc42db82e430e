"""Lists everything that a program can depend on, one item to a line.

At a release: python -m tests.released.surface > tests/released/surface.txt
"""

import inspect

import attrs
import click
import trio
from prometheus_client.parser import text_string_to_metric_families

import triolet
from tests.support.openapi import resolved
from tests.support.server import open_fake_server
from triolet.server.api.options import ApiOptions
from triolet.server.cli.main import main
from triolet.server.cli.spellings import SPELLINGS
from triolet.server.engine.options import EngineOptions
from triolet.server.transport.options import HostOptions

KEYWORDS = {
    "open_engine": [EngineOptions],
    "create_app": [ApiOptions],
    "serve": [HostOptions, ApiOptions],
}


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is not each.VAR_KEYWORD and each.name != "self":
            where = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {place}"
            need = "required" if each.default is each.empty else "optional"
            yield f"argument {name}({each.name}) {where} {need}"


def front_names():
    yield "name __version__"
    for front in ("aio", "blocking"):
        module = getattr(triolet, front)
        for name in module.__all__:
            yield f"name {front}.{name}"
            members = dir(value) if inspect.isclass(value := getattr(module, name)) else ()
            yield from (f"member {front}.{name}.{each}" for each in members if each[0] != "_")


def python_names():
    yield from front_names()
    for name in triolet.__all__:
        yield f"name {name}"
        value = getattr(triolet, name)
        if inspect.isfunction(value) or attrs.has(value) or name == "RequestError":
            yield from arguments(name, value)
        for options in KEYWORDS.get(name, ()):
            yield from (f"keyword {name}({field.name})" for field in attrs.fields(options))
        if not inspect.isclass(value):
            continue
        bases = [base.__name__ for base in value.__mro__[1:-1]]
        yield from (f"base {name}({base})" for base in bases)
        for member, item in vars(value).items():
            if not member.startswith("_") or member in ("__aiter__", "__anext__"):
                yield f"member {name}.{member}"
                if inspect.isfunction(item):
                    yield from arguments(f"{name}.{member}", item)


def flags():
    for name, command in main.commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"flag {name} {flag}"
            if isinstance(parameter.type, click.Choice):
                yield from (f"flag {name} {parameter.opts[0]}={c}" for c in parameter.type.choices)
    yield from (f"spelling {theirs} {ours}" for theirs, ours in SPELLINGS.items())


def fields(document, schema, path):
    schema = resolved(document, schema)
    for option in schema.get("anyOf", ()):
        yield from fields(document, option, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"field {path}.{name}"
        yield from fields(document, inner, f"{path}.{name}")


async def surface():
    lines = [*python_names(), *flags()]
    async with open_fake_server() as server:
        for rule in server.app.url_map.iter_rules():
            lines += [f"route {method} {rule}" for method in rule.methods - {"HEAD", "OPTIONS"}]
        document = (await server.get("/openapi.json")).json
        for path, methods in document["paths"].items():
            if "requestBody" in methods.get("post", ()):
                body = methods["post"]["requestBody"]["content"]["application/json"]
                lines += fields(document, body["schema"], f"{path} body")
        for family in text_string_to_metric_families((await server.get("/metrics")).body.decode()):
            for sample in family.samples:
                labels = [f"{k}={v}" for k, v in sorted(sample.labels.items()) if k != "le"]
                lines.append(f"metric {family.type} {sample.name} {' '.join(labels)}")
    return sorted(set(lines))


if __name__ == "__main__":
    print(*trio.run(surface), sep="\n")
