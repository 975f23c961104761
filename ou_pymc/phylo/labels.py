"""Regimes from inner node labels, as in OUwie and slouch, and reconciling a painting's tips with a table."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from ou_pymc.display import format_list
from ou_pymc.errors import InputError
from ou_pymc.phylo.names import normalize_name, to_name
from ou_pymc.phylo.painting import Painting
from ou_pymc.phylo.states import States, normalize_state_code
from ou_pymc.phylo.tree import Tree

# If more columns than this contain a painting's regimes, as gene counts contain 0 and 1, none is selected.
MAX_MATCHING_COLUMNS = 10


def paint_from_labels(tree: Tree, source: str) -> Painting:
    """Paint `tree` from its inner labels. A tip's label is its name, so it inherits its parent's regime."""
    if not tree.inner_labels:
        raise InputError(
            "The tree has no labels on its inner nodes. Load the tree that has them, or leave out "
            'nodes="labels" to reconstruct the regimes from the tips.'
        )
    labels = np.array([normalize_state_code(label) for label in tree.inner_labels], dtype=object)
    inner_regimes = np.delete(labels, tree.tip_nodes).tolist()
    labels[tree.tip_nodes] = labels[tree.parent[tree.tip_nodes]]
    if len(unlabelled_nodes := np.flatnonzero(labels == "")):
        raise InputError(
            f"{tree.branch_name(unlabelled_nodes[0])} has no label naming its regime. Give every inner node one."
        )
    if len(set(inner_regimes)) > max(len(inner_regimes) // 2, 5):
        raise InputError(
            f"the node labels ({format_list(inner_regimes)}) look like names or support values, not regimes. "
            "If they are regimes, write them as [&regime=NAME] comments."
        )
    return replace(Painting.from_nodes(tree, labels, source), unstated=(tree.num_children == 0).astype(float))


def paint_from_labels_and_states(tree: Tree, states: States) -> Painting:
    """Paint inner nodes from the labels of `tree` and tips from `states`. A node's regime covers its branch."""
    painting = paint_from_labels(tree, "the tree's node labels")
    label_regimes, column_regimes = set(map(normalize_name, painting.regimes)), set(map(normalize_name, states.names))
    is_off_by_one = _are_codes(states.names) and label_regimes == {str(int(name) + 1) for name in column_regimes}
    if is_off_by_one or not label_regimes & column_regimes:
        raise InputError(
            f"The tree's labels ({format_list(painting.regimes)}) are not the regimes of {states.column} "
            f"({format_list(states.names)}). Name the regimes alike in both, or choose another column."
        )
    return _set_tip_regimes(painting, states)


def apply_shift_point(painting: Painting, shift_point: float) -> Painting:
    """Move each change from the start of its branch to the fraction `shift_point` of its length."""
    if not (isinstance(shift_point, Real) and 0 <= shift_point <= 1):
        raise InputError(f"The shift point is a fraction of a branch's length, from 0 to 1, not {shift_point!r}.")
    if not shift_point:
        return painting
    tree, node_regimes = painting.tree, np.array(painting.regimes, dtype=object)[painting.node_regime]
    source = f"{painting.source}, with changes {shift_point:.0%} of the way down their branches"
    parent_regimes = node_regimes[np.maximum(tree.parent, 0)]
    parent_painting = painting.rebuilt(tree, np.arange(tree.num_nodes), parent_regimes, tree.length, source=source)
    return parent_painting.ending_in(node_regimes, 1 - shift_point)


def find_regime_columns(
    table: pd.DataFrame, regimes: frozenset[str], read_states: Callable[[str], States]
) -> list[States]:
    """Return the `States` of the columns that contain one of the normalized `regimes`, or two if they are numeric."""
    codes = [int(regime) for regime in regimes if regime.removeprefix("-").isdecimal()]
    min_match_count = min(2, len(regimes)) if codes else 1
    names = [
        name
        for name, column in table.select_dtypes(exclude="number").items()
        if len(regimes & {normalize_name(normalize_state_code(to_name(cell))) for cell in column.unique()})
        >= min_match_count
    ]
    if codes:
        numeric = table.select_dtypes("number")
        values = np.sort(numeric.to_numpy(float, na_value=np.nan), axis=0)
        match_counts = np.sum([(values == code).any(axis=0) for code in codes], axis=0)
        # A column with more levels holds counts, not states.
        has_few_levels = (values[1:] > values[:-1]).sum(axis=0) <= 2 * len(regimes)
        names += numeric.columns[(match_counts >= min_match_count) & has_few_levels].tolist()
    state_columns = []
    for name in names:
        with suppress(InputError):  # it is not a column of states
            state_columns.append(read_states(name))
        if codes and len(state_columns) > MAX_MATCHING_COLUMNS + 1:  # over the limit even if one is the trait
            break
    return state_columns


