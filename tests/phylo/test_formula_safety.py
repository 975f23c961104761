"""Formula text never runs as code, and never exhausts time or memory. Each payload only creates a marker file."""

import json
import random
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ou_pymc as ou
from ou_pymc.cli import main

TREE = ou.random_tree(20, 1)
RNG = np.random.default_rng(1)
TABLE = pd.DataFrame(
    {
        name: RNG.lognormal(0, 0.5, 20)
        for name in ("y", "mass", "body.mass", "tail length", "class", "log", "2", *"abcd")
    }
    | {"diet": list("pq" * 10)},
    pd.Index(TREE.tips, name="species"),
)
DATA = ou.load(TREE, TABLE, "y")
PAYLOADS = [
    "open({path!r}, 'w').close()",
    "open({path!r}, 'w').close().real()",
    "mass.to_csv({path!r})",
    "np.savetxt({path!r}, mass)",
    "__import__('pathlib').Path({path!r}).touch()",
    "(lambda: open({path!r}, 'w').close())()",
    "[open({path!r}, 'w').close() for _ in (1,)]",
    "f\"{{open({path!r}, 'w').close()}}\"",
    "eval(\"open({path!r}, 'w').close()\")",
    "(mass := open({path!r}, 'w').close())",
    "mass[open({path!r}, 'w').close()]",
    "'`' + str(open({path!r}, 'w').close()) + '`'",
]
CALL_TEMPLATES = [
    *(f"{name}(@)" for name in ("I", "log", "np.log", "center", "scale", "C", "factor", "poly")),
    *("log(mass, @)", "scale(mass, center=@)", "poly(mass, @)", "C(diet, Treatment(@))", "relevel(diet, ref=@)"),
    *("I(mass + @)", "I(@ > mass)", "I(-@)", "I(*@)", "I(mass, **@)"),
]
FORMULA_TEMPLATES = ["@", "{@}", "@:diet", "mass * @", "(@ + mass)^2", "@ ~ mass", "mass - @", "mass | @", "mass**@"]


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


def test_generated_payloads_are_rejected_and_never_run(marker):
    rng = random.Random(1)
    for _ in range(300):
        text = rng.choice(PAYLOADS).format(path=str(marker))
        for template in [*rng.choices(CALL_TEMPLATES, k=rng.randrange(3)), rng.choice(FORMULA_TEMPLATES)]:
            text = template.replace("@", text)
        hypothesis = ou.OU(**{rng.choice(["predictors", "tracks"]): [text]})
        for call in (hypothesis.terms, hypothesis.columns):
            with pytest.raises(ou.InputError):
                call(DATA)
        assert not marker.exists(), text


