"""Parsing of NEXUS blocks, and of the tree statements in NEXUS or Newick files."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from ou_pymc.errors import InputError, prefix_errors
from ou_pymc.phylo.names import select_by_title
from ou_pymc.phylo.newick import ParsedTree, parse_newick
from ou_pymc.phylo.text import COMMENT, MaskedText

_HEADER = re.compile(r"\s*#nexus", re.I)
_COMMAND = re.compile(r"((?:\s|\[\d+\]|#[^\n]*+)*+)(\w*)(.*)", re.S)
_THROUGH_LAST_END = re.compile(r".*\bend(?:block)?\s*;", re.I | re.S)
_CONTENT = re.compile(r"(?:^|;)\s*(?:begin\s+\w+|u?tree\s[^=\n]*=|matrix\s*$)", re.I | re.M)
_COUNT_HEADER = re.compile(r"\A\s*\d+(?:[ \t]+\d+)?[ \t]*\n")  # PAML/PHYLIP header: species and tree counts


@dataclass
class NexusBlock:
    """A NEXUS block. `title` comes from a TITLE command or from a `# name` line directly above the block."""

    kind: str
    title: str | None
    commands: list[tuple[str, str]] = field(default_factory=list)

    def get(self, command: str) -> str:
        """Return the body of `command` without comments, or "" if the block has no such command."""
        return next((COMMENT.sub("", body) for name, body in self.commands if name == command), "")


def is_nexus(text: str) -> bool:
    return bool(_HEADER.match(text))


def mask_nexus(text: str) -> MaskedText:
    """Mask `text`, discarding trailing text after the last block, such as a web server's notice or a note."""
    match = _THROUGH_LAST_END.match(text)
    return MaskedText(match[0] if match and not _CONTENT.search(text[match.end() :]) else text)


def iterate_blocks(source: MaskedText) -> Iterator[NexusBlock]:
    *statements, remainder = _HEADER.sub("", source.text, count=1).split(";")
    block = None
    for statement in statements:
        prefix, name, body = _COMMAND.findall(statement)[0]
        name = name.lower()
        if name == "begin" and block is None:
            titles = re.findall(r"#([^\n]*)", prefix)
            block = NexusBlock(COMMENT.sub("", body).strip().lower(), titles[-1].strip() if titles else None)
        elif block is None or name == "begin":
            if name or body:
                raise InputError(
                    f"{source.restore(name + body)[:40]!r} is out of place. Each NEXUS block runs from "
                    "'begin NAME;' to 'end;'."
                )
        elif name in ("end", "endblock"):
            yield block
            block = None
        elif name == "title":
            block.title = source.unquote_token(body.strip())
        else:
            block.commands.append((name, body))
    if "".join(_COMMAND.findall(remainder)[0][1:]).strip().lower() not in ("", "end", "endblock"):
        raise InputError(
            "the file stops in the middle of a command, before its semicolon. If it comes from a run that was "
            "interrupted, delete the unfinished last line."
        )
    if block is not None:  # output of a running analysis has no final 'end;'
        yield block


def parse_trees(text: str, tree_name: str | None = None) -> list[ParsedTree]:
    """Parse every tree in Newick, NEXUS or RevBayes trace text, or only the one called `tree_name`."""
    source = mask_nexus(text) if is_nexus(text) else MaskedText(text)
    statements = list(_iterate_nexus_statements(source) if is_nexus(text) else _iterate_newick_statements(source))
    if not statements:
        raise InputError("no tree was found. Give a Newick, NEXUS or SIMMAP tree file.")
    if tree_name is not None and len(statements) > 1:
        index, title = select_by_title(tree_name, [statement.name for statement in statements], "tree")
        statements = [replace(statements[index], name=title)]
    trees = []
    for number, statement in enumerate(statements, 1):
        with prefix_errors(f"tree {number}") if len(statements) > 1 else nullcontext():
            trees.append(statement.parse_tree(source))
    return trees


@dataclass
class TreeStatement:
    """One unparsed tree statement, with the TRANSLATE table and taxon labels that apply to it."""

    text: str
    name: str | None = None
    translate: dict[str, str] = field(default_factory=dict)
    taxa: list[str] = field(default_factory=list)
    simmap: bool = False

    def parse_tree(self, source: MaskedText) -> ParsedTree:
        tree = parse_newick(self.text, source, self.name)
        tips = _translate_labels(tree, self.translate, self.taxa) if self.translate or self.taxa else []
        tree.restore_spelling()
        # `Painting.write` puts the original names in the TAXA block, and names sanitized for phytools in the tree.
        if self.simmap and self.taxa and (unknown_tips := {tree.label[tip] for tip in tips} - set(self.taxa)):
            raise InputError(f"the tip {min(unknown_tips)!r} is not in the file's TAXA block. Spell it alike in both.")
        return tree


