"""The `triolet` command. Nothing that it imports may import torch, so that --help is quick."""

import click

from triolet.server.cli.bench import bench
from triolet.server.cli.chat import chat
from triolet.server.cli.run_batch import run_batch
from triolet.server.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="triolet")
def main() -> None:
    """An LLM inference server in which a request cannot outlive its caller."""


main.add_command(serve)
main.add_command(chat)
main.add_command(run_batch)
main.add_command(bench)
