"""Settings derived from the data's size, written as "= round(d ^ 0.5)"."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import simpleeval

from lofistream.errors import InputError, suggest

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (round, min, max, math.floor, math.ceil, math.sqrt, math.log)
}
_LONGEST = 200
# Text under these keys is the user's own, whatever it starts with.
_TEXT = ("x", "y", "positive", "sweep")


def is_formula(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("=")


def read_variables(table: Any, declared: Any) -> dict[str, float]:
    """The numbers of a [variables] table, which may set only the names that the file `declared`."""
    if not isinstance(table, dict) or not isinstance(declared, dict):
        raise InputError("variables needs a table of names and numbers, such as kappa = 1.5.")
    for name, number in table.items():
        if name not in declared:
            hint = suggest(name, declared) if declared else "Add it to a [variables] table."
            raise InputError(f"variables: the pipeline has no variable {name!r}. {hint}")
        if not name.isidentifier() or name in _FUNCTIONS or re.fullmatch(r"n|d\d*", name):
            raise InputError(
                f"variables: {name!r} cannot be a name. Use a word that formulas do not have yet."
            )
        if isinstance(number, bool) or not isinstance(number, int | float):
            raise InputError(f"variables.{name} needs a number, not {number!r}.")
    return table


def derive(value: Any, sizes: Callable[[], Mapping[str, float]]) -> Any:
    """`value` with every formula inside it replaced. `sizes` is called only if there is one."""
    sizes = cache(sizes)

    def walk(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {
                k: v if k in _TEXT else walk(v, f"{key}.{k}".lstrip(".")) for k, v in value.items()
            }
        if isinstance(value, list):
            return [walk(item, f"{key}.{index}") for index, item in enumerate(value)]
        return _evaluate(value, sizes(), key) if is_formula(value) else value

    return walk(value, "")


def _evaluate(formula: str, sizes: Mapping[str, float], key: str) -> int | float:
    text = formula.strip()[1:].replace("^", "**").strip()
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST} characters")
        evaluator = simpleeval.SimpleEval(names=dict(sizes), functions=_FUNCTIONS)
        evaluator.operators[ast.Pow] = math.pow  # a tower of powers overflows at once
        value = float(evaluator.eval(text))
        return int(value) if value.is_integer() else value
    except simpleeval.NameNotDefined as error:
        hint = suggest(error.name, sizes) if sizes else "No size is known here."
        if re.fullmatch(r"d\d", error.name):
            hint = f"Only a generated hierarchy has that width; give a number, with --set {key}=N."
        raise InputError(
            f"{key}: {formula!r} uses {error.name!r}, which is not known here. {hint}"
        ) from None
    except (
        simpleeval.InvalidExpression,
        SyntaxError,
        ArithmeticError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{key}: cannot compute {formula!r} ({error}). A formula has numbers, "
            f"{', '.join(sizes)}, + - * / ^, and {', '.join(_FUNCTIONS)}."
        ) from None
