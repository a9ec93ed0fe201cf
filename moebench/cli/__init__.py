"""The command line. Each command's file imports what it needs only when called, so that `--help` is quick."""

import signal
import sys
from typing import Any

import click

import moebench
from moebench.cli.ab import ab
from moebench.cli.compare import compare
from moebench.cli.doctor import doctor
from moebench.cli.history import history
from moebench.cli.listing import listing
from moebench.cli.post import post
from moebench.cli.report import report
from moebench.cli.run import run
from moebench.cli.serve import serve
from moebench.cli.trace import trace
from moebench.cli.tune import tune
from moebench.errors import InputError, JobError

INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (InputError, JobError) as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(2 if isinstance(error, InputError) else 1)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of stdout has gone
        except (OSError, KeyboardInterrupt) as error:
            if _follows_interrupt(error):
                advice = " Finished records are safe; add --resume to go on." if self._resumes(context) else ""
                click.echo(f"\nInterrupted.{advice}", err=True)
                context.exit(INTERRUPTED)
            advice = " Finished records are safe; mend that, then use --resume." if self._resumes(context) else ""
            click.echo(f"Error: {error}.{advice}", err=True)
            context.exit(1)

    def _resumes(self, context: click.Context) -> bool:
        command = self.commands.get(context.invoked_subcommand or "")
        return command is not None and any(parameter.name == "resume" for parameter in command.params)


def _follows_interrupt(error: BaseException | None) -> bool:
    """Ctrl-C can land between any two steps of a library, whose clean-up may then close a file twice."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__))


@click.group(
    cls=_Commands,
    commands=[run, ab, tune, compare, history, report, post, doctor, listing, serve, trace],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(moebench.__version__, prog_name="moebench")
def cli() -> None:
    """Benchmark fused Mixture-of-Experts kernels, and turn base against PR into a verdict."""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII terminal has no ± or µ
    cli(prog_name="moebench")
