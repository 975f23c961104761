"""The command-line argument parser."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import Any

# Maps a pattern that matches a Python option in a message to the equivalent command-line flag.
_FLAG_BY_PATTERN = {
    r"\b(noise|log|replicates|rooted)=True": r"--\1",
    r"\bpull='(\w+)'": r"--pull \1",
    r"\bmore\sdraws\b": "--draws N",
    r"\btarget_accept\b": "--target-accept SHARE",
    r"\b(refits|rates)=": r"--\1 N",
    r"\b(se|variance)=\{[^}]*:\sits\scolumn\}": r"--\1 TRAIT=COLUMN",
    r"\bnoise=False": "--no-noise",
    r"\b(vary|root|criterion)='(\w+)'": r"--\1 \2",
    r"\bgrid='standard'\)?": "--sensitivity",
    r"\bou\.fit\b": "leave out --ml",
    r"\b(?:Shifts|VariableRates|OU)\(\)": "part of a default ou-pymc compare",
    r"\bEB\(\)": "--also EB",
    r"\b(?:plot_rates|correlations\(\)|contrast\(a,\sb,\sat=\))": "in the report of --out DIR",
    r"\bor\sstandard\serrors\b|\bTry\sstandard\serrors\b": "--se COLUMN",
    r"\broot_first=True": "--root-first",
    r"\b(clade|species|sheet)=NAME": r"--\1 NAME",
    r"\btrait=(?=:)": "--trait",
    r"\bmissing=\[\]": "--missing with nothing after it",
    r"\bmissing=\[([^\]]+)\]": r"--missing \1",
    r'\bdecimal="(.)"': r"--decimal \1",
    r'data\.paint\(column,\snodes="labels"\)': "--regimes COLUMN --nodes labels",
    r'\bnodes="labels"(?!\))': "--nodes labels",
    r"data\.paint\(column\)": "--regimes COLUMN",
}


def annotate_with_flags(message: str) -> str:
    """Return `message` with the equivalent flag in parentheses after each Python option that it names."""
    for pattern, flag in _FLAG_BY_PATTERN.items():
        message = re.sub(pattern, rf"\g<0> ({flag})", message)
    return message


def _parse_renaming(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise ArgumentTypeError(f"write OLD=NEW, not {text!r}")
    return old, new


def _add_data_arguments(command: ArgumentParser, batch: bool = False) -> None:
    command.add_argument("tree", metavar="TREE", help="Newick, NEXUS, SIMMAP, NeXML, PhyloXML, .rds or .RData file")
    command.add_argument(
        "traits", metavar="TRAITS", nargs="+", help="CSV, TSV, xlsx, NEXUS, .rds or .RData files, joined by species"
    )
    clade_options: dict[str, Any] = {"nargs": "+", "action": "extend"} if batch else {}
    fit_mode, clade_help_suffix = ("one by one", ", or all") if batch else ("together", "")
    command.add_argument(
        "--trait",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        help=f"name, or number in a NEXUS matrix; several are fitted {fit_mode}",
    )
    command.add_argument(
        "--clade", metavar="NAME", help="tree in a file of several" + clade_help_suffix, **clade_options
    )
    command.add_argument(
        "--se", action="append", metavar="COLUMN", help="the trait's standard errors; or NAME=COLUMN, again for each"
    )
    command.add_argument("--variance", action="append", metavar="COLUMN", help="error variances, in place of --se")
    command.add_argument("--log", action="store_true", help="take natural logarithms")
    if not batch:
        command.add_argument("--log-only", metavar="TRAIT", nargs="+", help="take those of some of several traits")
    command.add_argument("--replicates", action="store_true", help="species have several rows")
    command.add_argument("--species", metavar="COLUMN", help="the names, if they are not found by themselves")
    command.add_argument("--sheet", metavar="NAME", help="of an xlsx file, or the table of an R workspace")
    command.add_argument(
        "--missing", metavar="CODE", nargs="*", help="stand for no value (default: -999 and its like, if plainly codes)"
    )
    command.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , where 1,310 could be either")
    _add_rooted_argument(command)


def _add_rooted_argument(command: ArgumentParser) -> None:
    command.add_argument("--rooted", action="store_true", help="take the root as written, though it seems unrooted")


def _add_model_arguments(command: ArgumentParser, regimes: bool = True) -> None:
    if regimes:
        command.add_argument("--regimes", metavar="COLUMN_OR_FILE", help="tip states, or a painted tree")
        command.add_argument("--nodes", choices=("labels",), help="inner regimes are the node labels of TREE")
        command.add_argument(
            "--shift-point", metavar="SHARE", type=float, default=0, help="of a branch above a change (OUwie: 0.5)"
        )
        command.add_argument("--root-first", action="store_true", help="SIMMAP segments run from the root end")
        command.add_argument(
            "--merge",
            metavar="OLD=NEW",
            type=_parse_renaming,
            nargs="+",
            action="extend",
            default=[],
            help="relabel regimes",
        )
        command.add_argument(
            "--stochastic", action="store_true", help="with --ml, average over stochastic paintings of the column"
        )
    command.add_argument(
        "--root", choices=("stationary", "optimum", "free"), help="default: stationary; for shifts among fossils, free"
    )
    command.add_argument(
        "--predictors", metavar="TERM", nargs="+", default=(), help="enter the tips' mean: a column, or 'log(mass)'"
    )
    if regimes:
        command.add_argument("--tracks", metavar="TERM", nargs="+", default=(), help="move the optimum instead")
    else:
        command.add_argument("--slopes", action="store_true", help="let the predictors' slopes shift too")
    command.add_argument("--noise", action=BooleanOptionalAction, help="an extra tip variance (default: unless --ml)")


def _add_ranking_arguments(command: ArgumentParser) -> None:
    command.add_argument("--ml", action="store_true", help="maximum likelihood instead of Bayesian fits")
    command.add_argument(
        "--criterion",
        choices=("loo", "waic", "evidence", "clades", "aicc", "bic"),
        help="default: evidence, or aicc with --ml",
    )


def _add_sampling_arguments(command: ArgumentParser) -> None:
    command.add_argument("--draws", type=int, metavar="N", help="in each chain (default: until the chains agree)")
    command.add_argument("--target-accept", type=float, default=0.9, metavar="SHARE", help="higher takes smaller steps")


def _add_report_arguments(command: ArgumentParser) -> None:
    _add_sampling_arguments(command)
    command.add_argument("--sensitivity", action="store_true", help="refit under other reasonable priors")
    command.add_argument("--refits", type=int, metavar="N", help="the most species a model to refit for LOO")
    command.add_argument("--seed", type=int, default=1, help="default: 1")
    command.add_argument("--out", metavar="DIR", help="write an HTML report, tables and figures here")
    command.add_argument("--overwrite", action="store_true", help="replace earlier results in DIR")


def _add_runner_arguments(command: ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="default: 0")
    command.add_argument("--out", metavar="DIR", help="save results here as they come, and resume from them")
    command.add_argument("--workers", type=int, metavar="N", help="default: all cores")
    command.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def build_parser() -> ArgumentParser:
    root_parser = ArgumentParser(
        prog="ou-pymc", description="Ornstein-Uhlenbeck models of trait evolution on phylogenies."
    )
    commands = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    demo = add_command("demo", "ask whether body size in 82 anoles goes with their ecomorph")
    _add_ranking_arguments(demo)
    _add_report_arguments(demo)

    compare = add_command("compare", "fit BM, OU with one and with several optima, NP and shifts, and compare them")
    for add_arguments in (_add_data_arguments, _add_model_arguments, _add_ranking_arguments, _add_report_arguments):
        add_arguments(compare)
    compare.add_argument(
        "--pull", choices=("shared", "each", "symmetric", "full"), default="shared", help="of several traits"
    )
    compare.add_argument("--vary", nargs="+", choices=("sigma2", "alpha"), default=(), help="among regimes, under OU")
    compare.add_argument("--also", nargs="+", choices=("EB", "Lambda"), default=(), help="further hypotheses")
    compare.add_argument("--convergent", action="store_true", help="add shifts to optima that lineages may share")
    compare.add_argument("--no-shifts", action="store_true", help="leave out Shifts and VariableRates")

    shifts = add_command("shifts", "find where the optimum shifted")
    _add_data_arguments(shifts)
    _add_model_arguments(shifts, regimes=False)
    shifts.add_argument("--expected", type=float, help="prior number of shifts (default: 5, and 15 with --slopes)")
    shifts.add_argument("--rates", type=float, default=2, help="prior number of shifts in the rate (default: 2)")
    shifts.add_argument("--convergent", action="store_true", help="let lineages reach the same optimum")
    shifts.add_argument("--stepwise", action="store_true", help="Ho and Ané's search instead of the Bayesian fit")
    _add_report_arguments(shifts)

    many = add_command("many", "compare the hypotheses for many traits or clades, in one table")
    _add_data_arguments(many, batch=True)
    many.add_argument("--by", metavar="COLUMN", help="fit each group of this column on its own subtree")
    for add_arguments in (_add_model_arguments, _add_ranking_arguments, _add_sampling_arguments, _add_runner_arguments):
        add_arguments(many)

    study = add_command("study", "repeat the simulation study of Cressler, Butler and King (2015)")
    study.add_argument("--tree", metavar="TREE", help="at least 50 tips (default: the bundled anoles)")
    _add_rooted_argument(study)
    for name, default in (("triples", 220), ("paintings", 40), ("subtrees", 40), ("datasets", 40)):
        study.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"default: {default}")
    _add_runner_arguments(study)
    return root_parser
