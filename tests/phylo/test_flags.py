"""Every option that an input error suggests is available on the command line."""

import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.cli import main

TREE = "(((a:1,b:1)wet:1,(c:1.5,d:1.5)wet:0.5)wet:1,((e:1,f:1)dry:1,(g:0.5,h:0.5)dry:1.5)dry:1)wet;"
TABLE = pd.DataFrame(
    {
        "y": [1, 1.4, 2, 2.2, 5, 4, 3, 3.5],
        "v": 0.04,
        "mass": ["950", "1,310", "870", "2,200", "640", "1,050", "720", "990"],
        "depth": [-999, -999, -3000, -1200, -800, -20, -70, -400],
        "count": [1, 2, "n.d.", 4, 8, 7, 9, 5],
        "summer": ["wet", "wet", "dry", "wet", "dry", "dry", "wet", "dry"],
        "winter": ["wet", "dry", "wet", "wet", "dry", "dry", "dry", "dry"],
    },
    pd.Index(list("abcdefgh"), name="species"),
)


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv")
    save(TREE, "dated")
    save(TREE * 2, "sample")
    save("(a:0.1,b:0.3,((c:0.2,d:0.5):0.1,((e:0.1,f:0.3):0.2,(g:0.6,h:0.2):0.3):0.1):0.2);", "raxml")
    simmap = ou.Painting.from_clades(ou.read_tree("dated"), {"y": ["e", "h"]}, "x").to_simmap()
    save(simmap.replace("{y,1.0:x,0}", "{x,0.5:y,0.5}"), "reversed")


@pytest.mark.parametrize(
    ("arguments", "suggestion", "corrected_arguments", "expected_output"),
    [
        ("raxml --trait y", "(--rooted)", "raxml --trait y --rooted", "may not be dated"),
        ("sample --trait y", "(--clade NAME)", "sample --trait y --clade 2", "8 species"),
        ("dated --trait mass", "(--decimal .)", "dated --trait mass --decimal .", "to 2200"),
        ("dated --trait depth", "(--missing -999)", "dated --trait depth --missing -999", "6 species"),
        ("dated --trait depth", "(--missing with nothing", "dated --trait depth --missing", "8 species"),
        ("dated --trait count", "(--missing ...)", "dated --trait count --missing n.d.", "7 species"),
        ("dated", "(--trait)", "dated --trait y --variance v", "Mean standard error 0.2."),
        (
            "dated --trait y --regimes reversed",
            "(--root-first)",
            "dated --trait y --regimes reversed --root-first",
            "OU2",
        ),
        (
            "dated --trait y --regimes dated",
            "(--regimes COLUMN --nodes labels)",
            "dated --trait y --regimes winter --nodes labels --shift-point 0.5",
            "OU2",
        ),
    ],
)
def test_suggested_option_resolves_input_error(capsys, arguments, suggestion, corrected_arguments, expected_output):
    def run_compare(command_line):
        tree, *options = command_line.split()
        return main(["compare", tree, "t.csv", "--ml", *options])

    assert run_compare(arguments) == 1
    assert suggestion in capsys.readouterr().err
    assert run_compare(corrected_arguments) == 0
    assert expected_output in " ".join(capsys.readouterr().out.split())


def test_many_command_matches_python_api_for_node_labels():
    command_line = (
        "many dated t.csv --trait y --regimes winter --nodes labels --shift-point 0.5 --ml --workers 1 --out out"
    )
    assert main(command_line.split()) == 0
    data = ou.load("dated", "t.csv", "y")
    fit = ou.fit_ml(data, ou.OU(data.paint("winter", nodes="labels", shift_point=0.5)))
    assert pd.read_csv("out/fits.csv").query("model == 'OU2'").loglik.iloc[0] == pytest.approx(fit.loglik, abs=1e-6)
