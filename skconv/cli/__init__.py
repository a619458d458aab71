"""The ``skconv`` command: a thin layer over the library."""

import atexit
import gc
import io
import logging
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence

from skconv.cli._output import discard_output, print_diagnostic, print_warning
from skconv.cli._parser import build_parser

__all__ = ["main"]

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Parameters
    ----------
    argv : list of str, default=None
        The arguments after the program's name. None takes them from ``sys.argv``.

    Returns
    -------
    int
        The exit status.
    """
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not be encodable in the locale
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    logging.getLogger("tifffile").setLevel(logging.ERROR)  # it warns about each float GeoTIFF
    logger = logging.getLogger("skconv")
    logger.addHandler(handler := _DiagnosticHandler(logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_warning(message)
            _import_command(args.command, owns_process=argv is None)(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard_output()
        return PIPE_CLOSED
    except Exception as error:
        if error.args != ("",):  # else the command has printed it
            print_diagnostic("error", error)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0


def _import_command(name: str, *, owns_process: bool) -> Callable[..., None]:
    """Return the function `name`, and keep the garbage collector from scanning the libraries.

    Their objects live as long as the process, and scanning them takes a quarter of a short run.
    """
    if not owns_process:
        return pkgutil.resolve_name(name)
    atexit.register(gc.freeze)
    gc.disable()
    try:
        return pkgutil.resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()


class _DiagnosticHandler(logging.Handler):
    """Prints the log records of the library as warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage() if record.args else record.msg)
