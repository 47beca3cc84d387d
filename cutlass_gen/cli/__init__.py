"""The command line. Results go to standard output, progress and errors to standard error."""

import contextlib
import logging
import os
import signal
import sys
import warnings
from functools import partial
from typing import Any

import click

import cutlass_gen
from cutlass_gen.cli import cache, doctor, kernels, profile, selftest
from cutlass_gen.core.errors import Error, InputError, log


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar takes the stream over.
        with contextlib.suppress(OSError):  # Progress that nobody can read is no reason to stop.
            print(record.getMessage(), file=sys.stderr, flush=True)


_HANDLER = _ToStandardError()


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except OSError as error:
            # Python would try the unwritten output again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(f"Error: {error.filename or 'cannot write the output'}: {error.strerror or error}")

    def invoke(self, ctx: click.Context) -> Any:
        log.addHandler(_HANDLER)
        log.setLevel(logging.INFO)
        # A scheduler's signal or a closed terminal then keeps the measurements, as Ctrl-C does. nohup still works.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                ctx.call_on_close(partial(signal.signal, number, signal.signal(number, signal.default_int_handler)))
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
    A WORKLOAD is a CSV, TOML or JSON file, a model's .pt2, or one operation inline:
      gemm m=1820 n=768 k=768 "epilogue=gelu(acc + bias)"
    """


for command in (kernels.generate, profile.profile, kernels.build, kernels.weights, kernels.candidates, cache.cache):
    main.add_command(command)
main.add_command(doctor.doctor)
main.add_command(selftest.selftest)
