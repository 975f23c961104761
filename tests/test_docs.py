"""Every Python block of the manual runs, its links resolve, and the reference lists every public name."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import ou_pymc as ou

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def format_nexus_matrix(datatype, values):
    rows = "\n".join(f"{name} {value}" for name, value in values.items())
    return (
        f"#NEXUS\nbegin data; dimensions ntax={len(values)} nchar=1; "
        f"format datatype={datatype}; matrix\n{rows}\n;\nend;"
    )


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Write the input files of the manual's examples, derived from the anoles data."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    data = ou.example("anoles")
    diets = {"CG": "browser", "TC": "browser", "Tw": "grazer", "TG": "mixed", "GB": "mixed", "Tr": "mixed"}
    table = pd.DataFrame(
        {"mass": data.table.SVL, "tail": data.table.TL, "se": 0.01, "diet": data.table.ecomorph.map(diets)}
    )
    table.to_csv("traits.csv")
    data.tree.write("tree.nwk")
    data.paint("ecomorph").relabel(diets).write("history.simmap")
    for name, trees in (("posterior.nex", [f"state{i}" for i in range(14)]), ("trees.nex", ["picidae"])):
        lines = "\n".join(f"tree {tree} = {data.tree.to_newick()}" for tree in trees)
        Path(name).write_text(f"#NEXUS\nbegin trees;\n{lines}\nend;")
    for name in ("size.nex", "traits.nex"):
        Path(name).write_text(format_nexus_matrix("continuous", table.mass))
    Path("diet.nex").write_text(format_nexus_matrix("standard", table.diet.astype("category").cat.codes))
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, example_files):
    namespace = {}
    for block in extract_code_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8"))
    ):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8") + (ROOT / "docs" / "plots.md").read_text(
        encoding="utf-8"
    )
    assert [name for name in ou.__all__ if not re.search(rf"`{name}\b", text)] == []
    assert all(getattr(ou, name) for name in ou.__all__)
