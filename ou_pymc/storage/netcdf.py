"""Fits as NetCDF files: ArviZ's groups, and under `ou_pymc` all that is needed to rebuild the fit.

Arrays are variables, and the rest is JSON in the variable `ou_pymc/record`. A later format must add a
migration to `read_saved_fit`, and sample files to the tests.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ou_pymc.core.draws import Sample
from ou_pymc.core.settings import Settings
from ou_pymc.core.types import Evidence
from ou_pymc.errors import InputError
from ou_pymc.files import PathLike, replace_atomically
from ou_pymc.phylo import Dataset
from ou_pymc.storage.format_1 import migrate_format_1
from ou_pymc.storage.plain import KINDS, Packer, Unpacker

FORMAT_VERSION = 2
GROUP = "ou_pymc"


class SavedFit(NamedTuple):
    data: Dataset
    hypothesis: Mapping[str, Any]  # its family, the version of its record, and its arguments
    model: Mapping[str, Any]  # the hypothesis resolved on these data, such as its paintings
    priors: Mapping[str, str]  # resolved, in the user's units
    settings: Settings
    sample: Sample
    evidence: Evidence | None = None


def write_saved_fit(path: PathLike, saved: SavedFit, groups: xr.DataTree) -> None:
    packer = Packer()
    record = {"fit": packer.pack(saved._asdict()), "objects": packer.objects}
    variables = {name: (f"{name}_index", np.concatenate(parts)) for name, parts in packer.arrays.items()}
    variables["record"] = ("record_index", np.frombuffer(json.dumps(record).encode(), np.uint8))
    groups[GROUP] = xr.Dataset(variables)
    groups.attrs |= {"ou_pymc_format": FORMAT_VERSION, "seed": str(saved.settings.seed)}
    encoding = {f"/{GROUP}": {name: {"zlib": True, "complevel": 1} for name in variables}}
    with replace_atomically(path) as temporary_path:  # Serialized in memory, since HDF5 crashes on a full disk.
        temporary_path.write_bytes(groups.to_netcdf(engine="h5netcdf", encoding=encoding))


def read_saved_fit(path: PathLike) -> SavedFit:
    try:
        # xarray takes a relative path such as `run::1.nc` for a URL.
        with xr.open_datatree(Path(path).expanduser().absolute(), engine="h5netcdf") as tree:
            version = tree.attrs.get("ou_pymc_format")
            is_supported = version in (1, FORMAT_VERSION)
            arrays = {str(name): np.asarray(array) for name, array in tree[GROUP].items()} if is_supported else {}
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is not a readable NetCDF file. Give one that fit.save wrote.") from error
    if version is None:
        raise InputError(f"{path} was not written by fit.save. Open it with ArviZ instead.")
    if not is_supported:
        raise InputError(f"{path} has format {version}, from a later ou_pymc. Upgrade to open it.")
    with translate_record_errors(path):
        record = json.loads(arrays["record"].tobytes())
        if version == 1:
            return SavedFit(**migrate_format_1(record, arrays))
        constructors = {tag: kind.make for tag, kind in KINDS.items()}
        return SavedFit(**Unpacker(record["objects"], arrays, constructors).unpack(record["fit"]))


@contextmanager
def translate_record_errors(path: PathLike) -> Iterator[None]:
    """Convert errors from decoding a record to an `InputError` that names `path`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or from a later ou_pymc: {error}") from error
