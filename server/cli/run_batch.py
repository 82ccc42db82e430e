"""`triolet run-batch`."""

import signal
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import trio
from tqdm import tqdm

from triolet.model.errors import LoadError
from triolet.server.batch.lines import BatchError, Line, read_lines
from triolet.server.cli.flags import flags_of
from triolet.server.cli.models import WithNames, models_from
from triolet.server.cli.process import (
    defer_collections,
    fail,
    leave,
    never_wait_for_output,
    start_logging,
    tune_interpreter,
)
from triolet.server.common.errors import EngineError
from triolet.server.engine.engine import core_of, open_engines
from triolet.server.engine.options import EngineOptions

NO_LIMIT = 2**30  # on the queue: the run bounds what it submits, and a line is never refused room


@click.command("run-batch", cls=WithNames)
@click.argument("model", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--input-file",
    "-i",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Requests, in OpenAI's batch format.",
)
@click.option(
    "--output-file",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replies, in the order in which they finish. If it exists, the run resumes.",
)
@flags_of(EngineOptions, without=("max_queued_requests",))
def run_batch(model: tuple[str, ...], input_file: Path, output_file: Path, **flags: Any) -> None:
    """Answer every line of a JSONL file with MODEL, or with the one of several that it names."""
    chosen = models_from(model, flags | {"max_queued_requests": NO_LIMIT})
    for path in (input_file, output_file):
        if path.exists() and not path.is_file():
            raise click.UsageError(f"{path} must be a regular file, so that a run can resume")
    if output_file.exists() and output_file.samefile(input_file):
        raise click.UsageError("the input and the output are the same file")
    start_logging()
    defer_collections()
    never_wait_for_output()
    try:
        status = trio.run(_run, chosen, input_file, output_file)
    except* (BatchError, LoadError, OSError, EngineError) as group:
        fail(group)
    leave(status)


async def _run(models: list[tuple[str, EngineOptions]], input_file: Path, output_file: Path) -> int:
    from triolet.server.api.models import Models  # here, to keep Quart out of --help
    from triolet.server.batch.ledger import open_ledger
    from triolet.server.batch.running import answer_all

    status = 0

    async def stop_on_signal() -> None:
        nonlocal status
        status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    def record(line: Line, fields: dict[str, Any]) -> None:
        ledger.add(line, fields)
        bar.update()

    with open_ledger(output_file) as ledger, closing(read_lines(input_file)) as lines:
        total = ledger.resume(read_lines(input_file))
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on_signal)
                if ledger.done < total:
                    async with open_engines(models) as engines:
                        tune_interpreter()
                        with tqdm(
                            total=total, initial=ledger.done, unit="line", disable=None
                        ) as bar:
                            left = (line for line in lines if line not in ledger)
                            await answer_all(Models(list(map(core_of, engines))), left, record)
                nursery.cancel_scope.cancel()
    summary = f"{ledger.done} of {total} lines are in {output_file}; {ledger.failed} have an error."
    summary += " To try those again, delete their records." * bool(ledger.failed)
    click.echo(summary + " Run the same command to resume." * (ledger.done < total), err=True)
    return status
