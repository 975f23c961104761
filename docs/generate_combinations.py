"""Write combinations.md from the support table: `uv run python docs/generate_combinations.py`."""

from pathlib import Path

from ou_pymc.model.support import LIMITS, MULTIVARIATE_JUMP_RULE, OPTION_OWNERS, RULES

PAGE = Path(__file__).with_name("combinations.md")
HYPOTHESES = "BM", "OU", "NP", "EB", "Lambda", "Shifts", "VariableRates"


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_rule(rule, conjunction):
    first, second = "; ".join(item.value for item in rule.first), conjunction.join(item.value for item in rule.second)
    return [first, second, rule.reason.format(label="It"), rule.alternative]


def format_page():
    options = [
        [f"`{option}`", *("yes" * (name in owners) for name in HYPOTHESES)] for option, owners in OPTION_OWNERS.items()
    ]
    rules = [*(format_rule(rule, "; ") for rule in RULES), format_rule(MULTIVARIATE_JUMP_RULE, " on ")]
    sections = [
        "# What combines with what",
        "<!-- Written by generate_combinations.py from ou_pymc/model/support.py. -->",
        "Every combination that this page does not list is supported. One that it lists raises `ou.Unsupported` "
        "before any\nfitting, with the reason and the nearest thing that works.",
        "## Options of each hypothesis",
        format_table(["Option", *(f"`{name}`" for name in HYPOTHESES)], options),
        "## Unsupported combinations",
        format_table(["Any of", "With any of", "Reason", "Instead"], rules),
        "## Limits",
        format_table(["Number of", "At most"], [[limit.description, str(limit.maximum)] for limit in LIMITS]),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
