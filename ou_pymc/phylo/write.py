"""Writing of tree files that ape and phytools can read, and whose names round-trip through this package.

Neither R package follows the quoting rules: ape keeps quotes as part of a Newick name, and phytools splits a quoted
name at spaces and commas. If a name must be sanitized for them, a comment stores the original.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ou_pymc.files import PathLike, replace_atomically
from ou_pymc.phylo.text import quote_name

NEXUS_SUFFIXES = (".nex", ".nexus")

_PUNCTUATION = re.compile(r"""[()\[\]{}:;,'"=\\]|[^\S ]|^ | \Z""")


def is_nexus_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() in NEXUS_SUFFIXES


def sanitize_newick_names(names: Sequence[str]) -> dict[str, str]:
    """Map each name to its Newick form: spaces become underscores, unless any name requires quoting."""
    if any(map(_PUNCTUATION.search, names)):
        return {name: quote_name(name) if " " in name or _PUNCTUATION.search(name) else name for name in names}
    return _sanitize_uniquely(names, lambda name: name.replace(" ", "_"))


def sanitize_simmap_names(tips: Sequence[str], regimes: Sequence[str]) -> dict[str, str]:
    """Map each name to a form without punctuation, which phytools cannot parse. Regimes may keep their spaces."""
    regime_only_names = set(regimes) - set(tips)

    def sanitize_name(name: str) -> str:
        sanitized = _PUNCTUATION.sub("_", name) or "_"
        return sanitized if name in regime_only_names else sanitized.replace(" ", "_")

    return _sanitize_uniquely([*tips, *regimes], sanitize_name)


def _sanitize_uniquely(names: Iterable[str], sanitize_name: Callable[[str], str]) -> dict[str, str]:
    spelling = {name: sanitize_name(name) for name in names}
    used_names = set(spelling)
    for name, sanitized in spelling.items():
        if sanitized != name:
            while sanitized in used_names:
                sanitized += "_"
            used_names.add(sanitized)
            spelling[name] = sanitized
    return spelling


def format_nexus(newick: str, tips: Sequence[str], name: str | None, simmap: Mapping[str, str] | None = None) -> str:
    """Wrap `newick`, whose tips are numbered from 1, in NEXUS. `simmap` holds a painting's sanitized names."""
    labels = "".join(f"\t\t{quote_name(tip)}\n" for tip in tips)
    block, format_name = ("trees", quote_name) if simmap is None else ("smptrees", simmap.__getitem__)
    translate_table = ",\n".join(f"\t\t{number} {format_name(tip)}" for number, tip in enumerate(tips, 1))
    return (
        f"#NEXUS\nbegin taxa;\n\tdimensions ntax={len(tips)};\n\ttaxlabels\n{labels}\t;\nend;\n"
        f"begin {block};\n\ttranslate\n{translate_table}\n\t;\n\ttree {quote_name(name or 'tree1')} = [&R] "
        f"{newick}\nend;"
    )


def save_text(path: PathLike, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")
