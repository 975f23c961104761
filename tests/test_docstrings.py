"""Public functions document their parameters and return values."""

import inspect
import re

import ou_pymc as ou


def test_every_public_function_describes_its_parameters_and_result():
    functions = {name: member for name in ou.__all__ if inspect.isfunction(member := getattr(ou, name))}
    assert len(functions) > 40
    for name, function in functions.items():
        text = inspect.getdoc(function).partition("Parameters\n---")[2]
        assert "Returns\n---" in text, name
        assert [key for key in inspect.signature(function).parameters if not re.search(rf"\b{key}\b", text)] == [], name
