"""A study resumes only if the user's code, and every value that it reads, is unchanged."""

import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import ou_pymc as ou
from ou_pymc.storage.fingerprint import fingerprint_value

IMPORTS = """
import argparse, dataclasses, functools, logging, pathlib, threading
import numpy as np, pandas as pd
"""
# Each defines `build`. VALUE is 0 or 1, here and in the module `user_helpers`.
SOURCES = {
    "keyword default": "def build(data, *, mean=VALUE): return mean",
    "global in a lambda": "MEAN = VALUE\ndef build(data): return (lambda: MEAN)()",
    "global in a generator": "MEAN = VALUE\ndef build(data): return sum(MEAN for _ in data)",
    "Series": "S = pd.Series(np.arange(500) == 250 + VALUE)\ndef build(data): return S",
    "Series in a dict": "D = {'a': pd.Series(np.arange(500) == 250 + VALUE)}\ndef build(data): return D",
    "text array": "A = np.array(['aVALUE'])\ndef build(data): return A",
    "set": "S = {'a', 'b', 'c', 'dVALUE'}\ndef build(data): return S",
    "set literal": "def build(data): return data in {'a', 'b', 'c', 'dVALUE'}",
    "path": "P = pathlib.Path('VALUE.csv')\ndef build(data): return P",
    "namespace": "N = argparse.Namespace(mean=VALUE)\ndef build(data): return N.mean",
    "library function": "build = (lambda link: lambda data: link(data))([np.log, np.exp][VALUE])",
    "partial": "build = functools.partial(lambda data, means: means, means=np.arange(5000) == 2500 + VALUE)",
    "function of a partial": "build = functools.partial(lambda data, scale: VALUE, scale=2)",
    "helper default": "def get_mean(*, mean=VALUE): return mean\ndef build(data): return get_mean()",
    "cached helper": "@functools.cache\ndef get_mean(): return VALUE\ndef build(data): return get_mean()",
    "imported helper": "from user_helpers import get_mean\ndef build(data): return get_mean()",
    "module attribute": "import user_helpers\ndef build(data): return user_helpers.MEAN",
    "local import": "def build(data):\n from user_helpers import MEAN\n return MEAN",
    "function attribute": "def build(data): return build.mean\nbuild.mean = VALUE",
    "class attribute": "class Priors: mean = VALUE\ndef build(data): return Priors.mean",
    "callable object": "class B:\n def __call__(self, data): return self.mean\nbuild = B()\nbuild.mean = VALUE",
    "inherited method": "class A:\n def __call__(self, data): return VALUE\nclass B(A): pass\nbuild = B()",
    "bound method": "class B:\n def run(self, data): return self.mean\nb = B()\nb.mean = VALUE\nbuild = b.run",
    "property": "class B:\n mean = property(lambda self: VALUE)\n def run(self, data): return 1\nbuild = B().run",
    "dataclass": "@dataclasses.dataclass\nclass B:\n sd: int\n def __call__(self, d): return VALUE\nbuild = B(1)",
    "deep object graph": "N = VALUE\nfor _ in range(2000): N = argparse.Namespace(child=N)\ndef build(data): return N",
    "prior": "import pymc as pm\nP = pm.Normal.dist(VALUE, 1)\ndef build(data): return P",
    "cycle, lock and logger": (
        "N = argparse.Namespace(lock=threading.Lock(), log=logging.getLogger('a'), mean=VALUE)\nN.parent = N\n"
        "def build(data): return N"
    ),
}


def compute_fingerprint(directory, source, value):
    directory.mkdir()
    (directory / "user_helpers.py").write_text(f"MEAN = {value}\ndef get_mean(): return MEAN\n")
    (directory / "script.py").write_text(IMPORTS + source.replace("VALUE", str(value)))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        result = fingerprint_value(ou.Custom(runpy.run_path(str(directory / "script.py"))["build"]))
    sys.modules.pop("user_helpers", None)
    return result


@pytest.mark.parametrize("case", SOURCES)
def test_fingerprint_changes_exactly_when_the_value_does(case, tmp_path):
    first, same, changed = (
        compute_fingerprint(tmp_path / str(index), SOURCES[case], value) for index, value in enumerate((0, 0, 1))
    )
    assert first == same != changed


@pytest.mark.slow
def test_fingerprints_are_equal_in_another_process(tmp_path):
    script = (
        "import pathlib, runpy, sys; tests = runpy.run_path(sys.argv[1]); root = pathlib.Path(sys.argv[2])\n"
        "print(*(tests['compute_fingerprint'](root / case, source, 0) for case, source in tests['SOURCES'].items()))"
    )
    (tmp_path / "child").mkdir()
    command = [sys.executable, "-c", script, __file__, tmp_path / "child"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert output.split() == [compute_fingerprint(tmp_path / case, source, 0) for case, source in SOURCES.items()]


def run_failing_study(output_directory, mean):
    """`build` raises, which records `mean` in the row and needs no sampling."""

    def build(data, *, prior_mean=mean):
        raise ou.InputError(f"prior_mean={prior_mean}")

    tree = ou.random_tree(10, seed=1)
    table = pd.DataFrame({"y": np.arange(10.0)}, tree.tips)
    return ou.fit_many(tree, table, {"own": ou.Custom(build)}, out=output_directory, workers=1, progress=False)


def test_resume_is_rejected_after_keyword_default_changes(tmp_path):
    first = run_failing_study(tmp_path, 0)
    assert "prior_mean=0" in first.error.item()
    pd.testing.assert_frame_equal(run_failing_study(tmp_path, 0), first)
    with pytest.raises(ou.InputError, match="other settings"):
        run_failing_study(tmp_path, 3)


def test_format_2_directory_resumes(tmp_path):
    """The settings are those that format 2 recorded for this call."""
    settings = {
        "format": 2,
        "study": "Traits",
        "seed": 0,
        "tasks": "db205a942976fecd",
        "ml": True,
        "criterion": "b7f343d070bfc0ca",
        "sampling": "3d9116a11dd5a0e4",
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    pd.DataFrame({"task": [0], "clade": "saved", "error": ""}).to_parquet(tmp_path / "part-000000000.parquet")
    data = ou.example("anoles")
    options = {"traits": "SVL", "by": "ecomorph", "ml": True, "out": tmp_path, "workers": 1, "progress": False}
    rows = ou.fit_many(data.tree, data.table, {"BM": ou.BM()}, **options)
    assert list(rows.clade.unique()) == ["saved", "GB", "TC", "TG", "Tr", "Tw"]
