"""The kernels' tree representation: strictly binary, one regime per branch, in breadth-first order.

Fork (internal node) `j` has children `2j + 1` and `2j + 2`, so every pass reads memory sequentially without branching.
A polytomy becomes forks joined by zero-length branches. A regime change within a branch becomes a fork whose second
child is a dummy tip. None of this changes the distribution of the tips.
"""

from typing import NamedTuple

import numpy as np

from ou_pymc.compilation.decorators import kernel

# Rows of `links`: each node's regime and first child (0 at a tip), each fork's node, each species' node.
REGIME, CHILD, FORK, LEAF = range(4)
# Rows of `spans`: the length of the branch above each node, and the depth at which it starts. The root has no branch:
# its START is the log weight of the binary tree in the forest average, relative to equal weights.
LENGTH, START = range(2)


class Forest(NamedTuple):
    """One or more binary trees, padded to a common width, whose likelihoods are averaged."""

    links: np.ndarray  # uint32 (trees, 4, width)
    spans: np.ndarray  # float64 (trees, 2, width)
    sizes: np.ndarray  # int64 (trees,), node counts


@kernel
def sort_children(parent: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `first, children`, where `children[first[i]:first[i + 1]]` are the children of node `i`.

    Children are sorted by the minimum `key` in their subtree. Each key is less than the node count, or -1 for none;
    subtrees without a key are omitted.
    """
    node_count = parent.size
    node_by_key = np.full(node_count, -1)
    has_key = np.zeros(node_count, np.bool_)
    first = np.zeros(node_count + 2, np.int64)
    for node in range(node_count - 1, 0, -1):
        if key[node] >= 0:
            node_by_key[key[node]] = node
        if key[node] >= 0 or has_key[node]:
            has_key[node] = has_key[parent[node]] = True
            first[parent[node] + 2] += 1
    for node in range(node_count):
        first[node + 2] += first[node + 1]
    children = np.empty(first[-1], np.int64)
    for node in node_by_key:
        while node > 0 and has_key[node]:
            has_key[node] = False
            children[first[parent[node] + 1]] = node
            first[parent[node] + 1] += 1
            node = parent[node]
    return first, children


@kernel
def build_binary_tree(
    parent: np.ndarray,
    offsets: np.ndarray,
    segment_regime: np.ndarray,
    segment_length: np.ndarray,
    tip_nodes: np.ndarray,
    order: np.ndarray,
    species: np.ndarray,
    prune: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `links`, `spans`, and the original node of each binary tree node (-1 if there is none).

    `species` holds the column of each tip that has a value (-1 otherwise), and `order` ranks all tips. With `prune`,
    clades without a value are removed and consecutive branches in the same regime are merged.
    """
    key = np.full(parent.size, -1)
    column = np.full(parent.size, -1)
    for tip in range(tip_nodes.size):
        column[tip_nodes[tip]] = species[tip]
        if species[tip] >= 0 or not prune:
            key[tip_nodes[tip]] = order[tip]
    first, children = sort_children(parent, key)

    width = 2 * (segment_regime.size + 1)
    links = np.zeros((4, width), np.uint32)
    spans = np.zeros((2, width))
    source = np.full(width, -1)
    # Pending work per binary tree node: a segment of the branch above an original node, or a range of siblings.
    pending_node = np.full(width, -1)
    pending_segment = np.zeros(width, np.int64)
    pending_low = np.zeros(width, np.int64)
    pending_high = np.zeros(width, np.int64)
    pending_node[0] = 0
    node_count, fork_count, i = 1, 0, -1
    while i + 1 < node_count:
        i += 1
        node, segment, low, high = pending_node[i], pending_segment[i], pending_low[i], pending_high[i]
        if node >= 0:
            links[REGIME, i] = segment_regime[segment]
            while True:
                spans[LENGTH, i] += segment_length[segment]
                segment += 1
                low, high = first[node], first[node + 1]
                if segment == offsets[node + 1]:
                    source[i] = node
                    if high - low != 1:
                        break
                    node = children[low]
                    segment = offsets[node]
                if i == 0 or not prune or segment_regime[segment] != links[REGIME, i]:
                    pending_node[node_count], pending_segment[node_count], low, high = node, segment, 0, 1
                    break
            if high == low and column[node] >= 0:
                links[LEAF, column[node]] = i
        if high == low:
            continue
        links[CHILD, i], links[FORK, fork_count] = node_count, i
        middle = (low + high + 1) // 2
        for child, begin, end in ((node_count, low, middle), (node_count + 1, middle, high)):
            links[REGIME, child] = links[REGIME, i]
            spans[START, child] = spans[START, i] + spans[LENGTH, i]
            if end - begin > 1:
                pending_low[child], pending_high[child] = begin, end
            elif high - low > 1:
                pending_node[child], pending_segment[child] = children[begin], offsets[children[begin]]
        node_count += 2
        fork_count += 1
    return links[:, :node_count].copy(), spans[:, :node_count].copy(), source[:node_count]


@kernel
def build_euler_tour(child: np.ndarray) -> np.ndarray:
    """Return the depth-first tour of a binary tree: each node on entry, and the negative of each fork on exit."""
    tour, pending = np.empty(child.size + child.size // 2, np.int64), np.empty(2 * child.size, np.int64)
    pending[0], stack_size, tour_length = 0, 1, 0
    while stack_size:
        stack_size -= 1
        node = pending[stack_size]
        if node > child.size:  # Exit from a fork.
            tour[tour_length] = child.size + 1 - node
        else:
            tour[tour_length] = node
            if child[node]:
                pending[stack_size] = node + child.size + 1
                pending[stack_size + 1], pending[stack_size + 2] = child[node] + 1, child[node]
                stack_size += 3
        tour_length += 1
    return tour[1:]


def stack_binary_trees(binary_trees: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Forest:
    """Stack the results of `build_binary_tree` into a `Forest`."""
    sizes = np.array([source.size for _, _, source in binary_trees])
    shape = len(binary_trees), sizes.max()
    forest = Forest(np.zeros((shape[0], 4, shape[1]), np.uint32), np.zeros((shape[0], 2, shape[1])), sizes)
    for index, (links, spans, source) in enumerate(binary_trees):
        forest.links[index, :, : source.size] = links
        forest.spans[index, :, : source.size] = spans
    return forest
