"""The program that `grader` runs: a JSON question on each line in, a JSON grade on each line out."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, parser, verify
from sympy.parsing import sympy_parser

_MEMORY = 4 * 2**30
_LARGEST_EXPONENT = 10**6
_DEEPEST = 20
_GROWING = (sympy.factorial, sympy.factorial2, sympy.gamma, sympy.exp)
_ARITHMETIC = re.compile(r"(?:[\d\s.()*/+-]|(?<=[\d.])[eE](?=[-+]?\d{1,5}(?!\d)))*")
_ANSWER = LatexExtractionConfig(
    try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=NormalizationConfig(units=True)
)
# Without the removal of units, which would make 2t and 2ab equal 2.
_FORMULA = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=NormalizationConfig(malformed_operators=True, nits=True)
)
_LONGEST_RESULT = 500  # characters


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    restrain_parsers()
    _grade("1", r"\boxed{1.0}")  # The first call compiles every pattern, which no answer should pay for.
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            task, solution, text, seconds = json.loads(line)
            # This watchdog is a thread in C, so it ends the process even while the interpreter is stuck.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            result = {"grade": _grade, "compare": _compare}[task](solution, text)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(result), file=replies, flush=True)


def restrain_parsers() -> None:
    """sympy reads strings with `eval`, and math-verify hands it some. Let nothing that could call get there."""
    to_python, to_sympy = sympy_parser.stringify_expr, parser.latex2sympy

    def arithmetic_only(text: str, *args: Any, **kwargs: Any) -> str:
        if not (_ARITHMETIC.fullmatch(text) or text.isidentifier()):  # sympy makes its own symbols from lone names.
            raise ValueError("Only arithmetic is evaluated.")
        return to_python(text, *args, **kwargs)

    def shallow_only(latex: str, *args: Any, **kwargs: Any) -> Any:
        if _depth(latex) > _DEEPEST:
            raise ValueError("The LaTeX parser takes seconds on brackets this deep.")
        return to_sympy(latex, *args, **kwargs)

    sympy_parser.stringify_expr, parser.latex2sympy = arithmetic_only, shallow_only


def _grade(solution: str, text: str) -> tuple[float | None, str, str]:
    if not (right := _read_solution(solution)):
        return None, "[unparseable]", "[skipped]"
    answer = _computable(parse(text, [_ANSWER], extraction_mode="first_match", parsing_timeout=0))
    return float(verify(right, answer, timeout_seconds=0)), _shown(right), _shown(answer)


def _compare(solution: str, answer: str) -> tuple[float, str, str]:
    right, given = _read_formula(solution), _read_formula(answer)
    return float(verify(right, given, timeout_seconds=0)), _worked_out(right, solution), _worked_out(given, answer)


@lru_cache(maxsize=1024)
def _read_formula(latex: str) -> list[Any]:
    return _computable(parse(f"\\boxed{{{latex}}}", [_FORMULA], extraction_mode="first_match", parsing_timeout=0))


def _worked_out(readings: list[Any], latex: str) -> str:
    with suppress(Exception):  # sympy can fail in any way on a malformed expression.
        if not isinstance(expression := readings[0], str):
            exact = expression.xreplace({x: sympy.Rational(str(x)) for x in expression.atoms(sympy.Float)}).doit()
            text = str(sympy.expand(exact) if isinstance(exact, sympy.Expr) else exact)
            if len(text) <= _LONGEST_RESULT:
                return text
    return "".join(latex.split())


@lru_cache(maxsize=1024)
def _read_solution(solution: str) -> list[Any]:
    return _computable(parse(solution, parsing_timeout=0))


def _computable(readings: list[Any]) -> list[Any]:
    """math-verify gives an expression and its text. Of a number too large to work out, only the text is compared."""
    return [item for item in readings if isinstance(item, str) or not _is_vast(item)]


def _is_vast(expression: Any) -> bool:
    # Innermost first, so that whatever is evaluated here is already known to be moderate.
    with suppress(ArithmeticError, AttributeError, RecursionError, TypeError, ValueError):
        for node in sympy.postorder_traversal(expression):
            size = node.exp if isinstance(node, sympy.Pow) else node.args[0] if isinstance(node, _GROWING) else None
            if size is not None and size.is_number and sympy.oo > abs(size.evalf(3)) > _LARGEST_EXPONENT:
                return True
    return False


def _depth(latex: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", latex):
        depth += 1 if bracket in "([{" else -1
        deepest = max(deepest, depth)
    return deepest


def _shown(readings: list[Any]) -> str:
    try:
        return str(readings) if readings else "[unparseable]"
    except Exception:  # sympy evaluates as it prints, and can fail in any way on a malformed expression.
        return str([item for item in readings if isinstance(item, str)])


if __name__ == "__main__":
    main()
