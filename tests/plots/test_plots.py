from dataclasses import replace
from io import BytesIO

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import ou_pymc as ou
from ou_pymc import plots
from ou_pymc.plots.style import escape_text, resolve_axes

MERGE = {"CG": "crown", "TC": "crown", "Tw": "twig", "TG": "ground", "GB": "ground", "Tr": "ground"}
OU3 = ou.OU("ecomorph", merge=MERGE)


def render_plot(plot, *arguments):
    """Render a plot and return its axes and heading."""
    figure = Figure()
    panels = np.ravel(plot(*arguments, ax=figure))
    figure.draw_without_rendering()
    return panels, " ".join(figure.get_suptitle().split())


def get_branch_collection(ax):
    return [collection for collection in ax.collections if isinstance(collection, LineCollection)][-1]


def get_scatter_collections(ax):
    return [collection for collection in ax.collections if isinstance(collection, PathCollection)]


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def get_legend_colours(ax):
    legend_artist = ax.get_legend()
    return {
        text.get_text(): to_hex(handle.get_color())
        for text, handle in zip(legend_artist.texts, legend_artist.legend_handles, strict=True)
    }


def fit_bayesian(data, hypothesis, **options):
    return ou.fit(data, hypothesis, seed=1, progress=False, **options)


@pytest.fixture(scope="module")
def anoles():
    return ou.example("anoles")


@pytest.fixture(scope="module")
def fits(anoles):
    return fit_bayesian(anoles, {"BM": ou.BM(), "OU3": OU3, "shifts": ou.Shifts()})


@pytest.fixture(scope="module")
def edge_case_data():
    """Data with fossils, a polytomy, a zero-length branch, missing values, errors, a predictor and special names."""
    rng = np.random.default_rng(0)
    tips = [f"'$\\sp{i}^$'" for i in range(16)]
    pairs = [f"({a}:1,{b}:{0.3 if i % 3 else 1}):{i % 4}" for i, (a, b) in enumerate(np.reshape(tips, (8, 2)))]
    tree = ou.Tree.from_newick(f"(({','.join(pairs[:4])}):1,({','.join(pairs[4:])}):1);")
    columns = {"$y_$": np.r_[np.nan, np.nan, rng.normal(size=14)], "se": 0.1, "x": rng.normal(size=16)}
    table = pd.DataFrame(columns | {"diet": ["_a", "_a", "$\\b$", "$\\b$"] * 4}, tree.tips)
    return ou.load(tree, table, "$y_$", se="se")


def test_plot_data_segment_lengths_match_regime_durations(anoles):
    (left, right), _ = render_plot(plots.plot_data, anoles, "ecomorph")
    painting, colours = anoles.paint("ecomorph"), get_legend_colours(left)
    lines, line_colours = (
        np.array(get_branch_collection(left).get_segments()),
        np.array([*map(to_hex, get_branch_collection(left).get_colors())]),
    )
    for index, regime in enumerate(painting.regimes):
        regime_lines = lines[line_colours == colours[regime]]
        time = painting.segment_length[painting.segment_regime == index].sum()
        assert np.ptp(regime_lines[..., 0], axis=1).sum() == pytest.approx(time)
        tips = np.isclose(regime_lines[:, 1, 0], 0, atol=1e-5)
        assert sorted(regime_lines[tips, 1, 1]) == list(np.flatnonzero(painting.tip_regimes == regime))
    np.testing.assert_allclose(get_scatter_collections(right)[0].get_offsets(), np.c_[anoles.values, range(82)])
    assert [text.get_text() for text in right.texts] == list(anoles.tree.tips)


@pytest.mark.slow
def test_regime_colours_are_consistent_across_plots_and_merges(anoles, fits):
    ou3_colours = get_legend_colours(render_plot(plots.plot_data, anoles, OU3)[0][0])
    assert get_legend_colours(render_plot(plots.plot_phenogram, fits["OU3"])[0][0]) == ou3_colours
    collections = get_scatter_collections(render_plot(plots.plot_optima, fits["OU3"])[0][0])
    assert [to_hex(collection.get_facecolor()[0]) for collection in collections] == list(ou3_colours.values())
    ou6_colours = get_legend_colours(render_plot(plots.plot_data, anoles, "ecomorph")[0][0])
    ou5_colours = get_legend_colours(
        render_plot(plots.plot_data, anoles, ou.OU("ecomorph", merge={"CG": "z", "GB": "z"}))[0][0]
    )
    assert ou5_colours["Tw"] == ou6_colours["Tw"]
    assert len(set(ou5_colours.values())) == 5