def reconcile_painting(painting: Painting, columns: Sequence[States]) -> Painting:
    """Fill in the unspecified tip regimes of `painting`, or record the tips that the table contradicts.

    `columns` are those with any of its regimes. One shared name may be a coincidence, and codes such as 1 and 2 occur
    in any count data, so a column of codes is selected only if it agrees at a majority of tips.
    """
    regimes = set(map(normalize_name, painting.present_names))
    matching_columns = [
        states for states in columns if len(regimes & set(map(normalize_name, states.names))) >= min(2, len(regimes))
    ]
    candidates = []
    for states in matching_columns if len(matching_columns) <= MAX_MATCHING_COLUMNS else []:
        tips = _find_contradicted_tips(painting, states)
        if not _are_codes(states.names) or 2 * len(tips) < (~states.allowed.all(axis=1)).sum():
            candidates.append((states, tips))
    if painting.unstated is not None and columns:
        if len(matching_columns) > 1 or not candidates:
            raise InputError(
                f"The painting from {painting.source} gives the tips no regimes, and they could be those of "
                f"{format_list([states.column for states in matching_columns or columns], 10)}. Say which: load the "
                'labelled tree, and use data.paint(column, nodes="labels").'
            )
        return _set_tip_regimes(painting, matching_columns[0])
    contradiction = ""
    if candidates and all(tips for _, tips in candidates):
        states, tips = min(candidates, key=lambda pair: len(pair[1]))
        contradiction = (
            f"It contradicts the column {states.column} in {len(tips):,} species: {format_list(sorted(tips))}."
        )
    return painting if contradiction == painting.contradiction else replace(painting, contradiction=contradiction)


def _are_codes(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _get_current_names(painting: Painting, states: States) -> np.ndarray:
    """Return the current name in `painting` of each of `states.names`."""
    current_names = {normalize_name(old): new for old, new in painting.present_names.items()}
    return np.array([current_names.get(normalize_name(name), name) for name in states.names], dtype=object)


def _compute_tip_agreement(painting: Painting, states: States) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of allowed states (tips, states), and whether each tip's regime is allowed or unconstrained."""
    allowed = states.allowed[states.species.get_indexer(painting.tree.tips)]
    name_matches = np.array(painting.regimes, dtype=object)[:, None] == _get_current_names(painting, states)
    tip_matches = name_matches[painting.node_regime[painting.tree.tip_nodes]]
    return allowed, (allowed & tip_matches).any(axis=1) | allowed.all(axis=1)


def _find_contradicted_tips(painting: Painting, states: States) -> list[str]:
    return [painting.tree.tips[tip] for tip in np.flatnonzero(~_compute_tip_agreement(painting, states)[1])]


def _set_tip_regimes(painting: Painting, states: States) -> Painting:
    """Set the tip regimes from `states`. A tip keeps its parent's regime if that is allowed or its state is missing."""
    tree, names = painting.tree, _get_current_names(painting, states)
    allowed, agrees = _compute_tip_agreement(painting, states)
    if ambiguous_tips := [tree.tips[tip] for tip in np.flatnonzero(~agrees) if len(set(names[allowed[tip]])) > 1]:
        raise InputError(
            f"{states.column} has several states for {format_list(ambiguous_tips)}, and none is the regime of the "
            "parent. Give each of these species one state."
        )
    regimes = np.array(painting.regimes, dtype=object)[painting.node_regime]
    regimes[tree.tip_nodes[~agrees]] = names[allowed[~agrees].argmax(axis=1)]
    notes = ["This history is taken as known."]
    if ambiguous_count := int((allowed.sum(axis=1) > 1).sum()):
        notes.append(f"The parent's regime was used for {ambiguous_count:,} species with no state or several.")
    if ancestral_regimes := sorted(set(painting.regimes) - set(names)):
        notes.append(f"The column lacks {format_list(ancestral_regimes)}.")
    return replace(
        painting.ending_in(regimes, 1.0 if painting.unstated is None else painting.unstated),
        source=f"{painting.source} and, for the tips, the column {states.column}",
        uncertainty=" ".join(notes),
    )