def _iterate_newick_statements(source: MaskedText) -> Iterator[TreeStatement]:
    text = _COUNT_HEADER.sub("", source.text)
    if re.match(r"Iteration\t", text):
        rows = text.splitlines()[1:]
        text = "\n".join(cell for row in rows for cell in row.split("\t") if "(" in cell)
    *statements, remainder = text.split(";")
    unterminated = COMMENT.sub("", remainder).strip()
    if unterminated.startswith("(") and remainder.count("(") == remainder.count(")") and not unterminated.endswith(":"):
        statements.append(remainder)  # only the final semicolon is missing
    elif unterminated:
        raise InputError(
            f"the text ends with {source.restore(remainder).strip()[-40:]!r}, where a tree ends with a "
            "semicolon. Is the file cut short, or not a tree?"
        )
    for statement in statements:
        if COMMENT.sub("", statement).strip():
            yield TreeStatement(statement)


def _iterate_nexus_statements(source: MaskedText) -> Iterator[TreeStatement]:
    taxa: list[str] = []
    for block in iterate_blocks(source):
        if block.kind == "taxa":
            taxa = _read_taxon_labels(block, source)
        elif block.kind in ("trees", "smptrees"):
            translate = _parse_translate_table(block.get("translate"), source)
            for command, body in block.commands:
                if command in ("tree", "utree"):
                    header, _, newick = body.partition("=")
                    name = source.unquote_token(COMMENT.sub("", header).strip().lstrip("* "))
                    if command == "utree":
                        newick = f"[{len(source.masked_strings)}]{newick}"
                        source.masked_strings.append("&U")
                    yield TreeStatement(newick, name, translate, taxa, simmap=block.kind == "smptrees")
                elif command != "translate" and "(" in body:
                    raise InputError(f"the TREES block has the command {command!r} where 'tree' belongs.")


def _read_taxon_labels(block: NexusBlock, source: MaskedText) -> list[str]:
    """Read TAXLABELS. ape writes one per line without quoting spaces; that form is detected by NTAX == line count."""
    text = block.get("taxlabels")
    lines = list(filter(None, map(str.strip, text.splitlines())))
    ntax_match = re.search(r"ntax\s*=\s*(\d+)", block.get("dimensions"), re.I)
    return list(map(source.unquote_token, lines if ntax_match and int(ntax_match[1]) == len(lines) else text.split()))


def _normalize_label(label: str) -> str:
    """Normalize the substitutions in unquoted Newick names: underscores for spaces, dashes for syntax characters."""
    return re.sub(r"[\s_(),:;-]+", " ", label).strip()


def _parse_translate_table(text: str, source: MaskedText) -> dict[str, str]:
    table: dict[str, str] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        tokens = entry.split(maxsplit=1)
        if len(tokens) != 2 or "\n" in tokens[1] or source.unquote_token(tokens[0]) in table:
            raise InputError(
                f"the TRANSLATE entry {source.restore(entry)[:60]!r} should be a new key, a name and a "
                "comma. Correct it in the file."
            )
        table[source.unquote_token(tokens[0])] = source.unquote_token(tokens[1])
    return table


def _translate_labels(tree: ParsedTree, translate: dict[str, str], taxa: list[str]) -> list[int]:
    """Resolve the tip labels in place and return the tip nodes.

    A label is a key of `translate`, a taxon name, or else a 1-based index into `taxa`. Labels of sampled ancestors
    (nodes with one child whose taxon is not a tip) are resolved in the same way.
    """
    names_by_number = {} if translate else {str(number): name for number, name in enumerate(taxa, 1)}
    names = names_by_number | {name: name for name in [*taxa, *translate.values()]} | translate
    child_counts = Counter(tree.parent[1:])
    tips = [node for node in range(len(tree.parent)) if node not in child_counts]
    if unknown_labels := {tree.label[node] for node in tips} - names.keys():
        spellings: dict[str, list[str]] = {}
        for taxon in set(names.values()):
            spellings.setdefault(_normalize_label(taxon), []).append(taxon)
        matches = {label: spellings.get(_normalize_label(label), []) for label in unknown_labels}
        names |= {label: candidates[0] for label, candidates in matches.items() if len(candidates) == 1}
    for node in tips:
        if tree.label[node] not in names:
            raise InputError(
                f"the tip {tree.label[node]!r} is not in the file's TRANSLATE table or TAXA block. "
                "Add it there, or export the tree again."
            )
        tree.label[node] = names[tree.label[node]]
    tip_names = {tree.label[node] for node in tips}
    for node, child_count in child_counts.items():
        if child_count == 1 and (name := names.get(tree.label[node])) and name not in tip_names:
            tree.label[node] = name
    return tips
