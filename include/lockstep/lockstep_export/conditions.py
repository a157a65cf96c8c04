"""The sizes that a program is right for."""

from collections.abc import Callable, Sequence

import sympy
import torch

from . import compat
from .tracing import Trace

# SymPy's names, and those of exported/checks.hpp.
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow", "Max": "max", "Min": "min"},
    **{"FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Mod": "%", "PythonMod": "%"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=", "And": "and", "Or": "or"},
    **{"StrictGreaterThan": ">", "GreaterThan": ">=", "Not": "not", "ToFloat": "", "Identity": ""},
    **{"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc"},
}


def formula(expression: sympy.Basic, symbols: list[sympy.Symbol | int]) -> str:
    """In prefix notation, with $N for the N-th size. Raises KeyError for an operator that C++ does not know."""
    if expression.is_Symbol:
        return f"${symbols.index(expression)}"
    if not expression.args:
        return repr(float(expression if expression.is_number else bool(expression)))
    operators = [_OPERATORS[type(expression).__name__]] * max(1, len(expression.args) - 1)
    return " ".join(filter(None, [*operators, *(formula(each, symbols) for each in expression.args)]))


def assumed_conditions(trace: Trace, sizes: Sequence[int | torch.SymInt]) -> list[sympy.Basic]:
    """What tracing and compiling have assumed of the inputs' sizes, apart from that none is 0 or 1."""
    current = {
        symbol: compat.expression(size)
        for symbol, size in zip(trace.symbols, sizes, strict=True)
        if not isinstance(symbol, int)
    }
    assumed = [sympy.Eq(symbol, value) for symbol, value in current.items() if not value.is_number]
    assumed += [guard.xreplace(current) for guard in trace.sizes.guards()]
    for symbol in (symbol for symbol, value in current.items() if value == symbol):
        lower, upper = trace.sizes.bounds(symbol)
        assumed += [symbol >= lower] if lower > 2 else []
        assumed += [symbol <= upper] if upper.is_Integer else []

    conditions = []
    for condition in assumed:
        # Sizes that depend on data are checked by the compiled code.
        if condition.free_symbols and condition.free_symbols <= current.keys():
            try:
                formula(condition, trace.symbols)
                conditions.append(condition)
            except KeyError:  # C++ cannot check it, so its sizes are fixed at the example's.
                hints = dict(zip(trace.symbols, map(compat.hint, sizes), strict=True))
                conditions += [sympy.Eq(symbol, hints[symbol]) for symbol in condition.free_symbols]
    return list(dict.fromkeys(conditions))


def in_words(condition: sympy.Basic, show: Callable[[sympy.Basic], str]) -> str:
    if condition.is_Relational:
        return f"{show(condition.lhs)} {condition.rel_op} {show(condition.rhs)}"
    if type(condition).__name__ == "Or":
        return " or ".join(in_words(each, show) for each in condition.args)
    return show(condition)
