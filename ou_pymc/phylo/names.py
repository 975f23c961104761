"""Name matching for species, regimes and columns: exact first, then normalized, and never fuzzy."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ou_pymc.display import format_list
from ou_pymc.errors import InputError

_TAXONOMY_SUFFIX = re.compile(r"(?<=[a-z])[_ ][A-Z]+(?:IDAE|ACEAE)[_ ][A-Z]+$")
_REPLICATE_SUFFIX = re.compile(r"[-_. ](?:(?:r|rep|replicate|ind|sample)[-_. ]?)?\d+$", re.I)


def to_name(value: object) -> str:
    """Convert a label to a string, so that 0, 0.0 and "0" give the same name."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def require_single_name(value: object, kind: str) -> str:
    """Return `value` as one name. Raise for multiple names, since all but one would be ignored."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return to_name(value)
    names = [to_name(name) for name in value]
    if len(names) != 1 or isinstance(value, Mapping):
        raise InputError(f"Name one {kind}, not a {type(value).__name__} of {len(names)} ({format_list(names)}).")
    return names[0]


def normalize_name(name: str) -> str:
    """Normalize Unicode, case, whitespace and underscores, and remove an Open Tree suffix such as `_ott123`."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    name = " ".join(name.replace("_", " ").casefold().split())
    return re.sub(r" ott\d+$", "", name) if " ott" in name else name


def strip_taxonomy(name: str) -> str:
    """Normalize `name` without an uppercase family and order, as in VertLife's `Homo_sapiens_HOMINIDAE_PRIMATES`."""
    return normalize_name(_TAXONOMY_SUFFIX.sub("", name))


def strip_replicate_number(name: str) -> str:
    """Remove a replicate suffix such as `_2`, `.2` or `_rep2` from a sample name."""
    return _REPLICATE_SUFFIX.sub("", name)


def find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, occurrence_count in Counter(names).items() if occurrence_count > 1]


def format_duplicate_header(name: str, column_number: int) -> str:
    """Return a unique name for a column whose header is duplicated. `column_number` is 1-based."""
    return f"{name} (column {column_number})"


class NameLookup:
    """Constant-time lookup by exact or normalized spelling. `names_by_spelling` maps each spelling to its name."""

    def __init__(self, names_by_spelling: Mapping[str, str]) -> None:
        self.names_by_spelling = names_by_spelling
        self.spellings_by_key: dict[str, list[str]] = {}

    def find(self, name: str, kind: str) -> str:
        if name in self.names_by_spelling:
            return self.names_by_spelling[name]
        if not self.spellings_by_key:
            spellings_by_key: dict[str, list[str]] = {}
            for spelling in self.names_by_spelling:
                spellings_by_key.setdefault(normalize_name(spelling), []).append(spelling)
            self.spellings_by_key = spellings_by_key
        if candidates := self.spellings_by_key.get(normalize_name(name)):
            return self.names_by_spelling[candidates[find_name_index(name, candidates, kind)]]
        duplicate_pattern = re.compile(re.escape(name) + r" \(column \d+\)", re.I)
        if duplicates := [
            repr(spelling) for spelling in self.names_by_spelling if duplicate_pattern.fullmatch(spelling)
        ]:
            raise InputError(f"There is more than one {kind} called {name}. Name one of {format_list(duplicates)}.")
        raise _build_unknown_name_error([name], list(self.names_by_spelling), kind)


def match_names(names: Sequence[str], valid_names: Sequence[str]) -> np.ndarray:
    """Return the index of each name in `valid_names`, or -1. Raise if two spellings match the same entry."""
    index_by_name = {name: index for index, name in enumerate(valid_names)}
    indices = [index_by_name.get(name, -1) for name in names]
    for normalize in (normalize_name, strip_taxonomy):
        if -1 not in indices:
            break
        name_by_index = dict(zip(indices, names, strict=True))
        indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(valid_names):
            indices_by_key.setdefault(normalize(name), []).append(index)
        for i, name in enumerate(names):
            if indices[i] < 0 and (candidates := indices_by_key.get(normalize(name))):
                if len(candidates) > 1:
                    options = " or ".join(repr(valid_names[index]) for index in candidates[:5])
                    raise InputError(f"{name!r} could be {options}. Spell it exactly as one of them.")
                if name_by_index.setdefault(candidates[0], name) != name:
                    raise InputError(
                        f"{name_by_index[candidates[0]]!r} and {name!r} both match {valid_names[candidates[0]]!r}. "
                        "Spell them alike if they are the same, or else rename one."
                    )
                indices[i] = candidates[0]
    return np.array(indices, dtype=np.int64)


def suggest_names(names: Sequence[str], valid_names: Sequence[str], max_count: int = 10) -> list[tuple[str, str]]:
    """Return (name, suggestion) pairs for the first few `names`; each costs one pass over `valid_names`."""
    name_by_key = {normalize_name(name): name for name in valid_names}
    search_limit = max(1, min(len(names), 20_000 // max(len(valid_names), 1)))
    pairs = [
        (name, name_by_key[close_match])
        for name in names[:search_limit]
        for close_match in difflib.get_close_matches(normalize_name(name), name_by_key, n=1, cutoff=0.85)
    ]
    return pairs[:max_count]


def find_name_indices(names: Iterable[object] | object, valid_names: Sequence[str], kind: str) -> np.ndarray:
    """Return the indices in `valid_names` of one name or a collection of names. Raise if any is missing."""
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    requested_names = [to_name(name) for name in (names if is_collection else [names])]  # type: ignore[attr-defined]
    indices = match_names(requested_names, valid_names)
    if missing_names := [name for name, index in zip(requested_names, indices, strict=True) if index < 0]:
        raise _build_unknown_name_error(missing_names, valid_names, kind)
    return indices


def _build_unknown_name_error(missing_names: Sequence[str], valid_names: Sequence[str], kind: str) -> InputError:
    suggestions = [repr(suggestion) for _, suggestion in suggest_names(missing_names, valid_names)]
    hint = (
        f"Did you mean {format_list(suggestions)}?" if suggestions else f"Choose from {format_list(valid_names, 20)}."
    )
    return InputError(f"There is no {kind} called {format_list([repr(name) for name in missing_names])}. {hint}")


def find_name_index(name: object, valid_names: Sequence[str], kind: str) -> int:
    """Return the index in `valid_names` of exactly one name."""
    return int(find_name_indices(require_single_name(name, kind), valid_names, kind)[0])


def select_by_title(name: str | None, titles: Sequence[str | None], kind: str) -> tuple[int, str]:
    """Return the index and display name of the tree or data block whose title, or else 1-based number, is `name`."""
    valid_names = [title or str(number) for number, title in enumerate(titles, 1)]
    if name is None:
        raise InputError(
            f"there are {len(valid_names)} {kind}s ({format_list(valid_names)}). Pick one with clade=NAME."
        )
    name = require_single_name(name, kind)
    if name not in valid_names and name.isdecimal() and 1 <= int(name) <= len(valid_names):
        return int(name) - 1, name
    index = find_name_index(name, valid_names, kind)
    if valid_names.count(valid_names[index]) > 1:
        raise InputError(
            f"more than one {kind} is called {valid_names[index]}. Pick one by its number with clade=NAME."
        )
    return index, valid_names[index]
