"""`triolet bench`."""

import json
import os
import re
from pathlib import Path
from typing import Any

import attrs
import click
import trio

from triolet.server.bench.chart import chart
from triolet.server.bench.comparison import Comparison
from triolet.server.bench.results import table
from triolet.server.bench.workloads import STANDARD, parse_workload
from triolet.server.client import ClientError

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_FIXED_FIELDS = {"model", "prompt", "messages", "n", "stream", "stream_options"}
_FIXED_FIELDS |= {"max_tokens", "max_completion_tokens"}


def _json_object(text: str) -> dict[str, Any]:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError('it must be a JSON object, such as {"temperature": 0.7}')
    if fixed := given.keys() & _FIXED_FIELDS:
        raise ValueError(f"{min(fixed)} is set by the workload")
    return given


@click.command()
@click.argument("servers", metavar="[NAME=]URL...", nargs=-1, required=True)
@click.option(
    "--workload",
    "-w",
    "workloads",
    multiple=True,
    type=parse_workload,
    metavar="WORKLOAD",
    help="single, batch, prefill, agents, embed, embed-batch, embed-query, or "
    "clients=N,requests=N,shared=N,input=N,output=N,texts=N,adapters=N,rate=N,prompts=FILE. "
    "A length may be a range, such as 30-400. May be repeated. "
    "Default: the first four.",
)
@click.option(
    "--sampling",
    type=_json_object,
    default="{}",
    metavar="JSON",
    help='Fields for every request, such as {"temperature": 0.7}. Default: greedy.',
)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Rounds of each. Default: 3.")
@click.option(
    "--abort-rate",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.0,
    help="Share of the requests that disconnect in the first half of their reply.",
)
@click.option("--model", help="Default: the first that each server lists for the job.")
@click.option(
    "--api-key",
    envvar="TRIOLET_BENCH_API_KEY",
    help="Sent to every server. Default: TRIOLET_BENCH_API_KEY.",
)
@click.option(
    "--vocab-size",
    type=click.IntRange(1),
    default=30_000,
    help="Prompts are random ids below this. Default: 30000.",
)
@click.option("--json", "json_file", type=_OUTPUT, help="Write every figure to this file.")
@click.option("--chart", "chart_file", type=_OUTPUT, help="Draw the rates in this SVG file.")
def bench(
    servers: tuple[str, ...], json_file: Path | None, chart_file: Path | None, **options: Any
) -> None:
    """Measure OpenAI-compatible servers, one at a time. Ratios are to the first."""
    for path in filter(None, (json_file, chart_file)):  # now, and not after minutes of measuring
        if not path.exists() and not os.access(path.parent, os.W_OK):
            raise click.UsageError(f"cannot create {path}: its folder is missing or read-only")
    urls = dict(map(_named, servers))
    if len(urls) < len(servers):
        raise click.UsageError("two servers have the same name; write NAME=URL")
    options["workloads"] = options["workloads"] or STANDARD
    try:
        results = trio.run(Comparison(urls=urls, **options).run)
    except* ClientError as group:
        raise click.ClickException(str(group.exceptions[0])) from group
    click.echo(table(results))
    if json_file:
        json_file.write_text(json.dumps([attrs.asdict(r) for r in results], indent=2) + "\n")
    if chart_file:
        chart_file.write_text(chart(results), encoding="utf-8")


def _named(server: str) -> tuple[str, str]:
    if (match := re.fullmatch(r"(?:([^=]+)=)?(https?://(.+))", server)) is None:
        raise click.UsageError(f"{server!r} is not a URL that begins with http:// or https://")
    return match[1] or match[3].rstrip("/"), match[2]
