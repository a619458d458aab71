"""The ZIP archive of a skops file: its library, its unpacked size, and edits to its schema."""

import copy
import functools
import importlib
import io
import json
import math
import sys
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

# `save` does not compress, so its files unpack to about their own size, however large they are.
MAX_EXPANSION_RATIO = 20
MIN_SIZE_LIMIT = 100_000_000  # bytes that any file may unpack to

type Node = dict[str, Any]


@functools.cache
def import_skops_io() -> Any:
    """Return ``skops.io``, without importing an installed PyTorch, Dask or pytest.

    skops lists all estimators, for which scikit-learn imports each of its subpackages that it can.
    That takes seconds with its wrappers of those libraries.
    """
    names = {f"sklearn.externals.array_api_compat.{name}" for name in ("torch", "dask", "cupy")}
    names = (names | {"pytest"}) - sys.modules.keys()
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        return importlib.import_module("skops.io")
    finally:
        for name in names:
            sys.modules.pop(name, None)


def check_unpacked_size(file: BinaryIO) -> None:
    """Raise ValueError if loading `file` would unpack more bytes than the limit for its size."""
    limit = max(MIN_SIZE_LIMIT, MAX_EXPANSION_RATIO * file.seek(0, io.SEEK_END))
    with zipfile.ZipFile(file) as archive:
        sizes = _measure_members(archive, limit)
        member_names = {}

        def record_reference(node: Node) -> None:
            # skops reads a member again for each node, unless the node repeats another's id.
            if isinstance(name := node.get("file"), str):
                member_names[node.get("__id__") or object(), name] = name

        json.loads(archive.read("schema.json"), object_hook=record_reference)
    _check_limit(sum(sizes[name] for name in member_names.values()), limit)


def _check_limit(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"it unpacks to {size:,} bytes or more, and the limit is {limit:,}: the larger of "
            f"{MIN_SIZE_LIMIT:,} bytes and {MAX_EXPANSION_RATIO} times the size of the file."
        )


def _measure_members(archive: zipfile.ZipFile, limit: int) -> dict[str, int]:
    """Return the unpacked size of each member, including the archives of sparse matrices."""
    sizes = {}
    total_size = sum(info.file_size for info in archive.infolist())
    for info in archive.infolist():
        _check_limit(total_size, limit)
        _check_declared_size(archive, info)
        nested_size = 0
        with archive.open(info) as member:
            signature = member.read(len(np.lib.format.MAGIC_PREFIX))
            member.seek(0)
            if signature == np.lib.format.MAGIC_PREFIX:
                _check_array_header(member, info.file_size)
            elif signature.startswith(b"PK\x03\x04"):
                nested_size = sum(_measure_members(zipfile.ZipFile(member), limit).values())
        sizes[info.filename] = info.file_size + nested_size
        total_size += nested_size
    return sizes


def _check_declared_size(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
    """Raise if a compressed member is larger than it declares."""
    if info.compress_type == zipfile.ZIP_STORED:
        return
    if info.compress_type != zipfile.ZIP_DEFLATED:  # zipfile bounds the output of no other method
        raise zipfile.BadZipFile(f"{info.filename} has compression method {info.compress_type}.")
    extended_info = copy.copy(info)
    extended_info.file_size += 1
    with archive.open(extended_info) as member:
        if len(member.read(extended_info.file_size)) > info.file_size:
            raise zipfile.BadZipFile(f"{info.filename} is larger than it declares.")


def _check_array_header(member: Any, member_size: int) -> None:
    """Raise if an .npy header declares more bytes than the member has, which NumPy allocates."""
    if np.lib.format.read_magic(member) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(member)
    if not 0 <= math.prod(shape) * dtype.itemsize <= member_size:
        raise zipfile.BadZipFile(f"{member.name} is too short for shape {shape}.")


def edit_schema(file: BinaryIO, edit_node: Callable[[Node], Node]) -> BinaryIO:
    """Apply `edit_node` to each JSON object of the schema. Return `file` if none changes."""
    with zipfile.ZipFile(file) as source:
        text = source.read("schema.json")
        schema = json.loads(text, object_hook=edit_node)
        if schema == json.loads(text):
            return file
        with zipfile.ZipFile(edited_file := io.BytesIO(), "w") as destination:
            for name in set(source.namelist()) - {"schema.json"}:
                destination.writestr(name, source.read(name))
            destination.writestr("schema.json", json.dumps(schema, indent=2))
    return edited_file
