"""A pandas Categorical keeps its dtype and the order of its categories in `Dataset.table` and `Dataset.records`."""

import pandas as pd
import pytest

import ou_pymc as ou

TIPS = ["a", "b", "c", "d"]


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree.nwk").write_text("(((a:1,b:1):1,(c:1,d:1):1):1,unmeasured:3);")
    return ou.read_tree(tmp_path / "tree.nwk")


@pytest.mark.parametrize("categories", [[10, 2, 7], ["low", "mid", "high"], [2.5, 0.5, 1.5]])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("separate_tables", [False, True])
def test_load_keeps_categorical_dtype(tree, categories, ordered, row_count, separate_tables):
    group = pd.Categorical.from_codes([1, 0, 2, -1] * row_count, categories, ordered)
    table = pd.DataFrame({"y": range(4 * row_count), "group": group}, TIPS * row_count)
    tables = [table[["y"]], table[["group"]]] if separate_tables else table
    data = ou.load(tree, tables, "y", replicates=row_count > 1)
    for frame in [data.table, *([data.records] if row_count > 1 else [])]:
        assert frame["group"].cat.categories.tolist() == categories
        assert frame["group"].cat.ordered == ordered
    assert data.table["group"].cat.codes[[*TIPS, "unmeasured"]].tolist() == [1, 0, 2, -1, -1]


def test_missing_value_code_is_removed_without_sorting_categories(tree):
    group = pd.Categorical([3, -999, 1, 3], [3, -999, 1])
    data = ou.load(tree, pd.DataFrame({"y": range(4), "group": group}, TIPS), "y")
    assert data.table["group"].cat.categories.tolist() == [3, 1]


def test_replicates_in_multiple_categories_append_a_polymorphic_category(tree):
    group = pd.Categorical([2, 2, 1, 1, 2, 1, 1, 1], [2, 1])
    data = ou.load(tree, pd.DataFrame({"y": range(8), "group": group}, TIPS * 2), "y", replicates=True)
    assert data.table["group"].cat.categories.tolist() == [2, 1, "1&2"]
    assert data.table["group"][TIPS].tolist() == [2, "1&2", 1, 1]
