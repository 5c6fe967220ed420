"""Turn the tests of a dataset row into runs of Python, and refuse tests that would pass without checking anything."""

import ast
import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_SHAPES = (
    'Give a list of assert statements, one test script, a list of {"input": ..., "output": ...} with text for stdin '
    'and stdout, or {"inputs": [...], "outputs": [...]}.'
)
_EXITS = {"exit", "quit", "sys.exit", "os._exit", "pytest.main"}
_CHECKING_CALL = re.compile(r"assert|\.raises\Z|\.fail\Z")
_WITHOUT_UNITTEST_MAIN = "import unittest; unittest.main = lambda *_, **__: None"  # It would exit.


@dataclass(frozen=True)
class Program:
    """The code runs as a program, and must print `expected`, which never reaches its process."""

    stdin: str
    expected: str
    arguments = ("solution.py",)

    def accepts(self, output: str) -> bool:
        return _lines(output) == _lines(self.expected)


class Script:
    """The code is imported, and these scripts must then run to their end."""

    def __init__(self, scripts: list[str]) -> None:
        self._token = secrets.token_hex(16)
        self.stdin = json.dumps([scripts, self._token])
        self.arguments = ("-c", source_of("tester.py"))

    def accepts(self, output: str) -> bool:
        return self._token in output


Case = Program | Script


@cache
def source_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def read_cases(tests: object, entry_point: str | None) -> list[Case]:
    """Empty if the row has no tests."""
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            tests = json.loads(tests)
    if hasattr(tests, "tolist"):
        tests = tests.tolist()
    if tests is None or tests != tests or tests == "":  # Tables hold NaN for an empty cell.
        return []
    if isinstance(tests, str):
        return [_script(tests, entry_point)]
    if isinstance(tests, Mapping) and not tests.get("fn_name"):
        inputs = tests.get("inputs", tests.get("input"))
        outputs = tests.get("outputs", tests.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            tests = [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]
    if isinstance(tests, list | tuple):
        if all(map(_is_program_case, tests)):
            return [Program(case["input"], case["output"]) for case in tests]
        if all(isinstance(line, str) for line in tests):
            return [_script("\n".join(line.strip() for line in tests), entry_point)]
    raise ValueError(f"code_reward cannot read the tests {tests!r:.200}. {_SHAPES}")


def _is_program_case(case: object) -> bool:
    if not isinstance(case, Mapping) or case.get("fn_name") or case.get("testtype") == "functional":
        return False
    return isinstance(case.get("input"), str) and isinstance(case.get("output"), str)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _script(source: str, entry_point: str | None) -> Script:
    try:
        return Script(_with_calls(source, entry_point))
    except SyntaxError as error:
        raise ValueError(f"The tests {source!r:.200} are not valid Python: {error}. {_SHAPES}") from None
    except ValueError as error:
        raise ValueError(f"The tests {source!r:.200} {error}") from None


def _with_calls(source: str, entry_point: str | None) -> list[str]:
    """Many datasets only define their tests, and leave the calls to a test runner."""
    tree = ast.parse(source)
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    if exits := called & _EXITS:
        raise ValueError(f"call {min(exits)}. Tests must run to their end to pass, so use assert.")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    before, after, checks = [], [], False
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            before = [_WITHOUT_UNITTEST_MAIN]
            after.append(f"import unittest; unittest.defaultTestLoader.loadTestsFromTestCase({node.name}).debug()")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name not in used:
            if node.name != "check" and not node.name.startswith(("test", "Test")):
                continue
            after.append(_call(node, entry_point))
        checks = checks or any(map(_is_check, ast.walk(node)))
    if not checks:
        raise ValueError(f"never reach an assert, so any code would pass. {_SHAPES}")
    return [*before, source, *after]


def _call(test: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, entry_point: str | None) -> str:
    if test.name == "check":
        if not entry_point:
            raise ValueError("never call check. Add the call, or a column entry_point with the function's name.")
        return f"check({entry_point})"
    if not isinstance(test, ast.FunctionDef) or len(test.args.args) > len(test.args.defaults):
        raise ValueError(f"need pytest to run {test.name}. Use functions without arguments, or unittest.")
    return f"{test.name}()"


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_CHECKING_CALL.search(ast.unparse(node.func)))
    return isinstance(node, ast.Assert | ast.Raise)
