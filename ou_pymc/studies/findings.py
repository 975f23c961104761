"""The entry point for the study of Cressler, Butler and King (2015), and the regressions that summarize it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ou_pymc.display import Part, Result
from ou_pymc.phylo import as_tree, example
from ou_pymc.studies.cressler import ESTIMATE_NAMES, MODELS, PARAMETER_RANGE, TIP_COUNT_RANGE, CresslerDesign
from ou_pymc.studies.runner import Runner, describe_failures, select_successful_rows

SHAPE_STATISTICS = ("branch_evenness", "tip_evenness", "imbalance")
# For each smooth predictor: its range, whether it is log-transformed, and its number of cubic B-splines.
SPLINE_SETTINGS = {
    "eta": (PARAMETER_RANGE, True, 5),
    "phi": (PARAMETER_RANGE, True, 5),
    "snr": ((PARAMETER_RANGE[0] ** 1.5, PARAMETER_RANGE[1] ** 1.5), True, 8),
    "size": (TIP_COUNT_RANGE, False, 4),
}


def _build_spline_basis(points: pd.DataFrame, smooths: Sequence[str]) -> np.ndarray:
    basis = np.ones((len(points), 1))
    for name in smooths:
        bounds, log_scale, basis_size = SPLINE_SETTINGS[name]
        (low, high), values = ((np.log(x) if log_scale else np.asarray(x, float)) for x in (bounds, points[name]))
        knots = np.r_[[low] * 3, np.linspace(low, high, basis_size - 2), [high] * 3]
        splines = scipy.interpolate.BSpline.design_matrix(np.clip(values, low, high), knots, 3).toarray()
        basis = (basis[:, :, None] * splines[:, None, :]).reshape(len(points), -1)
    return basis


@dataclass(frozen=True)
class SplineRegression:
    """A tensor-product spline in the design variables `smooths`, plus `linear` terms in tree shape statistics."""

    smooths: Sequence[str]
    linear: Sequence[str]
    coefficients: np.ndarray
    r2: float

    @classmethod
    def fit(
        cls, rows: pd.DataFrame, response: pd.Series, smooths: Sequence[str], linear: Sequence[str]
    ) -> SplineRegression:
        """Fit by least squares. Rows of one triple have the same basis, so the normal equations use sums by triple."""
        rows, y = rows[np.isfinite(response)], response[np.isfinite(response)].to_numpy()
        _, first_indices, triple = np.unique(rows.triple, return_index=True, return_inverse=True)
        basis, linear_columns = (
            _build_spline_basis(rows.iloc[first_indices], smooths),
            np.column_stack([*(rows[name] for name in linear), y]),
        )
        cross = basis.T @ np.column_stack([np.bincount(triple, column) for column in linear_columns.T])
        gram = np.block([[basis.T * np.bincount(triple) @ basis, cross], [cross.T, linear_columns.T @ linear_columns]])
        # A weak ridge penalty towards the mean coefficient regularizes regions without a design point.
        basis_size = basis.shape[1]
        gram[:basis_size, :basis_size] += 1e-6 * len(y) * (np.eye(basis_size) - 1 / basis_size)
        coefficients = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0]
        residuals = y - (basis @ coefficients[:basis_size])[triple] - linear_columns[:, :-1] @ coefficients[basis_size:]
        return cls(
            smooths, linear, coefficients, float(1 - residuals.var() / y.var()) if y.size > 1 and y.var() else np.nan
        )

    def predict(self, points: pd.DataFrame) -> np.ndarray:
        return (
            np.column_stack([_build_spline_basis(points, self.smooths), *(points[name] for name in self.linear)])
            @ self.coefficients
        )


@dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """The results of `study`.

    `table` has one row per subtree: its design point and shape, each model's win count, the `power` of OU3, and the
    mean squared errors of OU3's estimates in the data sets where it was selected.
    """

    table: pd.DataFrame
    about: str = ""

    @cached_property
    def rows(self) -> pd.DataFrame:
        rows = select_successful_rows(self.table)
        return rows.assign(snr=np.sqrt(rows.eta) * rows.phi)

    def compute_response(self, name: str) -> pd.Series:
        """The logit of power, or log10 of an estimate's root mean squared error; relative for eta and phi."""
        if name == "power":
            return np.log(self.rows.power / (1 - self.rows.power))
        return np.log10(np.sqrt(self.rows[f"mse_{name}"]) / (self.rows[name] if name in ("eta", "phi") else 1))

    def fit_smooth(
        self, name: str, smooths: Sequence[str] = ("eta", "phi", "size"), linear: Sequence[str] = SHAPE_STATISTICS
    ) -> SplineRegression:
        return SplineRegression.fit(self.rows, self.compute_response(name), smooths, linear)

    @cached_property
    def wins(self) -> pd.DataFrame:
        """The fraction of data sets in which each model is selected, at each design point."""
        wins = self.rows.groupby(["eta", "phi", "size"])[list(MODELS)].sum()
        return wins.div(wins.sum(axis=1), axis=0)

    @cached_property
    def regions(self) -> pd.DataFrame:
        """The fraction of data sets in which each model is selected, for eta and phi below 1, 1 to 3, and above 3."""
        bins = [
            pd.cut(self.rows[name], [0, 1, 3, np.inf], labels=["below 1", "1 to 3", "above 3"])
            for name in ("eta", "phi")
        ]
        wins = self.rows.groupby(bins, observed=True)[list(MODELS)].sum()
        return wins.div(wins.sum(axis=1), axis=0)

    @cached_property
    def regressions(self) -> pd.DataFrame:
        """R² from eta, phi and size, and from SNR and size, each with the three measures of shape; the R² that
        each measure adds to eta, phi and size alone; and the median root mean squared error."""
        rows = {}
        for name in ("power", *ESTIMATE_NAMES):
            baseline_r2 = self.fit_smooth(name, linear=()).r2 if self.compute_response(name).notna().any() else None
            if baseline_r2 is not None:
                rows[name] = {
                    "eta, phi, size": self.fit_smooth(name).r2,
                    "SNR, size": self.fit_smooth(name, ("snr", "size")).r2,
                }
                rows[name] |= {
                    f"+{measure}": self.fit_smooth(name, linear=[measure]).r2 - baseline_r2
                    for measure in SHAPE_STATISTICS
                }
                rows[name]["median error"] = np.nan if name == "power" else 10 ** self.compute_response(name).median()
        return pd.DataFrame.from_dict(rows, orient="index")

    def parts(self) -> list[Part]:
        dataset_count = int(self.rows[list(MODELS)].to_numpy().sum())
        return [
            f"Cressler, Butler and King's study on {dataset_count:,} data sets",
            f"{self.about} A subtree whose tips lack a regime is drawn again.".strip(),
            "The share of data sets that each model wins by AICc when OU3 is true:",
            self.regions.round(3),
            "R² of regressions of power and of the errors, and what each measure of shape adds:",
            self.regressions,
            *describe_failures(self.table),
        ]


def study(
    tree: Any = None, *, triples: int = 220, paintings: int = 40, subtrees: int = 40, datasets: int = 40, **runner: Any
) -> Study:
    """The simulation study of Cressler, Butler and King (2015), by default on 14.08 million data sets.

    Parameters
    ----------
    tree : with at least 50 tips. By default the bundled 82 anoles, since the paper's 187 are not available.
    triples : the number of settings of eta, phi and size.
    paintings, subtrees, datasets : the counts per triple, per painting and per subtree, respectively.
    **runner : keyword arguments of `Runner`, such as `seed`, `out` and `workers`.

    Returns
    -------
    A `Study`.
    """
    description = (
        "Subtrees are from the bundled tree of 82 anoles, not the paper's tree of 187." if tree is None else ""
    )
    tree, options = example("anoles").tree if tree is None else as_tree(tree), Runner(**runner)
    design = CresslerDesign(tree, triples, paintings, subtrees, datasets, options.seed)
    return Study(options.run(design), description or f"Subtrees are from your tree of {tree.num_tips:,} tips.")
