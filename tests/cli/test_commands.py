"""End-to-end tests of the command line."""

import subprocess
import sys

import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.cli import main
from ou_pymc.display import format_number


@pytest.fixture
def files(tmp_path, monkeypatch):
    data = ou.example("anoles")
    monkeypatch.chdir(tmp_path)
    data.tree.write("tree.nwk")
    data.paint("ecomorph").write("history.tre")
    perch = data.table.ecomorph.map({"CG": "crown", "TC": "crown", "Tw": "twig"}).fillna("ground")
    data.table.assign(perch=perch).to_csv("traits.csv")
    perch.to_csv("perches.csv")
    return ["tree.nwk", "traits.csv"]


def test_help_does_not_import_numerical_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", "from ou_pymc.cli import main; main(['--help'])"],
        capture_output=True,
        text=True,
    )
    assert "demo" in process.stdout
    assert not any(name in process.stderr for name in (" pymc", "numba", "pandas"))


def test_demo_prints_comparison_and_writes_report(capsys, tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert all(
        phrase in output for phrase in ("log(length) differs among regimes", "higher in CG than in", "No fault found")
    )
    assert output.index("95% interval") < output.index("log_evidence")
    assert "NOT converge" not in output
    assert (tmp_path / "report.html").exists()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err


def test_demo_with_ml_prints_aicc(capsys):
    main(["demo", "--ml"])
    output, data = capsys.readouterr().out, ou.example("anoles").with_trait("SVL")
    assert all(format_number(ou.fit_ml(data, hypothesis).aicc) in output for hypothesis in (ou.BM(), ou.OU("ecomorph")))


def test_draws_option_is_forwarded_and_advice_names_the_flag(files, capsys, tmp_path):
    arguments = [*files, "--trait", "SVL", "--draws", "20"]
    assert main(["compare", *arguments, "--no-shifts"]) == 0
    output = capsys.readouterr()
    assert "--draws N" in " ".join(output.out.split())
    assert "draws/s" not in output.err
    assert main(["many", *arguments, "--out", "many"]) == 0
    assert pd.read_csv(tmp_path / "many" / "fits.csv").ess_bulk.max() < 200
    assert main(["compare", *arguments, "--ml"]) == 1


@pytest.mark.parametrize(
    ("regimes", "models"),
    [
        ("perch", ["OU3", "OU2 crown+twig"]),
        ("perches.csv", ["OU3"]),
        ("history.tre", ["OU6"]),
        ("history.tre --merge CG=TC GB=TG Tr=TG", ["OU3", "OU2 TC+Tw"]),
    ],
)
def test_regimes_option_accepts_column_table_or_painting(files, capsys, regimes, models):
    assert main(["compare", *files, "--trait", "hindlimb", "--ml", "--regimes", *regimes.split()]) == 0
    output = capsys.readouterr().out
    assert all(f"\n{model} " in output for model in models)


@pytest.mark.slow
def test_shifts_command_runs_bayesian_and_stepwise_searches(files, capsys, tmp_path):
    assert main(["shifts", *files, "--trait", "SVL", "--draws", "250", "--out", "found"]) == 0
    assert "placement" in capsys.readouterr().out
    assert ou.read_tree(tmp_path / "found" / "shifts.nex").num_tips == 82
    assert main(["shifts", *files, "--trait", "SVL", "--stepwise"]) == 0
    assert "add the ancestor of" in capsys.readouterr().out


@pytest.mark.slow
def test_many_and_study_commands_write_output_files(files, capsys, tmp_path):
    assert main(["many", *files, "--trait", "SVL", "nothing", "TL", "--regimes", "perch", "--ml", "--out", "many"]) == 0
    assert "Failed: nothing" in capsys.readouterr().out
    assert set(pd.read_csv(tmp_path / "many" / "fits.csv").trait) == {"SVL", "nothing", "TL"}
    assert main(["study", "--triples", "8", "--paintings", "1", "--subtrees", "2", "--out", "study"]) == 0
    assert len(list((tmp_path / "study").glob("figure-*.pdf"))) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.nwk traits.csv --trait SVL", "absent.nwk"),
        ("tree.nwk traits.csv --trait SLV", "SVL"),
        ("tree.nwk traits.csv --trait hindlimb --log", "no logarithm"),
        ("tree.nwk traits.csv --trait SVL --regimes tree.nwk", "tree.nwk"),
        ("tree.nwk traits.csv --trait SVL --criterion aicc", "--ml"),
    ],
)
def test_invalid_input_prints_one_line_and_returns_1(files, capsys, arguments, message):
    assert main(["compare", *arguments.split()]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


def test_zero_distance_error_suggests_noise_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree.nwk").write_text("(((a:0,b:0):1,(c:0.5,d:0.5):0.5):1,((e:1,f:1):0.5,(g:1,h:1):0.5):0.5);")
    pd.Series([1, 1.4, 2, 2.2, 5, 4, 3, 3.5], list("abcdefgh"), name="y").rename_axis("species").to_csv("traits.csv")
    arguments = ["compare", "tree.nwk", "traits.csv", "--ml"]
    assert main(arguments) == 1
    assert "(--noise)" in capsys.readouterr().err
    assert main([*arguments, "--noise"]) == 0


@pytest.mark.slow
def test_commands_accept_multiple_traits(files, capsys):
    traits = ["--trait", "SVL", "LAM", "--log-only", "LAM"]
    assert main(["compare", *files, *traits, "--regimes", "history.tre", "--pull", "each", "--ml"]) == 0
    assert main(["shifts", *files, "--trait", "SVL", "--convergent", "--stepwise"]) == 1
    output = capsys.readouterr()
    assert all(phrase in output.out for phrase in ("SVL, log(LAM)", "half_life[SVL]", "OU6 independent", "Traits:"))
    assert "--convergent is for the Bayesian fit" in output.err
