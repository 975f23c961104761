"""Every imported package is a declared dependency with installable version bounds."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
REQUIREMENTS = [Requirement(line) for line in PYPROJECT["project"]["dependencies"]]


def test_every_import_is_declared():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "ou_pymc").rglob("*.py"))
    matches = re.findall(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?$)", source, re.MULTILINE)
    modules = {"".join(names) for names in matches} - sys.stdlib_module_names - {"ou_pymc"}
    distributions = packages_distributions()
    imported = {canonicalize_name(distributions[module][0]) for module in modules}
    assert imported - {requirement.name for requirement in REQUIREMENTS} == {"distributed"}  # the extra for clusters


def test_every_requirement_has_lower_bound():
    requirements = [*REQUIREMENTS, *map(Requirement, PYPROJECT["dependency-groups"]["dev"])]
    bounded = {
        requirement.name
        for requirement in requirements
        for rule in requirement.specifier
        if rule.operator in (">=", "==")
    }
    assert bounded == {requirement.name for requirement in requirements}


def test_nutpie_is_pinned():
    assert [
        rule.operator for requirement in REQUIREMENTS if requirement.name == "nutpie" for rule in requirement.specifier
    ] == ["=="]


def test_packages_with_private_interfaces_have_upper_bounds():
    for name in ("numba", "llvmlite", "arviz-stats"):
        assert "<" in [
            rule.operator for requirement in REQUIREMENTS if requirement.name == name for rule in requirement.specifier
        ], name


def test_python_without_wheels_is_excluded():
    specifier = SpecifierSet(PYPROJECT["project"]["requires-python"])
    assert list(specifier.filter(["3.13.9", "3.14.0", "3.14.8", "3.15.1"])) == ["3.14.0", "3.14.8"]
