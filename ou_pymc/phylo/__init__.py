"""Trees, paintings and trait tables: the only layer that handles file formats."""

from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.examples import example
from ou_pymc.phylo.join import load
from ou_pymc.phylo.painting import Painting
from ou_pymc.phylo.read import as_tree, read_painting, read_paintings, read_tree, read_trees
from ou_pymc.phylo.simulate import random_tree
from ou_pymc.phylo.tables import read_table
from ou_pymc.phylo.traits import Traits
from ou_pymc.phylo.tree import Tree

__all__ = [
    "Dataset",
    "Painting",
    "Traits",
    "Tree",
    "as_tree",
    "example",
    "load",
    "random_tree",
    "read_painting",
    "read_paintings",
    "read_table",
    "read_tree",
    "read_trees",
]
