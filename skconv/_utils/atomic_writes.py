"""Atomic file writes: a failure leaves the existing file unchanged."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

type PathLike = str | os.PathLike[str]


def is_same_file_as_any(output: PathLike, files: Iterable[PathLike]) -> bool:
    """Return whether `output` is one of the `files`, under any name."""
    target = Path(output)
    return target.exists() and any(Path(file).exists() and target.samefile(file) for file in files)


def read_file_stamp(path: PathLike) -> tuple[int, ...]:
    """Return the size and the timestamps of a file, or nothing if it is not on this machine."""
    try:
        status = Path(path).stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextlib.contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that is renamed to `path` once it is complete and flushed to disk."""
    with create_atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextlib.contextmanager
def create_atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield the path of an empty temporary file, and rename it to `path` on success."""
    target = Path(path).resolve()
    _check_target(target, path)
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    # 50 characters of any script fit in the 255 bytes that a file name may have.
    temporary_path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(8)}.partial")
    try:
        # A new file follows the umask, and a replacement is private until it gets the old mode.
        temporary_path.touch(0o666 if mode is None else 0o600, exist_ok=False)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if mode is not None:
            temporary_path.chmod(mode)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError) and _is_write_error(error, temporary_path):
            raise _prefix_error(error, f"Cannot write {path}") from error
        raise
    try:
        temporary_path.replace(target)
    except OSError as error:
        prefix = f"The finished result is kept as {temporary_path}, but cannot be renamed to {path}"
        raise _prefix_error(error, prefix) from error


def _check_target(target: Path, path: PathLike) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a regular file.")
    # A rename would ignore the file's protection. `os.access` ignores it too for an administrator.
    if not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(
            f"Cannot write {path}: it is write-protected. Choose another name, or make it writable."
        )


def _is_write_error(error: OSError, path: Path) -> bool:
    """Return whether `error` came from writing `path`, and not from reading an input."""
    if error.filename is None:
        return not isinstance(error, FileNotFoundError)
    return str(error.filename) == str(path)


def _prefix_error(error: OSError, prefix: str) -> OSError:
    message = f"{prefix}: {error.strerror or error}"
    return OSError(message) if error.errno is None else OSError(error.errno, message)
