"""Update a docs page: each `<!-- name -->` block is replaced with the output of `name.section()`."""

import importlib
import re
import sys
import textwrap
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT.parent / "shared" / "data"
BLOCK_PATTERN = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def format_cell(value):
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def format_markdown(part):
    """Format a string as a paragraph, or a DataFrame or list of dicts as a table."""
    if isinstance(part, str):
        return textwrap.fill(" ".join(part.split()), 120, break_on_hyphens=False, break_long_words=False)
    table = part.reset_index() if isinstance(part, pd.DataFrame) else pd.DataFrame(part, dtype=object)
    rows = [table.columns, ["---"] * table.shape[1], *table.astype(object).to_numpy()]
    return "\n".join(f"| {' | '.join(map(format_cell, row))} |" for row in rows)


def rewrite_page(package, page):
    """Run the modules named in `sys.argv` (default: all). A block whose input files are missing is left unchanged."""
    path = ROOT / "docs" / page
    for name in sys.argv[1:] or BLOCK_PATTERN.findall(path.read_text()):
        try:
            text = "\n\n".join(map(format_markdown, importlib.import_module(f"{package}.{name}").section()))
        except FileNotFoundError as missing:
            print(f"{name}: skipped, because {missing} is missing.\n")
            continue
        print(f"{name}:\n{text}\n", flush=True)
        replacements = {name: f"<!-- {name} -->\n{text}\n<!-- end -->"}
        path.write_text(
            BLOCK_PATTERN.sub(
                lambda block, replacements=replacements: replacements.get(block[1], block[0]), path.read_text()
            )
        )


def get_data_path(name):
    """Return the path of `name` in the validation data beside the repository, or raise FileNotFoundError."""
    if not (DATA_DIRECTORY / name).exists():
        raise FileNotFoundError(f"../shared/data/{name}")
    return DATA_DIRECTORY / name