def test_random_token_sequences_raise_only_input_errors():
    rng, accepted_count = random.Random(2), 0
    tokens = [*"aabb(()),,+-*/:^~|&=<.{}[]`'012", "diet", "log(", "I(", "C(", "poly(", "(a+b)", "(a-a)", "%in%", "'p'"]
    for _ in range(3000):
        text = rng.choice(["@", "a@b", "I(a@)", "C(diet@)"]).replace(
            "@", "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        )
        with suppress(ou.InputError):
            predictors = ou.BM(predictors=[text]).terms(DATA)
            assert np.isfinite(predictors.table(predictors.values)).all(), text
            accepted_count += 1
    assert accepted_count > 30


def generate_expression(rng, depth):
    """A random expression that is positive everywhere, and its value by plain NumPy."""
    if depth == 0:
        text = rng.choice(["mass", "body.mass", "`body.mass`", "`tail length`", "class", "log", "`2`"])
        return text, TABLE[text.strip("`")].to_numpy()
    (left, x), (right, y) = generate_expression(rng, depth - 1), generate_expression(rng, rng.randrange(depth))
    return rng.choice(
        [
            (f"({left} + {right})", x + y),
            (f"({left} * {right} / 2)", x * y / 2),
            (f"abs({left} - 2 * {right} - 1e-1)", np.abs(x - 2 * y - 0.1)),
            (f"({left}^2)", x**2),
            (f"(2*{left}**-.5)", 2 * x**-0.5),
            (f"exp(-{left}^0.1)", np.exp(-(x**0.1))),
            (f"np.sqrt({left})", np.sqrt(x)),
            (f"log1p({left})", np.log1p(x)),
            (f"log({left} + 2, 10)", np.log10(x + 2)),
            (f"log2({left} + 2)", np.log2(x + 2)),
            (f"(1 + ({left} > 1) + (({right} <= 1.5) & ({left} != 3)))", 1.0 + (x > 1) + ((y <= 1.5) & (x != 3))),
            (f"(center({left})^2 + 1)", (x - x.mean()) ** 2 + 1),
            (f"exp(scale({left} + a))", np.exp((x + TABLE.a - np.mean(x + TABLE.a)) / np.std(x + TABLE.a, ddof=1))),
        ]
    )


def test_generated_expressions_equal_numpy():
    rng = random.Random(3)
    for _ in range(150):
        text, expected = generate_expression(rng, rng.randrange(1, 4))
        predictors = ou.BM(predictors=[f"I({text})"]).terms(DATA)
        np.testing.assert_allclose(predictors.values[0], expected, rtol=1e-10, err_msg=text)
        reparsed = ou.BM(predictors=list(predictors.factors)).terms(DATA)
        np.testing.assert_array_equal(reparsed.values, predictors.values, err_msg=text)


@pytest.mark.parametrize(
    "text",
    [
        "I(mass * 9**9**9**9)",
        "I(mass * " + "9" * 3000 + ")",
        "I(mass + 'a' * 10**10)",
        "I(mass << 10**10)",
        "I(" * 1000 + "mass" + ")" * 1000,
        "I(" + "-" * 3000 + "mass)",
        "I(" + "+".join("a" * 1500) + ")",
        "I(" + "^".join("a" * 1500) + ")",
        "(" * 1500 + "mass" + ")" * 1500,
        "mass+" * 10**5 + "mass",
        "(a + b + c + d)**99",
        "(a + b)**9**9",
        "((a + b + c + d)**4)**6",
        "a - " + "*".join(f"I(a + {index})" for index in range(40)),
        ":".join(f"C(a > 1.{index})" for index in range(40)),
        ":".join(f"poly({name}, 10)" for name in ("mass", "class", *"abcd")),
        "poly(mass, 1000000000)",
    ],
    ids=lambda text: text[:24],
)
def test_expensive_expressions_are_rejected_quickly(text):
    start = time.process_time()
    with pytest.raises(ou.InputError):
        ou.BM(predictors=[text]).terms(DATA)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("option", ["--predictors", "--tracks"])
def test_cli_never_runs_a_term(option, marker, tmp_path, capsys):
    TREE.write(tmp_path / "tree.nwk")
    TABLE.to_csv(tmp_path / "traits.csv")
    paths = [str(tmp_path / name) for name in ("tree.nwk", "traits.csv")]
    assert main(["compare", *paths, "--trait", "y", "--ml", option, f"I(open({str(marker)!r}, 'w').close())"]) != 0
    assert "only columns, arithmetic" in capsys.readouterr().err
    assert not marker.exists()


def test_edited_saved_fit_never_runs_a_term(marker, tmp_path):
    hypothesis = ou.OU("diet", sampled=False, predictors=["log(mass)"])
    ou.fit(DATA, hypothesis, seed=1, draws=100, progress=False).save(tmp_path / "fit.nc")
    groups, payload = xr.load_datatree(tmp_path / "fit.nc"), f"I(open({str(marker)!r}, 'w').close())"
    record = groups["ou_pymc"]["record"].values.tobytes().replace(b'"log(mass)"', json.dumps(payload).encode())
    edited = groups["ou_pymc"].to_dataset().drop_vars("record")
    groups["ou_pymc"] = edited.assign(record=("record_index", np.frombuffer(record, np.uint8)))
    groups.to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    fit = ou.open_fit(tmp_path / "edited.nc")
    assert payload in str(fit)
    with pytest.raises(ou.InputError, match="only columns, arithmetic"):
        fit.contrast("p", "q", at={"mass": 1})
    with suppress(ou.InputError):
        ou.compare({"fit": fit})
    assert not marker.exists()


def test_keys_of_at_never_run(marker):
    predictors, payload = ou.BM(predictors=["log(mass)"]).terms(DATA), f"I(open({str(marker)!r}, 'w').close())"
    for edited, at in ((predictors, {payload: 1}), (replace(predictors, factors=(payload,)), {payload: 1})):
        with pytest.raises(ou.InputError):
            edited.at(DATA, at)
    assert not marker.exists()
