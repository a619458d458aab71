"""Messages, progress bars, and the checks of options and output paths that precede any work."""

import contextlib
import os
import re
import shlex
import sys
import zipfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from skconv._utils.atomic_writes import is_same_file_as_any, open_atomic
from skconv._utils.errors import InputError, Parameter
from skconv._utils.progress import create_progress_bar

# The first bytes of each output format.
_SIGNATURES = {
    ".npy": rb"\x93NUMPY",
    ".csv": rb"row,path|path,label,prediction,",
    ".html": rb"<!doctype html>",
    ".onnx": rb"\x08.\x12\x06skconv",
}


def print_message(*parts: object, sep: str = " ") -> None:
    """Print a line. If the pipe is closed, as by ``| head``, the command still writes its file."""
    try:
        print(*parts, sep=sep, flush=True)
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    """Discard all further output, including what Python flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def format_option(parameter: Parameter) -> str:
    """Return the command-line option that corresponds to a parameter of the library."""
    name, value = parameter
    if name in ("check_values", "band_names"):
        return "--no-check"
    if name == "trusted":
        return " ".join(f"--trust {shlex.quote(type_name)}" for type_name in value)
    option = f"--{name.replace('_', '-')}"
    if value is ...:
        return option
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    # argparse takes a value such as -1e+30 for an option, unless it is attached.
    return (
        f"{option}={text}"
        if text.startswith("-")
        else f"{option} {'none' if value is None else text}"
    )


def format_error(error: object) -> str:
    """Return the message of an error or of a log record, in the terms of the command line."""
    if isinstance(error, InputError):
        return error.format_message(format_option)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, str | ValueError | OSError | ImportError | Warning):
        return str(error)
    return f"{type(error).__name__}: {error}"


def print_diagnostic(level: str, message: object) -> None:
    """Print a message to standard error."""
    print(f"skconv: {level}: {format_error(message)}", file=sys.stderr)


def print_warning(message: object) -> None:
    """Print a warning."""
    print_diagnostic("warning", message)


def is_interactive() -> bool:
    """Return whether standard error is a terminal, on which progress bars are shown."""
    return sys.stderr.isatty()


def show_progress(task: str, total: int, unit: str = "image") -> Any:
    """Return a progress bar that shows only on a terminal."""
    return create_progress_bar(task, total, unit, is_interactive())


def reject_options(args: Namespace, names: Iterable[str], reason: str) -> None:
    """Raise an error for the first of the options `names` that is given, since it has no effect."""
    for name in names:
        if (value := getattr(args, name, None)) is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


class _DryRunComplete(Exception):
    """Aborts a trial write."""


def check_output(output: Path, suffix: str, inputs: Iterable[Path | None]) -> None:
    """Reject, before any work is done, an `output` that cannot be written or would lose data.

    It may replace only a file that is no input, and that has the `suffix` or the content of its
    own format.
    """
    if is_same_file_as_any(output, filter(None, inputs)):
        raise ValueError(f"{output} is one of the inputs. Choose another name for the output.")
    has_other_name = output.is_file() and output.suffix.lower() != suffix
    if has_other_name and output.stat().st_size and not _has_format(output, suffix):
        raise ValueError(
            f"{output} is not a {suffix} file, and would be replaced. Choose a new name."
        )
    with contextlib.suppress(_DryRunComplete), open_atomic(output):
        raise _DryRunComplete


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path | None]) -> None:
    """Apply `check_output` to the outputs that are given, by suffix, and reject equal paths."""
    paths = {suffix: path for suffix, path in outputs.items() if path}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ValueError(f"The outputs {', '.join(paths)} each need a file of their own.")
    for suffix, path in paths.items():
        check_output(path, suffix, inputs)


def _has_format(path: Path, suffix: str) -> bool:
    if suffix == ".skops":
        return zipfile.is_zipfile(path) and zipfile.Path(path, "schema.json").exists()
    with path.open("rb") as file:
        return bool(re.match(_SIGNATURES[suffix], file.read(32), re.DOTALL))
