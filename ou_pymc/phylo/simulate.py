"""Random trees for tests, benchmarks and simulation studies."""

import numpy as np

from ou_pymc.errors import InputError
from ou_pymc.phylo.tree import Tree

SHAPES = ("yule", "balanced", "ladder", "polytomous")


def random_tree(num_tips: int, seed: int | np.random.Generator | None = None, shape: str = "yule") -> Tree:
    """Generate an ultrametric tree of height 1 with tips t1, t2, ...

    Parameters
    ----------
    num_tips : at least 2.
    seed : the same seed gives the same tree.
    shape : "yule", a pure-birth tree seen just before its next split; "polytomous", one whose nodes are merged with
        their parents half of the time; or "balanced" or "ladder", with evenly spaced nodes.

    Returns
    -------
    A `Tree`.
    """
    if shape not in SHAPES or num_tips < 2:
        raise InputError(f"A random tree needs at least 2 tips and a shape among {', '.join(SHAPES)}.")
    rng = np.random.default_rng(seed)
    # An ultrametric tree is determined by the age of the split between each tip and the next.
    split_numbers = np.arange(1, num_tips)
    if shape == "ladder":
        ages = split_numbers[::-1].astype(float)
    elif shape == "balanced":
        ages = np.log2(split_numbers & -split_numbers) + 1
    else:
        ages = rng.permutation(np.cumsum(rng.exponential(1 / (split_numbers + 1))[::-1]))
    ages = (ages / ages.max()).tolist()
    root, left, right = _build_cartesian_tree(ages)
    is_collapsed = (rng.random(num_tips) < (0.5 if shape == "polytomous" else 0)).tolist()
    parent: list[int] = []
    length: list[float] = []
    stack = [(root, -1, 1.0)]
    while stack:
        split, parent_node, age = stack.pop()
        if split < 0 or split == root or not is_collapsed[split]:
            node_age = ages[split] if split >= 0 else 0.0
            parent.append(parent_node)
            length.append(age - node_age)
            parent_node, age = len(parent) - 1, node_age
        if split >= 0:
            stack += [(right[split], parent_node, age), (left[split], parent_node, age)]
    return Tree(np.array(parent), np.array(length), tuple(f"t{tip + 1}" for tip in range(num_tips)))


def _build_cartesian_tree(ages: list[float]) -> tuple[int, list[int], list[int]]:
    """Build the Cartesian tree of `ages`: return the oldest split, and each split's children, with -1 for a tip."""
    left, right = [-1] * len(ages), [-1] * len(ages)
    stack: list[int] = []
    for split, age in enumerate(ages):
        while stack and ages[stack[-1]] < age:
            left[split] = stack.pop()
        if stack:
            right[stack[-1]] = split
        stack.append(split)
    return stack[0], left, right
