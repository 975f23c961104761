"""Imports run one way."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import ou_pymc.reopen  # noqa: F401  It registers every built-in hypothesis.
from ou_pymc.hypotheses.base import REGISTRY

PACKAGE = Path(__file__).parents[1] / "ou_pymc"
LAYERS = (
    "errors",
    "display",
    "files",
    "compilation",
    "threads",
    "progress",
    "kernels",
    "phylo",
    "layout",
    "separation",
    "pymc_ops",
    "core",
    "storage",
    "samplers",
    "parameters",
    "likelihoods",
    "processes",
    "latent",
    "summaries",
    "maximization",
    "model",
    "inference",
    "hypotheses",
    "search",
    "reopen",
    "checks",
    "studies",
    "plots",
    "reporting",
    "cli",
)
INTERNAL_LAYERS = "kernels", "parameters", "likelihoods", "processes", "latent", "maximization", "hypotheses"


def iterate_imports(node):
    """The dotted names that run-time imports refer to, including those inside functions."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from iterate_imports(child)


@pytest.fixture(scope="module")
def imports():
    """The imported names of each module of the package."""
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): set(
            iterate_imports(ast.parse(path.read_text(encoding="utf-8")))
        )
        for path in PACKAGE.rglob("*.py")
    }


@pytest.fixture(scope="module")
def import_graph(imports):
    return {
        module: {name if name in imports else name.rpartition(".")[0] for name in names} & imports.keys() - {module}
        for module, names in imports.items()
    }


def get_layer(module):
    return module.split(".")[1]


def test_no_layer_imports_a_higher_one(import_graph):
    edges = [(module, target) for module, targets in import_graph.items() for target in targets - {"ou_pymc"}]
    assert len(edges) > 500
    assert [edge for edge in edges if LAYERS.index(get_layer(edge[0])) < LAYERS.index(get_layer(edge[1]))] == []


def test_modules_have_no_import_cycle(import_graph):
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(import_graph)


@pytest.mark.parametrize("layer", ["inference", "checks", "plots", "reporting", "cli"])
def test_upper_layers_use_only_the_model_interface(layer, import_graph):
    hypotheses = "|".join(REGISTRY)
    type_checks = (
        rf"(isinstance|issubclass)\(.*\b({hypotheses})\b|\btype\(\S*(hypothesis|model)\)"
        r"|parameters\.layout\b|\.likelihood_data\b"
    )
    for path in (PACKAGE / layer).rglob("*.py"):
        assert re.findall(type_checks, path.read_text(encoding="utf-8")) == [], path
    targets = {
        target for module in import_graph if module.startswith(f"ou_pymc.{layer}") for target in import_graph[module]
    }
    internal = {target for target in targets - {"ou_pymc"} if get_layer(target) in INTERNAL_LAYERS}
    assert internal <= {"ou_pymc.hypotheses.rivals"}  # A comparison adds those.


def test_no_class_has_more_than_three_ancestors_in_the_package(imports):
    classes = [value for module in imports for value in vars(import_module(module)).values() if isinstance(value, type)]
    ancestor_counts = {cls: sum(base.__module__.startswith("ou_pymc") for base in cls.__mro__[1:]) for cls in classes}
    assert [cls for cls, count in ancestor_counts.items() if count > 3] == []


def test_only_one_package_imports_the_internals_of_numba(imports):
    importers = {
        module
        for module, names in imports.items()
        if any(re.match(r"numba\.(core|extending)|llvmlite", n) for n in names)
    }
    assert set(map(get_layer, importers)) == {"compilation"}
