"""The cache of compiled kernels, and `get_core_count`."""

import builtins
import importlib
import io
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from ou_pymc.compilation.digests import compute_source_digest
from ou_pymc.threads import get_core_count

SOURCE = """
from numba import types
from ou_pymc.compilation.decorators import callback, kernel

@kernel
def double(x):
    return 2 * x

def _triple(x):
    return 3 * x

triple = callback(types.float64(types.float64), _triple)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "little.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def reimport_kernels():
    """Import the test kernels again, discarding their in-memory compiled code."""
    sys.modules.pop("little", None)
    return importlib.import_module("little")


def count_cache_hits():
    """Check the results of `double` and `triple`, and return how many of them were loaded from the cache."""
    module = reimport_kernels()
    assert (module.double(2.0), module.triple.ctypes(2.0)) == (4.0, 6.0)
    return module.double.stats.cache_hits.total() + module.triple.cache_hits


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True, capture_output=True)


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:500] + bytes(100) + b[600:]],
    ids=["empty", "cut", "overwritten"],
)
def test_corrupt_cache_file_is_recompiled_and_replaced(cache, corrupt):
    assert (count_cache_hits(), count_cache_hits()) == (0, 2)
    for path, content in read_files(cache).items():
        path.write_bytes(corrupt(content))
    assert (count_cache_hits(), count_cache_hits()) == (0, 2)


def test_kernels_run_with_unwritable_cache(cache, tmp_path):
    (tmp_path / "__pycache__").touch()  # A regular file at the directory's path blocks writes even for root.
    cache.touch()
    code = "import little, ou_pymc; print(little.double(2), ou_pymc.example('flower').n)"
    process = run_python(code, HOME=str(cache), XDG_CACHE_HOME=str(cache), NUMBA_CACHE_DIR="", PYTHONPATH=str(tmp_path))
    assert process.stdout.split() == [b"4", b"25"]


def test_cpu_targets_use_disjoint_cache_files(cache, tmp_path):
    cache_paths = []
    for name, environment in (("own", {}), ("generic", {"NUMBA_CPU_NAME": "generic"})):
        directory = tmp_path / name
        run_python(
            "import little; little.double(2)", NUMBA_CACHE_DIR=str(directory), PYTHONPATH=str(tmp_path), **environment
        )
        cache_paths.append({path.relative_to(directory) for path in read_files(directory)})
    assert cache_paths[0] & cache_paths[1] == set()
    assert list(map(len, cache_paths)) == [2, 2]


def test_each_signature_is_cached_separately(cache):
    read_only = np.ones(2)
    read_only.flags.writeable = False
    arguments = [1, 1.5, np.ones(2), np.ones(4)[::2], read_only]
    for expected_hits in (0, len(arguments)):
        double = reimport_kernels().double
        for argument in arguments:
            np.testing.assert_array_equal(double.compile((numba.typeof(argument),))(argument), 2 * argument)
        assert double.stats.cache_hits.total() == expected_hits


@pytest.mark.parametrize(("quota", "threads", "expected"), [("300000", 64, 3), ("max", 64, 16), ("300000", 2, 2)])
def test_core_count_respects_cgroup_quota(monkeypatch, quota, threads, expected):
    quota_path, original_exists, original_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_path or original_exists(path))
    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, *a, **k: io.StringIO(f"{quota} 100000") if path == quota_path else original_open(path, *a, **k),
    )
    assert get_core_count() == expected


def test_method_dispatches_to_kernel_in_unimported_module():
    """As in a worker of `pm.sample`. The kernel's TypeError for missing arguments shows that dispatch succeeded."""
    script = """
import importlib, sys
from ou_pymc.kernels.relaxed.methods import draw_shift_sizes
kind = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
draw_shift_sizes(kind._make(kind._fields))
"""
    for data_type in (
        ("ou_pymc.kernels.scalar.likelihood", "LikelihoodData"),
        ("ou_pymc.kernels.lines.regression_messages", "RegressionShiftData"),
    ):
        process = subprocess.run([sys.executable, "-c", script, *data_type], capture_output=True, text=True)
        assert "TypeError: not enough arguments" in process.stderr


@pytest.mark.parametrize("error_type", ["MemoryError", "KeyboardInterrupt"])
def test_exception_while_linking_propagates_to_caller(cache, tmp_path, error_type):
    (tmp_path / "nested.py").write_text(f"{SOURCE}\n@kernel\ndef quadruple(x):\n    return double(double(x))\n")
    script = f"""
import nested
from ou_pymc.compilation import linking

def fail(*arguments):
    raise {error_type}("injected")

original, linking._compile_to_address = linking._compile_to_address, fail
try:
    nested.quadruple(1.0)
except {error_type} as error:
    print(error)
linking._compile_to_address = original
print(nested.quadruple(1.0))
"""
    assert run_python(script, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])).stdout.split() == [
        b"injected",
        b"4.0",
    ]


@pytest.mark.parametrize("file_name", ["linking.py", "code_cache.py", "decorators.py"])
def test_cache_key_depends_on_code_generation_modules(monkeypatch, file_name):
    module, read_text = "ou_pymc.kernels.scalar.gaussian_tree", Path.read_text
    original_digest = compute_source_digest(module)
    compute_source_digest.cache_clear()
    monkeypatch.setattr(Path, "read_text", lambda path, **k: read_text(path, **k) + "#" * (path.name == file_name))
    edited_digest = compute_source_digest(module)
    compute_source_digest.cache_clear()
    assert edited_digest != original_digest
