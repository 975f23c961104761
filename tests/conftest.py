import gc
import os
from pathlib import Path

import pytest

import ou_pymc as ou

# One BLAS thread per worker process: the workers already use every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Compilation allocates many objects, and each full collection traverses all of PyMC.


@pytest.fixture(scope="session")
def shared():
    """The directory of published validation data, which is kept beside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the validation data are not beside the repository")
    return directory


@pytest.fixture(scope="module")
def flower():
    return ou.example("flower")


@pytest.fixture(scope="module")
def antlers(shared):
    data = ou.load(shared / "antlers/tree.nwk", shared / "antlers/traits.csv", "antler", se="antler_se")
    return data.subtree(data.table.index[data.table.group_size.notna()])
