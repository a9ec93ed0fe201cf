import os
from contextlib import ExitStack

import click

from moebench.cli.options import python_option


@click.command(short_help="Serve a model with any backend as its MoE kernel.")
@click.argument("model")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="A key of a serving scenario (YAML).")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@python_option
def serve(model: str, overrides: tuple[str, ...], port: int, python: str | None) -> None:
    """Serve a model on loopback, through the OpenAI API, with any backend as its MoE kernel.

    MODEL is a checkpoint folder, a hub id, or a preset, whose weights are seeded.
    """
    from moebench.runner.serving.standalone import plan_server
    from moebench.sides.versions import only_side

    side = only_side(python)
    with ExitStack() as exit_stack:
        command, variables, _ = plan_server({"model": model, "concurrency": "8"}, overrides, side, port, exit_stack)
        os.execve(command[0], command, variables)  # signals and the exit status are then the server's own
