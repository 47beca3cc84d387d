"""The command line. Results go to standard output, progress and errors to standard error."""

import logging
import signal
import sys
import warnings
from typing import Any

import click

import cutlass_gen
from cutlass_gen.cli import cache, doctor, kernels, profile
from cutlass_gen.errors import Error, InputError
from cutlass_gen.profiler.progress import log


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar takes the stream over.
        print(record.getMessage(), file=sys.stderr, flush=True)


_HANDLER = _ToStandardError()


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        log.addHandler(_HANDLER)
        log.setLevel(logging.INFO)
        # A scheduler's SIGTERM then stops the children and keeps the measurements, as Ctrl-C does.
        earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
        ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, earlier))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
                return super().invoke(ctx)
        except Error as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(cutlass_gen.__version__, prog_name="cutlass-gen")
def main() -> None:
    """Generates, tunes and packages CUTLASS kernels.

    \b
    A WORKLOAD is a CSV, TOML or JSON file, or one operation inline:
      gemm m=1820 n=768 k=768 "epilogue=gelu(acc + bias)"
    """


for command in (kernels.generate, profile.profile, kernels.build, kernels.candidates, cache.cache, doctor.doctor):
    main.add_command(command)
