"""Three small published data sets."""

from dataclasses import replace
from pathlib import Path

from ou_pymc.phylo.dataset import Dataset
from ou_pymc.phylo.join import load
from ou_pymc.phylo.names import find_name_index
from ou_pymc.phylo.read import read_painting
from ou_pymc.phylo.tables import read_table

DATA_DIRECTORY = Path(__file__).parent / "data"

CITATIONS = {
    "anoles": "Mahler, Revell, Glor & Losos (2010), Evolution 64:2731-2745; from the R package phytools.",
    "liolaemids": "Esquerré, Brennan, Catullo, Torres-Pérez & Keogh (2019), Evolution 73:214-230; "
    "from the R package phytools.",
    "flower": "Davis, Latvis, Nickrent, Wurdack & Baum (2007), Science 315:1812; from the R package phylolm.",
}


def example(name: str) -> Dataset:
    """Load a bundled data set; `with_trait` switches to another of its columns.

    - `anoles`: relative hindlimb length (HLL - SVL, both logs) of 82 anoles, with a history of `ecomorph`.
    - `liolaemids`: environmental `temperature` of 257 lizards, with `parity_mode` and `max_altitude`.
    - `flower`: log flower `diameter` in mm of 25 plants, with `rafflesiaceae` coded 0 or 1.

    Parameters
    ----------
    name : "anoles", "liolaemids" or "flower".

    Returns
    -------
    A `Dataset`.
    """
    name = list(CITATIONS)[find_name_index(name, list(CITATIONS), "example")]
    table = read_table(DATA_DIRECTORY / f"{name}.csv")
    if name == "anoles":
        history = read_painting(DATA_DIRECTORY / "anoles.simmap")
        history = replace(history, source="the stochastic map of ecomorphs distributed with phytools")
        data = load(history.tree, table.assign(hindlimb=table["HLL"] - table["SVL"]), "hindlimb")
        data = replace(data, paintings={"ecomorph": history})
    elif name == "liolaemids":
        data = load(DATA_DIRECTORY / "liolaemids.nwk", table, "temperature")
    else:
        data = load(DATA_DIRECTORY / "flower.nwk", table, "diameter", log=True)
    return replace(data, citation=CITATIONS[name])
