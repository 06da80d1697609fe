"""From the text of `data.filter` to a tree. SQL's and pandas' spellings become Python's, and `ast` parses that."""

import ast
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import JobError

NUMBER, TEXT, TRUTH = "a number", "text", "true or false"
Path = tuple[str, ...]
"""A column's name, and those of the fields inside it."""

_MAX_DEPTH = 50
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.|"")*")|`(?P<name>[^`]+)`|(?P<word>[^\W\d]\w*)"""
    r"|(?P<number>\.?\d(?:[eE][-+]|[\w.])*)|[<>=!]=|<>|\*\*|//|&&|\|\||\S",
    re.DOTALL,
)
_SPELLINGS = {word: word for word in ("and", "or", "not", "in", "is")}
_SPELLINGS |= {"null": "None", "none": "None", "true": "True", "false": "False", "=": "==", "<>": "!="}
_SPELLINGS |= {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_INFIXES = ("between", "like", "ilike")
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%"}
# What each takes and gives. None stands for several kinds.
_FUNCTIONS: dict[str, tuple[Sequence[str | None], str]] = {
    "abs": ([NUMBER], NUMBER),
    "min": ([NUMBER, NUMBER], NUMBER),
    "max": ([NUMBER, NUMBER], NUMBER),
    "float": ([None], NUMBER),
    "len": ([None], NUMBER),
    "lower": ([TEXT], TEXT),
    "startswith": ([TEXT, TEXT], TRUTH),
    "endswith": ([TEXT, TEXT], TRUTH),
}
_SYNONYMS = {"least": "min", "greatest": "max", "length": "len"}
_EXAMPLE = "Write a condition such as: score > 5.5 and lang in ('en', 'de'). An odd column name goes in `backticks`"


@dataclass(frozen=True, eq=False)
class Node:
    """A `column` with its path as the value, a `constant`, or an operation. In a comparison, a constant comes last."""

    operation: str
    kind: str | None
    """None where only the data can tell."""
    operands: Sequence["Node"] = ()
    value: Any = None

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"


@dataclass(frozen=True)
class Filter:
    root: Node
    columns: Sequence[Path]


@functools.lru_cache(64)
def parse(written: str) -> Filter:
    names: list[str] = []
    python = " ".join(_tokens(written, names))
    try:
        tree = ast.parse(python, mode="eval").body
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise _too_deep() from None
        raise JobError(f"data.filter is not a valid condition: {_short(written)}. {_EXAMPLE}.") from None
    builder = _Builder(names)
    root = builder.build(tree, 0, TRUTH)
    if not builder.columns:
        raise JobError(f"data.filter names no column: {_short(written)}. {_EXAMPLE}.")
    return Filter(root, list(builder.columns))


def _short(written: str) -> str:
    return written if len(written) <= 200 else f"{written[:200]}..."


def _too_deep() -> JobError:
    return JobError(f"data.filter is nested more than {_MAX_DEPTH} deep. Simplify it, or compute a column beforehand.")


def _tokens(written: str, names: list[str]) -> Iterator[str]:
    """Names become `_0`, `_1` and so on, so `class` may be one. `x LIKE y` becomes the chain `x is like is y`."""
    found = list(_TOKEN.finditer(written))
    words, in_between = [one[0].lower() for one in found], False
    for match, word, before, after in zip(found, words, ["", *words], [*words[1:], ""], strict=False):
        if quoted := match["text"]:
            yield repr(re.sub(rf"""\\(['"\\])|{quoted[0]}({quoted[0]})""", r"\1\2", quoted[1:-1]))
        elif word in _INFIXES:
            in_between = word == "between"
            yield f"is not {word} is" if before == "not" else f"is {word} is"
        elif word == "and" and in_between:
            in_between = False
            yield "is"
        elif word == "not" and after in _INFIXES:
            continue
        elif word in _SPELLINGS:
            yield _SPELLINGS[word]
        elif name := match["name"] or match["word"]:
            names.append(name)
            yield f"_{len(names) - 1}"
        else:
            yield word if match["number"] or word not in "#'\"\\" else "?"  # Python would pass over a comment


def _not(node: Node) -> Node:
    return Node("not", TRUTH, [node])


class _Builder:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.columns = names, dict[Path, Node]()

    def build(self, tree: ast.expr, depth: int, kind: str | None = None) -> Node:
        if depth > _MAX_DEPTH:
            raise _too_deep()
        node = self._node(tree, depth + 1)
        if kind and node.kind not in (None, kind):
            raise self._error(tree, f"is {node.kind}, where {kind} is needed")
        return node

    def _error(self, tree: ast.expr, fault: str, remedy: str = _EXAMPLE) -> JobError:
        try:
            shown = re.sub(r"\b_(\d+)\b", lambda found: self._name(found[0]), ast.unparse(tree))
        except RecursionError:
            return _too_deep()
        shown = re.sub(rf"is (not )?({'|'.join(_INFIXES)}) is", r"\1\2", shown)
        return JobError(f"In data.filter, {_short(shown)} {fault}. {remedy}.")

    def _name(self, token: str) -> str:
        return self._names[int(token[1:])] if token[1:].isdigit() and int(token[1:]) < len(self._names) else token

    def _node(self, tree: ast.expr, depth: int) -> Node:
        match tree:
            case ast.Constant(bool(value)):
                return Node("constant", TRUTH, value=value)
            case ast.Constant(str(value)):
                return Node("constant", TEXT, value=value)
            case ast.Constant(int(value) | float(value)) if abs(value) < 1e300 and not math.isnan(value):
                return Node("constant", NUMBER, value=value)
            case ast.Constant(None):
                raise self._error(tree, "is no value", "Ask for it with: column is null")
            case ast.Name() | ast.Attribute() | ast.Subscript():
                path = self._path(tree, depth)
                return self.columns.setdefault(path, Node("column", None, value=path))
            case ast.BoolOp(operator, values):
                parts = [self.build(one, depth, TRUTH) for one in values]
                return Node("and" if isinstance(operator, ast.And) else "or", TRUTH, parts)
            case ast.UnaryOp(ast.Not(), operand):
                return _not(self.build(operand, depth, TRUTH))
            case ast.UnaryOp(ast.USub(), operand):
                if (inner := self.build(operand, depth, NUMBER)).is_constant:
                    return Node("constant", NUMBER, value=-inner.value)
                return Node("*", NUMBER, [inner, Node("constant", NUMBER, value=-1)])
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                sides = [self.build(one, depth, NUMBER) for one in (left, right)]
                if isinstance(operator, ast.Mod) and not (sides[1].is_constant and 0 < sides[1].value < 2**63):
                    raise self._error(tree, "is not supported", "Put a positive number after %")
                return Node(_ARITHMETIC[type(operator)], NUMBER, sides)
            case ast.Compare():
                return self._chain(tree, depth)
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(tree, name, arguments, depth)
            case ast.Call(ast.Attribute(owner, name), arguments, []):
                return self._call(tree, name, [owner, *arguments], depth)
        raise self._error(tree, "is not supported")

    def _path(self, tree: ast.expr, depth: int) -> Path:
        if depth > _MAX_DEPTH:
            raise _too_deep()
        match tree:
            case ast.Name(name):
                return (self._name(name),)
            case ast.Attribute(owner, name):
                return (*self._path(owner, depth + 1), self._name(name))
            case ast.Subscript(owner, ast.Constant(str(name))):
                return (*self._path(owner, depth + 1), name)
        raise self._error(tree, "is no column", "Name a field as meta.score, and search a list with: 'cat' in tags")

    def _call(self, tree: ast.expr, token: str, arguments: Sequence[ast.expr], depth: int) -> Node:
        name = self._name(token).lower()
        if (name := _SYNONYMS.get(name, name)) not in _FUNCTIONS:
            remedy = f"Use one of {', '.join(_FUNCTIONS)}, or a filter in data.stages"
            raise self._error(tree, "calls an unknown function", remedy)
        takes, gives = _FUNCTIONS[name]
        if len(arguments) != len(takes):
            raise self._error(tree, "has the wrong number of arguments", f"Give {name} {len(takes)}")
        operands = [self.build(one, depth, kind) for one, kind in zip(arguments, takes, strict=True)]
        if gives == TRUTH and not operands[1].is_constant:
            raise self._error(tree, "is not supported", "Give the text to look for in quotes")
        return Node(name, gives, operands)

    def _chain(self, tree: ast.Compare, depth: int) -> Node:
        first, *rest = tree.comparators
        if not (isinstance(first, ast.Name) and first.id in _INFIXES):
            links = zip([tree.left, *tree.comparators], tree.ops, tree.comparators, strict=False)
            return Node("and", TRUTH, [self._link(tree, *link, depth) for link in links])
        if first.id == "between" and len(rest) == 2:
            low, own, high = (self.build(one, depth) for one in (rest[0], tree.left, rest[1]))
            node = Node("and", TRUTH, [self._compared(tree, ">=", own, low), self._compared(tree, "<=", own, high)])
        elif first.id != "between" and len(rest) == 1 and (pattern := self.build(rest[0], depth, TEXT)).is_constant:
            node = Node(first.id, TRUTH, [self._varying(tree, self.build(tree.left, depth, TEXT)), pattern])
        else:
            raise self._error(tree, "is not supported", "Write: score between 1 and 2, or: text like '%cat%'")
        return _not(node) if isinstance(tree.ops[0], ast.IsNot) else node

    def _link(self, tree: ast.expr, left: ast.expr, operator: ast.cmpop, right: ast.expr, depth: int) -> Node:
        own, is_negated = self.build(left, depth), isinstance(operator, ast.NotEq | ast.IsNot | ast.NotIn)
        is_equality = isinstance(operator, ast.Eq | ast.NotEq | ast.Is | ast.IsNot)
        if is_equality and isinstance(right, ast.Constant) and right.value is None:
            node = Node("null", TRUTH, [self._varying(tree, own)])
        elif type(operator) in _COMPARISONS:
            return self._compared(tree, _COMPARISONS[type(operator)], own, self.build(right, depth))
        elif is_equality:  # as in SQL and Python, a null `is not true`
            equal = self._compared(tree, "==", own, self.build(right, depth, TRUTH))
            node = Node("and", TRUTH, [_not(Node("null", TRUTH, [equal])), equal])
        elif isinstance(right, ast.Tuple | ast.List | ast.Set):
            if not right.elts:
                raise self._error(tree, "has an empty list")
            node = Node("or", TRUTH, [self._compared(tree, "==", own, self.build(one, depth)) for one in right.elts])
        elif (other := self.build(right, depth)).is_constant:  # SQL's list of one
            node = self._compared(tree, "==", own, other)
        elif own.is_constant and other.kind in (None, TEXT):
            node = Node("contains", TRUTH, [other, own])
        else:
            raise self._error(tree, "is not supported", "Write: lang in ('en', 'de'), or: 'cat' in tags")
        return _not(node) if is_negated else node

    def _compared(self, tree: ast.expr, operation: str, left: Node, right: Node) -> Node:
        if left.is_constant:
            operation, left, right = _MIRRORED.get(operation, operation), self._varying(tree, right), left
        if left.kind and right.kind and left.kind != right.kind:
            raise self._error(tree, f"compares {left.kind} with {right.kind}")
        return Node(operation, TRUTH, [left, right])

    def _varying(self, tree: ast.expr, node: Node) -> Node:
        if node.is_constant:
            raise self._error(tree, "names no column", "Quotes make text. Put a column's name in `backticks`")
        return node
