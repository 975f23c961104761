import csv
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.reporting import page
from ou_pymc.reporting.output import encode_csv, require_writable, write_report
from ou_pymc.reporting.page import report


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read_files(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


@pytest.fixture(scope="module")
def flower():
    return ou.example("flower")


@pytest.fixture(scope="module")
def bm_fit(flower):
    return ou.fit_ml(flower, ou.BM())


@pytest.mark.slow
def test_bayesian_report_orders_verdicts_tables_figures_and_methods(flower, tmp_path):
    data = flower.drop(flower.species[0])
    hypotheses = {"BM": ou.BM(), "OU2": ou.OU("rafflesiaceae"), "shifts": ou.Shifts(1)}
    fits = ou.fit(data, hypotheses, seed=4711, progress=False)
    comparison = ou.compare(fits, "evidence", refits=0)
    path = report(fits, tmp_path / "out", comparison=comparison)
    assert path == tmp_path / "out" / "report.html"
    parsed, best = ParsedReport(path), fits[comparison.best]
    verdicts = [comparison.answers["Pull"], best.convergence.describe()]
    verdicts += [check(best).verdict for check in (ou.adequacy, ou.sensitivity, ou.identifiability)]
    verdicts += [fits["shifts"].shift_map.verdict, "Table for a manuscript"]
    offsets = [parsed.text.index(phrase, parsed.text.index("Ranking.")) for phrase in verdicts[:3] + verdicts[-2:]]
    assert offsets == sorted(offsets)
    assert all(phrase in parsed.text[: offsets[-1]] for phrase in verdicts[:-1])
    assert all(link.startswith(("data:image/png", "#")) for link in parsed.links)
    assert parsed.text.index(comparison.answer) < offsets[0]
    methods = parsed.text.partition("We analysed")[2]
    assert 100 < len(methods.partition("References")[0].split()) <= 250
    for phrase in ("logarithms", flower.species[0], "seed 4711", "stationary", "Priors", "R-hat", "pymc 6", "Davis"):
        assert phrase in methods
    files = read_files(path.parent)
    figures = [content for name, content in files.items() if name.startswith("figures/")]
    assert len(figures) == sum(link.startswith("data:") for link in parsed.links) > 5
    assert all(content.startswith(b"%PDF") for content in figures)
    assert {"figures/2-OU2-optima.pdf", "tables/2-OU2-adequacy.csv", "tables/averaged.csv"} <= files.keys()
    summary = pd.read_csv(path.parent / "tables" / "2-OU2-summary.csv", index_col=0)
    np.testing.assert_allclose(summary["median"], fits["OU2"].summary()["median"])
    species = pd.read_csv(path.parent / "tables" / "species.csv", index_col=0)
    assert species.status.value_counts().to_dict() == {"analysed": 24, "dropped": 1}


def test_names_cannot_inject_html_formulas_or_paths(tmp_path):
    tree = ou.random_tree(20, 0)
    tree = ou.Tree(tree.parent, tree.length, [f"=<script>{i}</script>" for i in range(20)])
    regimes = ["@<i>a", "-1+<b>$"] * 10
    values = np.random.default_rng(0).normal(size=20) + np.tile([0, 9], 10)
    data = ou.load(tree, pd.DataFrame({'"><u>y': values, "<s>": regimes}, tree.tips), '"><u>y')
    names = ["../../up", "=<em>1", "=<em>1 ", "é"]
    fits = ou.fit_ml(data, dict(zip(names, [ou.BM(), ou.OU("<s>"), ou.NP("<s>"), ou.OU()], strict=True)))
    path = report(fits, tmp_path / "a" / "b")
    parsed = ParsedReport(path)
    assert not parsed.tags & {"script", "i", "b", "u", "s", "em"}
    assert all(name in parsed.text for name in [*names, *regimes, '"><u>y'])
    files = read_files(tmp_path)
    assert all(re.fullmatch(r"a/b/(report\.html|\.written|(tables|figures)/[\w-]+\.(csv|pdf))", n) for n in files)
    assert sum(name.endswith("summary.csv") for name in files) == 5  # includes the model that `compare` adds
    for table in path.parent.glob("tables/*.csv"):
        for cell in (cell for row in csv.reader(table.read_text("utf-8-sig").splitlines()) for cell in row):
            if cell.startswith(tuple("=+-@")):
                float(cell)


def test_csv_escapes_formulas_and_preserves_numbers():
    table = pd.DataFrame({"=c": ["-1.5", " =1", "-1+1", "a-b"], "n": -2.0}, pd.Index(["+a", "b", "c", "d"], name="@i"))
    assert list(csv.reader(encode_csv(table).decode("utf-8-sig").splitlines())) == [
        ["'@i", "'=c", "n"],
        ["'+a", "-1.5", "-2.0"],
        ["b", "' =1", "-2.0"],
        ["c", "'-1+1", "-2.0"],
        ["d", "a-b", "-2.0"],
    ]


def test_html_path_writes_one_file_and_requires_overwrite(bm_fit, tmp_path, monkeypatch):
    path = report(bm_fit, tmp_path / "one.html")
    assert list(tmp_path.iterdir()) == [path]
    path.write_text("earlier")
    with monkeypatch.context() as patch, pytest.raises(ou.InputError, match="already exists"):
        patch.setattr(page, "compare", None)  # The path must be rejected before `compare` is called.
        report(bm_fit, path)
    assert path.read_text() == "earlier"
    assert "maximum likelihood" in report(bm_fit, path, overwrite=True).read_text(encoding="utf-8")


@pytest.mark.slow
def test_unconverged_and_prior_only_warnings_precede_data_section(flower, tmp_path):
    for phrase, options in (("did NOT converge", {"draws": 30}), ("Prior only", {"prior_only": True})):
        fit = ou.fit(flower, ou.BM(), seed=1, progress=False, **options)
        text = ParsedReport(report(fit, tmp_path / "a.html", overwrite=True)).text
        assert text.index(phrase) < text.index("Tree:")


def test_overwrite_removes_only_unmodified_generated_files(tmp_path):
    path = tmp_path / "report.html"
    write_report(path, "old", {"tables/stale.csv": b"1", "tables/edited.csv": b"2", "figures/kept.pdf": b"3"})
    user_files = {"tables/edited.csv": b"by hand", "tables/mine.csv": b"4", "notes.txt": b"5"}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    write_report(path, "new", {"figures/kept.pdf": b"6"})
    files = read_files(tmp_path)
    del files[".written"]
    assert files == user_files | {"report.html": b"new", "figures/kept.pdf": b"6"}


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("step", range(7))
def test_failure_at_any_step_preserves_existing_results(tmp_path, monkeypatch, step, error):
    path = tmp_path / "report.html"
    write_report(path, "old", {"tables/a.csv": b"old"})
    original_files, calls, original_replace = read_files(tmp_path), iter(range(99)), Path.replace

    def replace_or_fail(source, target):
        if next(calls) == step:
            raise error
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises((ou.InputError, KeyboardInterrupt)):
        write_report(path, "new", {"tables/a.csv": b"new", "tables/b.csv": b"new"})
    assert read_files(tmp_path) == original_files


def test_invalid_output_paths_are_rejected(tmp_path):
    (tmp_path / "file").write_text("")
    (tmp_path / "folder.html").mkdir()
    for path in ("", None, tmp_path / "file", tmp_path / "file" / "a.html", tmp_path / "folder.html"):
        with pytest.raises(ou.InputError):
            require_writable(path, True)
    assert require_writable(tmp_path, False) == tmp_path / "report.html"
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "comparison.csv").write_text("")
    with pytest.raises(ou.InputError, match=r"comparison\.csv already exists"):
        require_writable(tmp_path, False)


def test_invalid_fits_and_mismatched_comparisons_are_rejected(flower, bm_fit, tmp_path):
    fits, other = {"BM": bm_fit}, ou.compare({"BM": ou.fit_ml(flower, ou.OU())})
    for argument, options in [
        ({}, {}),
        (flower, {}),
        (fits, {"comparison": other}),
        (fits, {"comparison": ou.compare(fits), "criterion": "bic"}),
    ]:
        with pytest.raises(ou.InputError):
            report(argument, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_output_module_does_not_import_matplotlib_or_arviz():
    code = "import sys, ou_pymc.reporting.output; assert not {'matplotlib', 'arviz_stats'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
