"""Rendering of results as the same text and tables in a terminal, in Jupyter and in the report."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd

type Part = str | pd.DataFrame

MAX_ROWS, WIDTH = 60, 110


class Result:
    """An object that renders as a title followed by paragraphs and tables."""

    def parts(self) -> list[Part]:
        """The title, then paragraphs and tables in reading order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(_render_text(part) for part in self.parts())

    def _repr_html_(self) -> str:
        title, *rest = self.parts()
        return f"<div><h4>{escape(str(title))}</h4>{''.join(_render_html(part) for part in rest)}</div>"


@dataclass(frozen=True, repr=False)
class TextResult(Result):
    content: list[Part]

    def parts(self) -> list[Part]:
        return self.content


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or with one decimal if 100 <= |value| < 1e7."""
    return f"{value:.1f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_list(names: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and append the number omitted."""
    shown = ", ".join(str(name) for name in names[:max_count])
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count} more"


def _render_text(part: Part) -> str:
    if isinstance(part, str):
        return textwrap.fill(part, WIDTH, break_on_hyphens=False, break_long_words=False)
    return part.to_string(float_format=format_number, na_rep="", max_rows=MAX_ROWS)


def _render_html(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    return part.to_html(float_format=format_number, na_rep="", max_rows=MAX_ROWS, border=0)
