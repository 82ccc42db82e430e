"""`triolet run-batch`."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import attrs
import click
import trio
from tqdm import tqdm

from triolet.model.errors import LoadError
from triolet.server.batch.lines import BatchError, Line, read_lines
from triolet.server.batch.lineup import Lineup
from triolet.server.cli.flags import flags_of, options_from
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


@attrs.frozen
class _Resuming:
    retry_errors: bool
    redo_changed: bool
    allow_mixed_models: bool


@click.command("run-batch", cls=WithNames)
@click.argument("model", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--input-file",
    "-i",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Requests in OpenAI's batch format, one on each line or in a JSON array.",
)
@click.option(
    "--output-file",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replies, in the order in which they finish. If it exists, the run resumes.",
)
@click.option("--retry-errors", is_flag=True, help="Answer again the lines that have an error.")
@click.option(
    "--redo-changed",
    is_flag=True,
    help="Drop the replies to lines that have changed or gone, and do not refuse to resume.",
)
@click.option(
    "--allow-mixed-models",
    is_flag=True,
    help="Resume an output that has another model's replies, and keep them.",
)
@flags_of(EngineOptions, without=("max_queued_requests",))
def run_batch(model: tuple[str, ...], input_file: Path, output_file: Path, **flags: Any) -> None:
    """Answer every line of a JSONL file with MODEL, or with the one of several that it names."""
    resuming = options_from(_Resuming, flags)
    own = attrs.fields_dict(_Resuming)
    flags = {name: value for name, value in flags.items() if name not in own}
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
        status = trio.run(_run, chosen, input_file, output_file, resuming)
    except* (BatchError, LoadError, OSError, sqlite3.Error, EngineError) as group:
        fail(group)
    leave(status)


async def _run(
    models: list[tuple[str, EngineOptions]],
    input_file: Path,
    output_file: Path,
    resuming: _Resuming,
) -> int:
    from triolet.server.api.models import Models  # here, to keep Quart out of --help
    from triolet.server.batch.ledger import open_ledger
    from triolet.server.batch.running import answer_all

    status, lineup = 0, Lineup(models)

    async def stop_on_signal() -> None:
        nonlocal status
        status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    def record(line: Line, fields: dict[str, Any], mark: str | None) -> None:
        ledger.add(line, fields, mark)
        bar.update()

    def prune() -> None:
        if ledger.outdated:
            click.echo(f"Dropping {ledger.outdated} earlier records from {output_file}.", err=True)
        ledger.prune()

    with open_ledger(output_file) as ledger, closing(read_lines(input_file)) as lines:
        total = ledger.resume(
            lineup.noting_names(read_lines(input_file)),
            retry_errors=resuming.retry_errors,
            redo_changed=resuming.redo_changed,
        )
        _warn(lineup.check_names())
        if not resuming.allow_mixed_models:
            _warn(lineup.check_authors(ledger.authors, output_file))
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on_signal)
                if ledger.done < total:
                    async with open_engines(models) as engines:
                        tune_interpreter()
                        prune()  # not sooner, so that a model that fails to load costs no record
                        with tqdm(
                            total=total, initial=ledger.done, unit="line", disable=None
                        ) as bar:
                            left = (line for line in lines if line not in ledger)
                            loaded = Models(list(map(core_of, engines)))
                            await answer_all(loaded, left, record, lineup)
                else:
                    prune()
                nursery.cancel_scope.cancel()
    summary = f"{ledger.done} of {total} lines are in {output_file}; {ledger.failed} have an error."
    summary += " Mend those lines and run again, or add --retry-errors." * bool(ledger.failed)
    click.echo(summary + " Run the same command to resume." * (ledger.done < total), err=True)
    return status


def _warn(warning: str | None) -> None:
    if warning:
        click.echo(f"Warning: {warning}.", err=True)
