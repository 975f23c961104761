"""`fit_many` fits many traits from a table that is read once."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou

TREE = ou.random_tree(30, seed=1)
BM = {"BM": ou.BM()}


def make_gene_table(column_count):
    values = np.random.default_rng(1).lognormal(size=(column_count, 30)).T
    table = pd.DataFrame(values, pd.Index(TREE.tips, name="species")).add_prefix("g")
    return table.assign(diet=["a", "a", "b"] * 10, family=["x"] * 15 + ["y"] * 15, se=0.01)


def fit_many(table, hypotheses=BM, **options):
    return ou.fit_many(TREE, table, hypotheses, **{"ml": True, "progress": False, "workers": 1} | options)


def get_logliks(table, *keys):
    return table.groupby([*keys, "model"]).loglik.first()


def test_file_is_read_once_even_if_first_traits_are_invalid(tmp_path, monkeypatch):
    path, opened_paths, original_open = tmp_path / "genes.csv", [], open
    make_gene_table(3).to_csv(path)

    def record_open(file, *arguments, **keywords):
        opened_paths.append(str(file))
        return original_open(file, *arguments, **keywords)

    monkeypatch.setattr("builtins.open", record_open)
    table = fit_many(path, traits=["absent", "diet", "g0", "g1"])
    assert opened_paths.count(str(path)) == 1
    assert list(table.trait[table.error != ""]) == ["absent", "diet"]


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "family"])
def test_memory_per_trait_is_independent_of_table_width(tmp_path, by):
    def measure_peak_per_trait(column_count):
        table = make_gene_table(column_count)
        tracemalloc.start()
        fit_many(table, traits=list(table)[:column_count], by=by, out=tmp_path / str(column_count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes / column_count

    measure_peak_per_trait(2)
    assert measure_peak_per_trait(80) < 1.3 * measure_peak_per_trait(20)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_tasks_receive_columns_used_by_hypotheses(workers):
    table, traits = make_gene_table(5), ["g0", "g1", "g2", "g3"]
    loading = {"se": dict.fromkeys(traits, "se"), "log": True}
    sources = [table.drop(columns="diet"), table[["diet"]]]
    hypotheses = {
        "OU2": ou.OU("table2:diet"),
        "slope": ou.BM(predictors=["log(G4)"]),
        "maps": ou.OU(ou.Stochastic("diet", size=3, guided=False)),
    }
    actual = get_logliks(fit_many(sources, hypotheses, traits=traits, loading=loading, workers=workers), "trait")
    for trait in traits:
        for name, fit in ou.fit_ml(ou.load(TREE, sources, trait, **loading), hypotheses).items():
            assert actual[trait, name] == pytest.approx(fit.loglik, abs=1e-8)


def test_hypothesis_factory_receives_every_column_of_its_group():
    def build_hypotheses(data):
        assert list(data.table) == list(table)
        assert tuple(data.table.index) == data.tree.tips
        return {"OU2": ou.OU(data.paint("diet")), "slope": ou.BM(predictors=["g2"])}

    table = pd.concat([make_gene_table(3), make_gene_table(3).assign(g0=lambda t: t.g0 + 0.1, g1=lambda t: t.g1 * 1.2)])
    rows = fit_many(table, build_hypotheses, traits=["g0", "g1"], by="family", loading={"replicates": True})
    for trait in ("g0", "g1"):
        data = ou.load(TREE, table, trait, replicates=True).subtree(TREE.tips[15:])
        for name, fit in ou.fit_ml(data, build_hypotheses(data)).items():
            assert get_logliks(rows, "clade", "trait")["y", trait, name] == pytest.approx(fit.loglik, abs=1e-8)


def test_resume_detects_changes_only_in_used_columns(tmp_path):
    table, options = make_gene_table(3), {"hypotheses": {"OU2": ou.OU("diet")}, "traits": ["g0", "g1"], "out": tmp_path}
    first = fit_many(table, **options)
    pd.testing.assert_frame_equal(fit_many(table.assign(g2=0.0), **options), first)
    for changed in (table.assign(g1=table.g2), table.assign(diet=table.family)):
        with pytest.raises(ou.InputError, match="other settings"):
            fit_many(changed, **options)


def test_traits_accepts_column_index():
    table = make_gene_table(2)
    assert list(fit_many(table, traits=table.columns[:2]).trait.unique()) == ["g0", "g1"]


def test_resume_of_format_1_directory_raises_with_explanation(tmp_path):
    settings = {"format": 1, "study": "Traits", "seed": 0, "keys": "0", "inputs": "0", "ml": True, "criterion": "0"}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    with pytest.raises(ou.InputError, match=r"another version.*read_results"):
        fit_many(make_gene_table(2), traits=["g0", "g1"], out=tmp_path)


def test_node_label_painting_takes_tip_states_from_table(tmp_path):
    (tmp_path / "tree.nwk").write_text("(((a:1,b:1)x:1,(c:1,d:1)y:1)x:1,((e:1,f:1)y:1,(g:1,h:1)x:1)y:1)x;")
    values = {"one": [1, 4, 3, 5, 4, 6, 1, 2.0], "two": np.sin(np.arange(8)), "error": 0.04}
    table = pd.DataFrame(values | {"diet": list("xyyyyyxx")}, list("abcdefgh"))
    painting = ou.read_painting(tmp_path / "tree.nwk")
    loading = {"variance": {"one": "error", "two": "error"}}
    options = {"traits": ["one", "two"], "ml": True, "loading": loading, "progress": False}
    rows = ou.fit_many(tmp_path / "tree.nwk", table, {"NP": ou.NP(painting)}, **options)
    expected = ou.fit_ml(ou.load(tmp_path / "tree.nwk", table, "one", variance="error"), ou.NP("diet"))
    assert rows.query("trait == 'one' and model == 'NP'").loglik.iloc[0] == pytest.approx(expected.loglik)
