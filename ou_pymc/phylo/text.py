"""Lexical helpers shared by the file formats: numbers, quoted strings and comments."""

import os
import re

from ou_pymc.errors import InputError

MAX_TIPS = 1_000_000

NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d+)?|[-+]?(?:inf|nan)\b", re.I | re.A)
COMMENT = re.compile(r"\[(\d+)\]")
_QUOTE_OR_COMMENT = re.compile(r"""'(?<=[\w.-]')(?P<apostrophe>)|'(?:[^'\n]|'')*+'|"[^"\n]*"|\[[^\[\]]*\]|['"\[\]]""")
_BRACKET = re.compile(r"[\[\]]")
_UNQUOTED_NAME = re.compile(r"[A-Za-z0-9_.]+")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def quote_name(name: str) -> str:
    """Quote `name` for Newick or NEXUS, if it needs quoting."""
    return name if _UNQUOTED_NAME.fullmatch(name) else "'" + name.replace("'", "''") + "'"


class MaskedText:
    """Text with each quoted string replaced by `'i'` and each comment by `[i]`, so all punctuation is syntax.

    `i` indexes `masked_strings`. An apostrophe inside an unquoted name does not open a string; it is encoded as `"`,
    which cannot otherwise occur in the masked text.
    """

    def __init__(self, text: str) -> None:
        self.masked_strings: list[str] = []
        parts, offset = [], 0
        while match := _QUOTE_OR_COMMENT.search(text, offset):
            start, end = match.span()
            if match.lastgroup == "apostrophe":
                parts += [text[offset:start], '"']
                offset = end
                continue
            if end == start + 1:
                end = _find_nested_comment_end(text, start)
            delimiter, content = text[start], text[start + 1 : end - 1]
            index = len(self.masked_strings)
            parts += [text[offset:start], f"[{index}]" if delimiter == "[" else f"'{index}'"]
            self.masked_strings.append(content.replace("''", "'") if delimiter == "'" else content)
            offset = end
        self.text = "".join([*parts, text[offset:]])

    def unquote_token(self, token: str) -> str:
        """Return the original text of `token`, without quotes."""
        return self.restore(token, quotes="") if "'" in token or '"' in token else token

    def comments(self, fragment: str) -> list[str]:
        return [self.masked_strings[int(index)] for index in COMMENT.findall(fragment)]

    def restore(self, fragment: str, quotes: str = "'") -> str:
        """Return the original text of `fragment`, without comments."""
        return re.sub(
            r"\"|'(\d+)'",
            lambda match: quotes + self.masked_strings[int(match[1])] + quotes if match[1] else "'",
            COMMENT.sub("", fragment),
        )


def _find_nested_comment_end(text: str, start: int) -> int:
    if text[start] == "[":
        depth = 0
        for bracket in _BRACKET.finditer(text, start):
            depth += 1 if bracket[0] == "[" else -1
            if depth == 0:
                return bracket.end()
    line = text.count("\n", 0, start) + 1
    raise InputError(
        f"the {text[start]} on line {line}, at {text[max(start - 15, 0) : start + 25]!r}, has no partner. "
        "Is the file cut short? Within quotes an apostrophe is doubled, as in 'd''Orbigny'."
    )