def test_plot_optima_shows_estimates_and_regime_tip_values(anoles):
    fit = ou.fit_ml(anoles, OU3)
    (ax,), _ = render_plot(plots.plot_optima, fit)
    marker_positions = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "D"]
    assert marker_positions == pytest.approx(list(fit.params["theta"].values()))
    twigs = anoles.values[anoles.paint("ecomorph").tip_regimes == "Tw"]
    np.testing.assert_allclose(get_scatter_collections(ax)[2].get_offsets()[:, 0], twigs)


def test_plot_phenogram_connects_ancestors_to_tips(anoles):
    fit, tree = fit_bayesian(anoles, ou.BM()), anoles.tree
    trait = np.empty(tree.num_nodes)
    trait[tree.tip_nodes], trait[fit.ancestors().index] = anoles.values, fit.ancestors()["mean"]
    lines = np.array(get_branch_collection(render_plot(plots.plot_phenogram, fit)[0][0]).get_segments())[1:]
    np.testing.assert_allclose(lines[..., 1], np.c_[trait[tree.parent[1:]], trait[1:]])


@pytest.mark.slow
def test_plot_shifts_omits_markers_for_prior_dominated_fit(anoles, fits):
    (left, _), _ = render_plot(plots.plot_shifts, fits["shifts"])
    assert f"{fits['shifts'].shifts().probability.max():.2f}" in [text.get_text() for text in left.texts]
    assert len(np.unique(get_branch_collection(left).get_colors(), axis=0)) > 2
    prior_dominated_fit = fit_bayesian(anoles, ou.Shifts(priors={"alpha": 1e-7, "shift_sd": 1e-3}))
    assert prior_dominated_fit.shift_map.from_prior
    (left, _), message = render_plot(plots.plot_shifts, prior_dominated_fit)
    assert "come from the prior" in message
    assert len(np.unique(get_branch_collection(left).get_colors(), axis=0)) == 1 and not get_scatter_collections(left)


def test_undetermined_optima_are_not_drawn():
    flower, free = ou.example("flower"), ou.OU("rafflesiaceae", root="free")
    for fit in (ou.fit_ml(flower, free), fit_bayesian(flower, free, draws=100)):
        (ax,), _ = render_plot(plots.plot_optima, fit)
        assert all("not identifiable" in label for label in get_row_labels(ax))
        assert not [line for line in ax.lines if line.get_marker() in "D<>"]
        assert "do not determine" in render_plot(plots.plot_shifts, fit)[1]
        assert "not identifiable" in render_plot(plots.plot_phenogram, fit)[1]


@pytest.mark.slow
def test_plots_warn_about_unconverged_and_prior_only_fits(anoles):
    short_fit = fit_bayesian(anoles, OU3, draws=30)
    for plot, argument in [
        (plots.plot_optima, short_fit),
        (plots.plot_shifts, short_fit),
        (plots.plot_phenogram, short_fit),
        (plots.plot_prior_posterior, short_fit),
        (plots.plot_adequacy, ou.adequacy(short_fit)),
        (plots.plot_sensitivity, ou.sensitivity(short_fit)),
        (plots.plot_comparison, ou.compare({"short": short_fit}, refits=0)),
    ]:
        assert "did NOT converge" in render_plot(plot, argument)[1]
    for hypothesis in (OU3, ou.Shifts()):
        prior = fit_bayesian(anoles, hypothesis, prior_only=True)
        for plot in (plots.plot_optima, plots.plot_shifts, plots.plot_prior_posterior):
            assert "Prior only" in render_plot(plot, prior)[1]


