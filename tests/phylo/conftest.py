import numpy as np
import pytest

from ou_pymc.phylo import Painting, Tree

NAMES = ["Homo sapiens", "d'Orbigny", "a,b", "x[1]", "12", "p:q;", "(z)", "{w}", 'say "no"', "Ñandú", "A_b"]


@pytest.fixture
def save(tmp_path):
    def save_file(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save_file


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def awkward(rng):
    """A tree with polytomies, one-child nodes, zero-length branches, fossil tips and names that require quoting."""
    parent, path = [-1, 0], [0, 1]
    for node in range(2, rng.integers(20, 40)):
        path = path[: max(1, len(path) - rng.choice([0, 0, 1, 1, 3]))]
        parent.append(path[-1])
        path.append(node)
    length = rng.exponential(size=len(parent)) * (rng.random(len(parent)) > 0.15)
    length[0] = 0
    tip_count = len(parent) - len(set(parent[1:]))
    names = [*NAMES, *(f"t{i}" for i in range(tip_count))][:tip_count]
    return Tree(parent, length, rng.permutation(names).tolist())


@pytest.fixture
def history(awkward, rng):
    """A painting of the edge-case tree, with changes at nodes and inside branches."""
    segment_counts = np.append(1, rng.integers(1, 4, awkward.num_nodes - 1))
    node = np.repeat(np.arange(awkward.num_nodes), segment_counts)
    length = (
        np.concatenate([rng.dirichlet(np.ones(segment_count)) for segment_count in segment_counts])
        * awkward.length[node]
    )
    return Painting.from_segments(awkward, node, rng.choice(["0", "wet, warm", "it's"], len(node)), length)


@pytest.fixture
def shuffled(rng):
    """A function that returns a tree with randomly ordered children, and each node's original index."""

    def shuffle_children(tree, scale=1.0):
        original_nodes, stack = [], [0]
        while stack:
            original_nodes.append(stack.pop())
            stack += rng.permutation(np.flatnonzero(tree.parent == original_nodes[-1])).tolist()
        parent = [-1, *(original_nodes.index(tree.parent[node]) for node in original_nodes[1:])]
        tips = [tree.clade(node)[0] for node in original_nodes if node in tree.tip_nodes]
        return Tree(parent, tree.length[original_nodes] * scale, tips), np.array(original_nodes)

    return shuffle_children
