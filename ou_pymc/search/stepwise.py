"""Ho and Ané's (2014) stepwise search for shifts, by maximum likelihood.

A shift adds a constant to the expected value of a clade's species; the covariance is OU's with a fixed
root. Each round scores every addition, removal and move on a grid of alpha in time linear in the tree,
and refits the most promising exactly. Multiple traits share alpha and the shifts, and have any rate matrix.

Under mbic, multiple traits are scored at the REML estimate of alpha. Each shift adds a mean parameter for every trait,
which biases the ML estimate upwards; a larger alpha makes further clades look shifted, and the search diverges.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from ou_pymc.core.draws import Draws
from ou_pymc.hypotheses.ornstein_uhlenbeck import OU
from ou_pymc.kernels.scalar.clades import compute_clade_products
from ou_pymc.layout import build_forest, get_binary_tree_nodes
from ou_pymc.maximization.degeneracy import require_fittable
from ou_pymc.maximization.optimizer import LOG_ETA_GRID, maximize_likelihood
from ou_pymc.phylo import Dataset
from ou_pymc.phylo.predictors import Predictors
from ou_pymc.summaries.design import list_mean_parameters

# The univariate penalty of each criterion. `log_group_sizes` is the sum of the logs of the group sizes.
PENALTIES: dict[str, Callable[[int, int, Any], Any]] = {
    "mbic": lambda shift_count, species_count, log_group_sizes: (
        (2 * shift_count + 2) * math.log(species_count) + log_group_sizes
    ),
    "bic": lambda shift_count, species_count, log_group_sizes: (
        (shift_count + 3) * math.log(species_count) + 0 * log_group_sizes
    ),
    "aic": lambda shift_count, species_count, log_group_sizes: 2 * (shift_count + 3) + 0 * log_group_sizes,
    "surface": lambda shift_count, species_count, log_group_sizes: 2 * (2 * shift_count + 3) + 0 * log_group_sizes,
}
MAX_SCAN_SIZE = 40_000  # alphas * columns * species per scan, to fit in the CPU cache
REFIT_MARGIN, MAX_REFITS = 0.5, 6  # Refit changes whose grid score is this close to the best, up to this many.


@lru_cache
def compute_multivariate_penalty(shift_count: int, species_count: int, trait_count: int) -> float:
    """The addition to the mBIC penalty that gives each shift the type I error rate that it has with one trait.

    With n species and k traits, the m-th shift lowers -2 loglik by -n log(Wilks' lambda). Under the null hypothesis
    and at a given alpha, 1 - lambda is Beta(k / 2, (n - m - k) / 2), since the rate matrix is estimated. The
    chi-squared limit of this statistic has far too light a tail unless n is much larger than m + k.
    """
    threshold = 2 * math.log(species_count)
    degrees_of_freedom = species_count - np.arange(1, shift_count + 1)
    error_rate = scipy.special.betaincc(0.5, (degrees_of_freedom - 1) / 2, -math.expm1(-threshold / species_count))
    critical_lambda = scipy.special.betaincinv((degrees_of_freedom - trait_count) / 2, trait_count / 2, error_rate)
    return float(np.sum(-species_count * np.log(critical_lambda) - threshold))


class Step(NamedTuple):
    shifts: tuple[int, ...]  # nodes of the tree of measured species
    score: float
    loglik: float
    draw: Draws


class Searcher:
    def __init__(self, data: Dataset, criterion: str, log_eta: tuple[float, float]) -> None:
        require_fittable(OU(root="optimum").classical(data))
        self.values, self.criterion = np.array([trait.values for trait in data.each]), criterion
        self.uses_reml = criterion == "mbic" and len(self.values) > 1
        if len(self.values) > 1:
            complete_cases = np.where(np.isnan(self.values).any(0), np.nan, self.values[0])
            data = replace(data.each[0].with_values(complete_cases), se=np.zeros(complete_cases.size))
        self.data, self.base_model = data, OU(root="optimum").classical(data)
        self.height = self.base_model.histories.height
        self.tree, pruned_nodes = data.tree.prune(data.species)
        self.start, self.stop = self.tree.tip_range.T
        self.original_nodes = np.unique(pruned_nodes, return_index=True)[1][int(pruned_nodes.min() < 0) :]
        forest, (source,) = build_forest([data.tree], ("all",), data.tree.tips, data.observed, prune=False)
        self.likelihood_data = self.base_model.likelihood.likelihood_data._replace(forest=forest)
        self.binary_tree_nodes = get_binary_tree_nodes(source)[self.original_nodes]
        low, high = log_eta
        self.grid = np.unique(np.r_[low, LOG_ETA_GRID[(low < LOG_ETA_GRID) & (high > LOG_ETA_GRID)], high])

    def compute_penalty(self, shift_count: int, species_count: int, log_group_sizes: Any) -> Any:
        """The criterion's penalty, including the parameters of additional traits.

        Under mbic, each shift's penalty keeps the type I error rate equal to that for one trait.
        """
        extra_trait_count, parameter_penalty = (
            len(self.values) - 1,
            math.log(species_count) if "bic" in self.criterion else 2,
        )
        shift_penalty = parameter_penalty * extra_trait_count * shift_count
        if extra_trait_count and self.criterion == "mbic":
            shift_penalty = compute_multivariate_penalty(shift_count, species_count, extra_trait_count + 1)
        return (
            PENALTIES[self.criterion](shift_count, species_count, log_group_sizes)
            + shift_penalty
            + parameter_penalty * extra_trait_count * (extra_trait_count + 6) / 2
        )

    def build_indicators(self, shifts: tuple[int, ...]) -> np.ndarray:
        species, nodes = np.arange(self.data.n), np.array(shifts, np.int64)[:, None]
        return ((self.start[nodes] <= species) & (species < self.stop[nodes])).astype(float)

    def compute_group_sizes(self, shifts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """For each node, the species count of the group that a shift there would create, and of its current group."""
        group_roots, clade_sizes = np.zeros(self.tree.num_nodes, np.int64), self.stop - self.start
        for node in sorted(shifts):
            group_roots[node : self.tree.clade_end[node]] = node
        group_sizes = np.bincount(group_roots[self.tree.tip_nodes], minlength=clade_sizes.size)
        cumulative_sizes = np.append(0, np.cumsum(group_sizes))
        return clade_sizes - (cumulative_sizes[self.tree.clade_end] - cumulative_sizes[:-1]), group_sizes[group_roots]

    def sum_log_group_sizes(self, shifts: tuple[int, ...]) -> float:
        sizes = self.compute_group_sizes(shifts)[1][[0, *shifts]]
        return float(np.log(sizes).sum()) if sizes.all() else math.inf

    def refit(self, shifts: tuple[int, ...]) -> Step:
        extra_trait_count = len(self.values) - 1
        hypothesis = OU(root="optimum", predictors=tuple(map(str, range(len(shifts) + extra_trait_count))))
        columns = np.zeros((len(hypothesis.predictors), self.data.values.size))
        columns[:, self.data.observed] = np.vstack([self.build_indicators(shifts), self.centred_values[1:]])
        model = self.base_model.replace(
            hypothesis=hypothesis, terms=Predictors.from_values(hypothesis.predictors, columns), by_residuals=False
        )
        maximum = maximize_likelihood(model, list_mean_parameters(model)[1], self.grid, extra_trait_count)
        maximum = maximum._replace(loglik=maximum.loglik * len(self.values))
        draw, deviance = model.univariate_parameters.layout.to_draws(maximum.p[None]), -2 * maximum.loglik
        if self.uses_reml and math.isfinite(deviance):
            deviance = self.compute_deviance_at_reml(shifts, draw)
        score = deviance + self.compute_penalty(len(shifts), self.data.n, self.sum_log_group_sizes(shifts))
        return Step(shifts, score if math.isfinite(score) else math.inf, maximum.loglik, draw)

    def compute_deviance_at_reml(self, shifts: tuple[int, ...], draw: Draws) -> float:
        """-2 loglik at the alpha that maximises the restricted likelihood."""
        columns, trait_count = self.build_columns(shifts), len(self.values)

        def evaluate_deviances(log_eta: np.ndarray) -> np.ndarray:
            products = [
                compute_clade_products(self.likelihood_data, parameters, columns)
                for parameters in self.build_parameters(draw, np.exp(log_eta) / self.height)
            ]
            gram = np.array([solved @ columns.T for solved, _, _ in products])
            log_design = np.linalg.slogdet(gram[:, :-trait_count, :-trait_count])[1]
            log_residual = np.linalg.slogdet(gram)[1] - log_design
            loglik_at_zero = np.array([product[2] for product in products])
            return self.compute_deviances(log_residual, log_design, len(shifts) + 1, loglik_at_zero)

        best_index = evaluate_deviances(self.grid)[1].argmin()
        bounds = self.grid[max(best_index - 1, 0) : best_index + 2][[0, -1]]
        result = scipy.optimize.minimize_scalar(
            lambda log_eta: evaluate_deviances(np.array([log_eta]))[1, 0], bounds=bounds
        )
        return float(evaluate_deviances(np.array([result.x]))[0, 0])

    def compute_deviances(
        self, log_residual: Any, log_design: Any, column_count: Any, loglik_at_zero: Any
    ) -> np.ndarray:
        """-2 loglik, stacked on the objective that alpha minimises: the same, or -2 restricted loglik.

        `log_residual` and `log_design` are the log determinants of the residuals' and the design's GLS cross-products.
        """
        species_count, trait_count = self.data.n, len(self.values)
        deviance = species_count * log_residual + trait_count * (
            species_count * (1 - math.log(species_count)) - 2 * loglik_at_zero
        )
        correction = trait_count * log_design - column_count * log_residual if self.uses_reml else 0
        return np.array([deviance, deviance + correction])

    @cached_property
    def centred_values(self) -> np.ndarray:
        values = self.values[:, self.data.observed]
        return values - values.mean(1, keepdims=True)

    def build_columns(self, shifts: tuple[int, ...]) -> np.ndarray:
        return np.vstack([np.ones(self.data.n), self.build_indicators(shifts), self.centred_values])

    def compute_estimates(self, step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means and shifts (1 + shifts, traits), their standard errors, and sigma2 by trait."""
        parameters, columns, trait_count = (
            self.build_parameters(step.draw, step.draw["alpha"])[0],
            self.build_columns(step.shifts),
            len(self.values),
        )
        gram = compute_clade_products(self.likelihood_data, parameters, columns)[0] @ columns.T
        inverse = np.linalg.inv(gram[:-trait_count, :-trait_count])
        beta = inverse @ gram[:-trait_count, -trait_count:]
        scales = np.diag(gram[-trait_count:, -trait_count:] - gram[-trait_count:, :-trait_count] @ beta) / self.data.n
        beta[0] += self.values[:, self.data.observed].mean(1)
        return beta, np.sqrt(np.outer(np.diag(inverse), scales)), scales * step.draw["sigma2"][0]

    def build_parameters(self, fitted: Draws, alpha: np.ndarray) -> np.ndarray:
        """Parameter vectors for each of `alpha`, with sigma2 rescaled to keep the fitted tip variance.

        This preserves the ratio of the tip errors to the variance that accrues along the tree.
        """
        fitted_alpha = fitted["alpha"][0]
        sigma2 = (
            fitted["sigma2"]
            * math.expm1(-2 * fitted_alpha * self.height)
            / np.expm1(-2 * alpha * self.height)
            * alpha
            / fitted_alpha
        )
        return self.base_model.parameters.to_vectors(
            {"alpha": alpha, "sigma2": sigma2, "theta": np.zeros((alpha.size, 1))}
        )

    def find_neighbours(self, node: int) -> np.ndarray:
        parent = self.tree.parent
        is_adjacent = (parent == node) | (parent == parent[node])
        is_adjacent[parent[node]] = True
        return np.flatnonzero(is_adjacent)

    def screen_changes(self, current: Step, may_add: bool) -> Iterator[tuple[float, tuple[int, ...]]]:
        """Yield the approximate score and the shifts of the best additions, removals and moves from `current`."""
        shifts, species_count, columns = current.shifts, self.data.n, self.build_columns(current.shifts)
        grid = np.unique(np.append(self.grid, math.log(current.draw["alpha"][0] * self.height)).round(6))
        neighbours = [self.find_neighbours(node) for node in shifts]
        deviances = self.scan_changes(
            self.build_parameters(current.draw, np.exp(grid) / self.height), columns, neighbours
        )
        split_indices = np.cumsum([self.tree.num_nodes, len(shifts), *map(len, neighbours)])
        added, dropped, *moved = np.split(_interpolate_at_minimum(grid, *deviances), split_indices[:-1])
        candidates = [(shifts, np.arange(self.tree.num_nodes), added)] if may_add else []
        for index, (nodes, deviance) in enumerate(zip(neighbours, moved, strict=True)):
            remaining = shifts[:index] + shifts[index + 1 :]
            yield (
                dropped[index]
                + self.compute_penalty(len(remaining), species_count, self.sum_log_group_sizes(remaining)),
                remaining,
            )
            candidates.append((remaining, nodes, deviance))
        for base_shifts, nodes, deviance in candidates:
            new_sizes, old_sizes = (array[nodes] for array in self.compute_group_sizes(base_shifts))
            valid = (new_sizes > 0) & (new_sizes < old_sizes) & ~np.isin(nodes, [0, *shifts])
            log_group_sizes = self.sum_log_group_sizes(base_shifts) + np.log(
                new_sizes[valid] * (1 - new_sizes[valid] / old_sizes[valid])
            )
            scores = deviance[valid] + self.compute_penalty(len(base_shifts) + 1, species_count, log_group_sizes)
            for index in np.argsort(scores)[:MAX_REFITS]:
                yield scores[index], (*base_shifts, int(nodes[valid][index]))

    def scan_changes(self, parameter_rows: np.ndarray, columns: np.ndarray, neighbours: list[np.ndarray]) -> np.ndarray:
        """For each of `parameter_rows`, `compute_deviances` after every change.

        The changes are, in order: adding each node, dropping each shift, and moving each shift to its `neighbours`.
        """
        if len(parameter_rows) > 1 and len(parameter_rows) * columns.size > MAX_SCAN_SIZE:
            return np.hstack(
                [self.scan_changes(half, columns, neighbours) for half in np.array_split(parameter_rows, 2)]
            )
        species_count, trait_count = self.data.n, len(self.values)
        products: Any = zip(
            *(compute_clade_products(self.likelihood_data, parameters, columns) for parameters in parameter_rows),
            strict=True,
        )
        solved, indicator_squares, loglik_at_zero = map(np.array, products)
        cumulative_sums = np.zeros((len(parameter_rows), len(columns), species_count + 1))
        np.cumsum(solved, axis=2, out=cumulative_sums[..., 1:])
        cross_products: Any = cumulative_sums.take(self.stop, 2) - cumulative_sums.take(self.start, 2)
        gram = solved @ columns.T
        inverse: Any = np.linalg.inv(gram[:, :-trait_count, :-trait_count])
        beta, projections = inverse @ gram[:, :-trait_count, -trait_count:], inverse @ cross_products[:, :-trait_count]
        rss, eigenvectors = np.linalg.eigh(
            gram[:, -trait_count:, -trait_count:] - gram[:, -trait_count:, :-trait_count] @ beta
        )
        shift_indices = np.repeat(np.arange(len(neighbours)), list(map(len, neighbours)))
        nodes, variance = np.concatenate([np.empty(0, int), *neighbours]), np.diagonal(inverse, axis1=1, axis2=2)[:, 1:]
        with np.errstate(divide="ignore", invalid="ignore"):
            # Cross-products of each clade's indicator with the whitened residuals, and its residual sum of squares.
            whitening: Any = eigenvectors.mT / np.sqrt(rss)[..., None]
            residual_products, whitened_shifts = (
                whitening @ (cross_products[:, -trait_count:] - beta.mT @ cross_products[:, :-trait_count]),
                whitening @ beta[:, 1:].mT,
            )
            indicator_rss = indicator_squares[:, self.binary_tree_nodes] - np.einsum(
                "aij,aij->aj", projections, cross_products[:, :-trait_count]
            )
            drop_ratios = 1 + np.sum(whitened_shifts**2, 1) / variance
            move_projections = projections[:, shift_indices + 1, nodes]
            dropped_factor, variance = variance, variance[:, shift_indices]
            move_products = (
                residual_products[..., nodes]
                + (move_projections / variance)[:, None] * whitened_shifts[..., shift_indices]
            )
            reduction = (
                np.sum(move_products**2, 1) * drop_ratios[:, shift_indices]
                - np.sum(move_products * whitened_shifts[..., shift_indices], 1) ** 2 / variance
            )
            move_rss = indicator_rss[:, nodes] + move_projections**2 / variance
            move_ratios = drop_ratios[:, shift_indices] - reduction / move_rss
            residual_ratios = np.hstack([1 - np.sum(residual_products**2, 1) / indicator_rss, drop_ratios, move_ratios])
            design_factors = np.hstack([indicator_rss, dropped_factor, variance * move_rss])
            return self.compute_deviances(
                np.log(residual_ratios) + np.log(rss).sum(1, keepdims=True),
                np.log(design_factors) + np.linalg.slogdet(gram[:, :-trait_count, :-trait_count])[1][:, None],
                len(columns)
                - trait_count
                + np.repeat([1, -1, 0], [indicator_rss.shape[1], len(neighbours), len(nodes)]),
                loglik_at_zero[:, None],
            )

    def find_next_step(self, current: Step, may_add: bool) -> Step:
        changes = sorted(change for change in self.screen_changes(current, may_add) if math.isfinite(change[0]))
        best = current
        for score, shifts in changes[:MAX_REFITS]:
            if score < best.score + REFIT_MARGIN and (step := self.refit(shifts)).score < best.score - 1e-6:
                best = step
        return best


def _interpolate_at_minimum(grid: np.ndarray, values: np.ndarray, objective: np.ndarray) -> np.ndarray:
    """Each column of `values` at the minimum over `grid` of that column of `objective`, by parabolic interpolation."""
    stacked = np.array([values, objective])
    stacked[:, ~np.isfinite(stacked).all(0)] = np.inf
    best_rows, columns = stacked[1].argmin(0), np.arange(values.shape[1])
    if grid.size < 3:
        return stacked[0, best_rows, columns]
    rows = np.clip(best_rows, 1, grid.size - 2) + np.c_[-1:2]
    (x0, x1, x2), (f0, f1, f2) = grid[rows], stacked[:, rows, columns].swapaxes(0, 1)
    with np.errstate(all="ignore"):
        left_slope, right_slope = (f1 - f0) / (x1 - x0), (f2 - f1) / (x2 - x1)
        curvature = (right_slope - left_slope) / (x2 - x0)
        slope = left_slope + curvature * (x1 - x0)
        offset = -slope[1] / (2 * curvature[1])
        refined = f1[0] + offset * (slope[0] + offset * curvature[0])
    return np.where(
        (left_slope[1] < 0) & (right_slope[1] > 0) & np.isfinite(refined), refined, stacked[0, best_rows, columns]
    )