@pytest.mark.parametrize(
    "hypothesis",
    [
        ou.BM("diet"),
        ou.OU(),
        ou.OU("diet", predictors="x"),
        ou.OU(ou.Stochastic("diet", size=5), vary="sigma2"),
        ou.NP("diet"),
        ou.EB(),
        ou.Lambda(),
        ou.Shifts(2),
    ],
    ids=lambda hypothesis: hypothesis.label,
)
def test_every_hypothesis_plots_on_edge_case_data(edge_case_data, hypothesis):
    bayesian = fit_bayesian(edge_case_data, hypothesis, draws=100, chains=2)
    render_plot(plots.plot_prior_posterior, bayesian)
    for fit in [bayesian] if isinstance(hypothesis, ou.Shifts) else [bayesian, ou.fit_ml(edge_case_data, hypothesis)]:
        (ax,), _ = render_plot(plots.plot_optima, fit)
        assert sum(len(collection.get_offsets()) for collection in get_scatter_collections(ax)) == 14
        if fit.model.summary.optimum_name:
            render_plot(plots.plot_shifts, fit)
        if not isinstance(hypothesis, ou.NP):
            assert np.isfinite(get_branch_collection(render_plot(plots.plot_phenogram, fit)[0][0]).get_segments()).all()


def test_plots_report_using_first_tree_of_sample(edge_case_data):
    data = replace(
        edge_case_data, trees=(edge_case_data.tree, replace(edge_case_data.tree, length=2 * edge_case_data.tree.length))
    )
    assert "first of 2" in render_plot(plots.plot_data, data, "diet")[1]
    assert "first of 2" in render_plot(plots.plot_phenogram, ou.fit_ml(data, ou.BM()))[1]


def test_special_characters_in_names_are_escaped(edge_case_data):
    figure, buffer = Figure(), BytesIO()
    plots.plot_data(edge_case_data, "diet", figure)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg")
    for name in ("$\\sp3^$", "$y_$ in 14 species", "_a<", "$\\b$"):
        assert name in buffer.getvalue().decode()
    ax = resolve_axes(Figure())
    ax.plot([0], label=escape_text("_a"))
    assert len(ax.legend().texts) == 1


@pytest.mark.slow
def test_plot_comparison_shows_score_differences(anoles, fits):
    comparison = ou.compare(fits, "evidence", refits=0)
    (left, right), _ = render_plot(plots.plot_comparison, comparison)
    assert [label.split("\n")[0] for label in get_row_labels(left)] == list(comparison.table.index)
    np.testing.assert_allclose(get_scatter_collections(left)[0].get_offsets()[:, 0], comparison.table["diff"])
    np.testing.assert_allclose(get_scatter_collections(right)[0].get_offsets()[:, 0], comparison.table.loo_diff)
    comparison = ou.compare(ou.fit_ml(anoles, {"BM": ou.BM(), "OU3": OU3}))
    (left, _), _ = render_plot(plots.plot_comparison, comparison)
    np.testing.assert_allclose(get_scatter_collections(left)[0].get_offsets()[:, 0], comparison.table["diff"])


def test_plot_adequacy_draws_failed_statistics_as_crosses(anoles):
    result = ou.adequacy(ou.fit_ml(anoles.with_values(anoles.values + 9 * (np.arange(82) == 5)), ou.BM()))
    (left, _), message = render_plot(plots.plot_adequacy, result)
    (crosses,) = (line for line in left.lines if line.get_marker() == "X")
    assert list(crosses.get_ydata()) == list(np.flatnonzero(~result.table.ok))
    assert "most surprising species" in message


def test_plot_sensitivity_adds_panel_for_prior_grid(fits):
    result = ou.sensitivity(fits["OU3"], half_life=[1, 8])
    panels, _ = render_plot(plots.plot_sensitivity, result)
    assert [bar.get_width() for bar in panels[0].containers[0]] == pytest.approx(list(result.table.prior))
    median_changes = result.estimates.moved["half_life = 8"]
    np.testing.assert_allclose(panels[2].lines[1].get_xdata(), median_changes)
    assert len(render_plot(plots.plot_sensitivity, ou.sensitivity({"a": fits["BM"], "b": fits["OU3"]}))[0]) == 2


