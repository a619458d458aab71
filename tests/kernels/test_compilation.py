"""Compiling in other processes: for other CPUs, without a cache, and into an empty one."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import skconv
from skconv._kernels import compiler

TESTS = Path(__file__).parents[1]

# One compiled loop and one codelet, in a variant that the first argument picks.
SMALL_SCRIPT = """
import sys, numpy as np, skconv
from skconv._kernels import codelets
pooler = getattr(skconv, sys.argv[1])()
print(pooler.fit_transform(np.arange(4.0).reshape(1, 2, 2)).item())
assert codelets.merge_cells(4, activation="identity", rule=pooler.statistics[0], narrow=False)
"""


def run_python(*arguments, directory=None, **environment):
    command, environment = [sys.executable, "-W", "error", *arguments], os.environ | environment
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def get_output(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def test_importing_skconv_does_not_import_numba():
    assert get_output("-c", "import sys, skconv; print('numba' in sys.modules)") == "False"


@pytest.mark.slow
def test_disabling_numba_is_named_as_the_cause():
    result = run_python("-c", SMALL_SCRIPT, "MeanPooler", NUMBA_DISABLE_JIT="1")
    assert "Unset NUMBA_DISABLE_JIT" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_kernels_pass_at_narrower_widths():
    def run(lanes, name, features):
        script = (
            "import sys, pytest; from skconv._kernels.compiler import LANES; "
            f"assert LANES == {lanes}; sys.exit(pytest.main(sys.argv[1:]))"
        )
        selection = (
            str(TESTS / "kernels" / "test_kernels.py"),
            "-k",
            "buffers or activations or saturated",
        )
        arguments = "-c", script, "-q", "-n", "0", "-p", "no:cacheprovider", *selection
        get_output(*arguments, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)

    targets = [(4, "generic", "")]
    if compiler.LANES == 16:  # on an AVX2 host, every other test is at that width
        targets.append((8, "haswell", "+avx,+avx2,+fma"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, *zip(*targets, strict=True)))


@pytest.mark.slow
def test_a_read_only_installation_works(tmp_path):
    package = tmp_path / "skconv"
    shutil.copytree(Path(skconv.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    # A file in place of each cache directory blocks even root, which ignores permissions.
    blocked = package / "_kernels" / "__pycache__"
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    script = SMALL_SCRIPT + f"assert skconv.__file__.startswith({str(tmp_path.resolve())!r})"
    assert get_output("-c", script, "MeanPooler", directory=tmp_path, **homes) == "1.5"
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
def test_workers_fill_an_empty_cache_at_once_and_later_ones_reuse_it(tmp_path):
    def run(pooler):
        return get_output("-c", SMALL_SCRIPT, pooler, NUMBA_CACHE_DIR=str(tmp_path))

    def list_cache_files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, ["MeanPooler", "MaxPooler", "MaxPooler"])) == [
            "1.5",
            "3.0",
            "3.0",
        ]
    before = list_cache_files()
    assert run("MaxPooler") == "3.0"
    assert len(before) == 4
    assert list_cache_files() == before


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")
def test_a_guard_page_stops_a_loop_that_reads_one_value_too_many():
    script = """
import resource, numpy as np
from guards import copy_with_guard
from skconv._kernels.pixels import rescale_rows
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
out, peaks = np.zeros((1, 6), "f4"), np.zeros(1, "i4")
rescale_rows(np.zeros((1, 6)), np.zeros(6), copy_with_guard(np.ones(5), "end"), out, peaks)
"""
    assert -run_python("-c", script, directory=TESTS).returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_only_costs_a_compile(tmp_path):
    def run(prelude=""):
        return get_output("-c", prelude + SMALL_SCRIPT, "MeanPooler", NUMBA_CACHE_DIR=str(tmp_path))

    if os.name == "posix":  # this file size limit simulates a full disk
        limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
        assert run(f"import sys; sys.dont_write_bytecode = True; {limit}") == "1.5"
    assert run() == "1.5"
    emptied, garbled = tmp_path.rglob("*.nbc")
    emptied.write_bytes(b"")
    code = garbled.read_bytes()
    damaged = code[:400] + bytes(200) + code[600:]  # still a valid pickle
    garbled.write_bytes(damaged)
    assert run() == "1.5"
    assert emptied.read_bytes()
    assert garbled.read_bytes() != damaged


@pytest.mark.slow
def test_read_only_and_strided_arrays_do_not_share_a_cache_file(tmp_path):
    script = """
import numpy as np
from skconv._kernels.pixels import rescale_rows
strided, frozen = np.arange(8.0).reshape(1, 8)[:, ::2], np.arange(4.0).reshape(1, 4)
frozen.flags.writeable = False
for flat in (strided, frozen):
    out = np.zeros((1, 4), "f4")
    rescale_rows(flat, np.zeros(4), np.ones(4), out, np.zeros(1, "i4"))
    assert (out == flat).all()
"""
    get_output("-c", script, NUMBA_CACHE_DIR=str(tmp_path))
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
