"""An HTML document builder for escaped text, tables and figures, with their accompanying files."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from io import BytesIO
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ou_pymc.display import Part, Result, TextResult
from ou_pymc.reporting.output import encode_csv

DPI = 120
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 80rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
p, blockquote { max-width: 56rem } blockquote { font-size: 1.15rem; margin: 1rem 0 1.5rem }
h1 { font-size: 1.7rem } h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc } h4 { margin-bottom: .3rem }
nav a { margin-right: 1rem; color: #0072B2 } img { max-width: 100%; display: block; margin: 1.2rem 0 }
div { overflow-x: auto } table { border-collapse: collapse; font-size: .78rem; margin: .6rem 0 }
th, td { padding: .2rem .4rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
thead tr:last-child th { border-bottom: 1px solid #777 } td { font-variant-numeric: tabular-nums }
.pass, .fault, .note { border-left: 4px solid #999; padding: .3rem .8rem; margin: .5rem 0; background: #f6f6f6 }
.pass { border-color: #0072B2; background: #f0f7fb } .fault { border-color: #D55E00; background: #fdf3ec }
@media print { body { font-size: 10pt } nav { display: none } table { font-size: .6rem } div { overflow: visible }
               img, tr, .pass, .fault, .note { break-inside: avoid } h2, h3, h4 { break-after: avoid } }
"""


@dataclass
class Document:
    """If `include_files` is true, `files` collects each table as CSV and each figure as PDF."""

    title: str
    include_files: bool
    body: list[str] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    def add_section(self, title: str) -> None:
        self.body.append(f'<h2 id="section-{len(self.sections)}">{escape(title)}</h2>')
        self.sections.append(title)

    def add_text(self, text: str, tag: str = "p") -> None:
        self.body.append(f"<{tag}>{escape(text)}</{tag}>")

    def add_verdict(self, topic: str, text: str, ok: bool | None = None) -> None:
        css_class = "note" if ok is None else "pass" if ok else "fault"
        self.body.append(f'<p class="{css_class}"><strong>{escape(topic)}.</strong> {escape(text)}</p>')

    def add_passage(self, title: str, *parts: Part) -> None:
        self.body.append(TextResult([title, *parts])._repr_html_())

    def add_result(self, result: Result) -> None:
        self.body.append(result._repr_html_())

    def add_table(self, name: str, table: pd.DataFrame) -> None:
        if self.include_files:
            self.files[f"tables/{name}.csv"] = encode_csv(table)

    def add_figure(self, name: str, plot: Callable[..., Any], *arguments: Any) -> None:
        figure, png_buffer, pdf_buffer = Figure(), BytesIO(), BytesIO()
        plot(*arguments, ax=figure)
        figure.savefig(png_buffer, format="png", dpi=DPI)
        source = f"data:image/png;base64,{b64encode(png_buffer.getvalue()).decode()}"
        width = round(96 * figure.get_figwidth())
        self.body.append(f'<img alt="{escape(figure.get_suptitle())}" width="{width}" src="{source}">')
        if self.include_files:
            figure.set_layout_engine("none")  # Reuse the PNG layout; `bbox_inches` accommodates the wider PDF text.
            figure.savefig(pdf_buffer, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
            self.files[f"figures/{name}.pdf"] = pdf_buffer.getvalue()

    def render_html(self) -> str:
        links = " ".join(f'<a href="#section-{i}">{escape(title)}</a>' for i, title in enumerate(self.sections))
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        return "\n".join(
            [
                '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
                f"<title>{escape(self.title)}</title>\n<style>{STYLE}</style>\n</head>\n<body>",
                f"<h1>{escape(self.title)}</h1>\n<nav>{links}</nav>",
                *self.body,
                "</body>\n</html>\n",
            ]
        )