def test_prior_plots_show_requested_quantities(anoles, fits):
    panels, _ = render_plot(plots.plot_prior_posterior, fits["OU3"], ["theta", "sigma2"])
    names = [panel.get_xlabel().split("\n")[0] for panel in panels]
    assert names == ["theta[crown]", "theta[ground]", "theta[twig]", "sigma2"]
    heights, edges, _ = panels[1].patches[1].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1, abs=0.06)
    panels, _ = render_plot(plots.plot_prior_predictive, fits["OU3"])
    assert panels[1].lines[0].get_xdata()[0] == pytest.approx(anoles.values.mean())


def test_plot_surface_shows_maximum(anoles):
    fit = ou.fit_ml(anoles, OU3)
    (ax,), _ = render_plot(plots.plot_surface, fit)
    maximum = ax.lines[0].get_xydata()[0]
    assert maximum == pytest.approx(fit.summary().estimate[["eta", "phi"]].to_numpy())
    assert ax.collections[1].get_paths()[0].contains_point(maximum)


def test_artist_count_is_small_for_30000_tip_pectinate_tree():
    tree = ou.random_tree(30_000, 0, "ladder")
    data = ou.Dataset.from_arrays(tree, np.random.default_rng(0).normal(size=30_000))
    left, right = plots.plot_data(data, ax=Figure())
    assert len(left.get_children()) + len(right.get_children()) < 40
    assert len(get_branch_collection(left).get_paths()) == 2 * tree.num_nodes - 1


def test_supplied_axes_are_used_without_side_effects(anoles, fits):
    figure, original_rc_params = Figure(), repr(matplotlib.rcParams)
    supplied_axes = figure.subplots(1, 3)
    assert list(plots.plot_data(anoles, ax=supplied_axes[:2])) == list(supplied_axes[:2])
    assert plots.plot_optima(fits["OU3"], supplied_axes[2]) is supplied_axes[2]
    assert "Optima" in supplied_axes[2].get_title("left") and not figure.get_suptitle()
    assert len(figure.axes) == 3 and repr(matplotlib.rcParams) == original_rc_params


def test_unsupported_plots_raise_input_error(anoles, fits):
    for message, plot, arguments in [
        ("needs 2", plots.plot_data, (anoles, None, Figure().subplots())),
        ("no optimum", plots.plot_shifts, (fits["BM"],)),
        ("no ancestors", plots.plot_phenogram, (ou.fit_ml(anoles, ou.NP()),)),
        ("Bayesian", plots.plot_prior_posterior, (ou.fit_ml(anoles, ou.BM()),)),
        ("nonsense", plots.plot_prior_posterior, (fits["BM"], "nonsense")),
        ("fit_ml", plots.plot_surface, (fits["OU3"],)),
    ]:
        with pytest.raises(ou.InputError, match=message):
            plot(*arguments)


def test_plot_history_draws_pie_for_each_uncertain_node():
    anoles = ou.example("anoles")
    data = ou.load(anoles.tree, anoles.table, "hindlimb")
    fit = ou.fit(data, OU3, seed=1, draws=200, tune=200, progress=False)
    (tree, _), _ = render_plot(ou.plot_history, fit)
    probabilities = fit.history()
    uncertain_nodes = probabilities[probabilities.max(axis=1) < 0.95]
    angles = [wedge.theta2 - wedge.theta1 for wedge in tree.patches]
    assert len(uncertain_nodes) > 3
    np.testing.assert_allclose(sorted(angles), sorted(360 * p for p in np.ravel(uncertain_nodes) if 360 * p > 4))


def test_plot_rates_distinguishes_high_rate_clade():
    tree = ou.random_tree(60, seed=1)
    node, empty_data = np.abs(tree.clade_size - 20).argmin(), ou.Dataset.from_arrays(tree, np.zeros(60))
    hypothesis = ou.BM(ou.Painting.from_clades(tree, {"fast": tree.clade(node)}))
    data = empty_data.with_values(hypothesis.simulate(empty_data, seed=1, x0=0, sigma2={"fast": 50, "other": 1}))
    (panel, _), heading = render_plot(ou.plot_rates, ou.fit(data, ou.VariableRates(), seed=1, progress=False))
    green = get_branch_collection(panel).get_colors()[-tree.num_nodes :, 1]
    inside = np.isin(np.arange(tree.num_nodes), range(node + 1, tree.clade_end[node]))
    assert abs(np.median(green[inside]) - np.median(green[~inside])) > 0.3
    assert "shifts in the rate" in heading
