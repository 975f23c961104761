"""Command-line behaviour on encoding errors and write failures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import ou_pymc as ou
from ou_pymc.cli import main

MANY_ARGUMENTS = ["many", "tree.nwk", "traits.csv", "--trait", "δ13C", "--ml"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ou.example("flower")
    data.tree.write("tree.nwk")
    data.table.rename(columns={"diameter": "δ13C"}).to_csv("traits.csv")


def run_command(arguments, stdout=subprocess.PIPE, **environment):
    code = "import sys; from ou_pymc.cli import main; sys.exit(main())"
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment
    )


@pytest.mark.slow
def test_unencodable_characters_are_escaped():
    process = run_command(["compare", *MANY_ARGUMENTS[1:]], PYTHONIOENCODING="cp1252")
    assert process.returncode == 0
    assert b"\\u03b413C" in process.stdout


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
def test_stdout_on_full_disk_prints_one_line_error():
    with open("/dev/full", "w") as full_device:
        process = run_command(MANY_ARGUMENTS, full_device)
    assert process.returncode == 1
    assert process.stderr.endswith(b"ou-pymc: [Errno 28] No space left on device\n")


def test_output_directory_under_a_file_is_rejected(capsys):
    assert main([*MANY_ARGUMENTS, "--out", "traits.csv/out"]) == 1
    assert "ou-pymc: Cannot write" in capsys.readouterr().err


def simulate_full_disk(path):
    with open(path, "wb") as file:
        file.write(b"half")
    raise OSError(28, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "owner", "method", "failing"),
    [
        (MANY_ARGUMENTS, Path, "write_bytes", lambda path, content: simulate_full_disk(path)),
        (
            ["study", "--triples", "8", "--paintings", "1", "--subtrees", "2", "--workers", "1"],
            Figure,
            "savefig",
            lambda figure, path, **options: simulate_full_disk(path),
        ),
    ],
    ids=["many", "study"],
)
def test_full_disk_preserves_existing_table_and_figures(arguments, owner, method, failing, capsys, monkeypatch):
    assert main([*arguments, "--out", "out"]) == 0
    original_files = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr(owner, method, failing)
    assert main([*arguments, "--out", "out"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == original_files
