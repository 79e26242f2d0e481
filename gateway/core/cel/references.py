"""What an expression reads, and what it compares that with, as far as its syntax tree shows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from gateway.core.cel.syntax import Call, Constant, Has, ListOf, Macro, Name, Node, Select, children

ITEM = "[]"
"""In a path, any item of a list."""

Path = tuple[str, ...]
"""A variable and the fields below it, such as `("recent", ITEM, "args", "amount")`."""
Use = Literal["value", "presence", "items"]
_Scope = Mapping[str, Path]
"""The path that each name stands for. It is empty for a macro's variable whose items have none."""

LABELS, TYPED, PAST_CALLS = (("conversation", name) for name in ("labels", "typed", "calls"))
TOOL_NAMES = (("tool", "name"), ("recent", ITEM, "tool"), (*PAST_CALLS, ITEM, "tool"))
_EQUALITIES = ("_==_", "_!=_")
_ORDERINGS = ("_<_", "_<=_", "_>_", "_>=_")


@dataclass(frozen=True)
class Reference:
    path: Path
    use: Use
    """It is "items" if it is only counted or visited. What a visit reads has references of its own."""

    def field_of(self, owner: Path) -> str | None:
        """The field of `owner` that the path goes through."""
        return self.path[len(owner)] if self.path[:-1][: len(owner)] == owner else None


@dataclass(frozen=True)
class Comparison:
    path: Path
    other: Path | Constant
    is_equality: bool
    """By `==`, `!=` or `in`, and not by order."""

    @property
    def text(self) -> str | None:
        """The literal text that the path is tested for, if that is what it is."""
        value = self.other.value if isinstance(self.other, Constant) else None
        return value if self.is_equality and isinstance(value, str) else None


class Analysis:
    """The references and the comparisons in a syntax tree."""

    def __init__(self, tree: Node, variables: Iterable[str]) -> None:
        self.references: list[Reference] = []
        self.comparisons: list[Comparison] = []
        self._read(tree, {name: (name,) for name in variables})

    def _read(self, node: Node, scope: _Scope, use: Use | None = "value") -> None:
        """`use` is None for a node that is only the start of a longer path."""
        if use and (path := _path(node, scope)):
            self.references.append(Reference(path, use))
        match node:
            case Select(operand) | Call("_[_]", (operand, Constant(int()))):
                self._read(operand, scope, None)
            case Has(operand, field):
                self._test(operand, field, scope)
            case Call("@in", (Constant(str(field)), operand)) if _is_map(_path(operand, scope)):
                self._test(operand, field, scope)
            case Call("size", (operand,)):
                self._read(operand, scope, "items")
            case Call("typed", (operand, text)):
                self.references.append(
                    Reference(_below(_path(operand, scope), "typed") or ("typed",), "value")
                )
                self._read(text, scope)
            case Macro(_, items, variable):
                self._read(items, scope, "items")
                for part in node.body:
                    self._read(part, {**scope, variable: _below(_path(items, scope), ITEM)})
            case _:
                self._compare(node, scope)
                for child in children(node):
                    self._read(child, scope)

    def _test(self, operand: Node, field: str, scope: _Scope) -> None:
        if path := _below(_path(operand, scope), field):
            self.references.append(Reference(path, "presence"))
        self._read(operand, scope, None)

    def _compare(self, node: Node, scope: _Scope) -> None:
        match node:
            case Call("@in", (value, ListOf(items))):
                pairs = [(_operand(value, scope), _operand(item, scope)) for item in items]
            case Call("@in", (value, container)):
                pairs = [(_operand(value, scope), _below(_path(container, scope), ITEM))]
            case Call(function, (left, right)) if function in _EQUALITIES + _ORDERINGS:
                pairs = [(_operand(left, scope), _operand(right, scope))]
            case _:
                return
        for one, other in pairs:
            one, other = (other, one) if isinstance(one, Constant) else (one, other)
            if one and other and isinstance(one, tuple):
                self.comparisons.append(Comparison(one, other, node.function not in _ORDERINGS))


def fields_read(references: Iterable[Reference], owner: Path) -> frozenset[str] | None:
    """The fields of the map at `owner` that are read; None if any may be."""
    fields = set()
    for reference in references:
        if field := reference.field_of(owner):
            fields.add(field)
        elif reference.path == owner[: len(reference.path)]:
            only_visits_a_list = reference.use == "items" and ITEM in owner[len(reference.path) :]
            if reference.use != "presence" and not only_visits_a_list:
                return None
    return None if ITEM in fields else frozenset(fields)


def selection(node: Node, variable: str, field: str) -> frozenset[str] | None:
    """The values that `field` must have for an item of the list `variable` to matter; None if any item can.

    They are known if each use of the list is like `list.filter(c, c.field == "…" && …)`.
    """
    match node:
        case Name(name) if name == variable:
            return None
        case Macro(kind, Name(name), item, condition) if name == variable and condition and kind != "all":
            inside = (selection(part, variable, field) for part in node.body)
            return union([_required(condition, item, field), *inside])
    return union(selection(child, variable, field) for child in children(node))


def dotted(path: Path) -> str:
    """As messages write it: `args.lines[].sku`."""
    return ".".join(path).replace(f".{ITEM}", ITEM)


def union(sets: Iterable[frozenset[str] | None]) -> frozenset[str] | None:
    """Of sets among which None stands for everything."""
    found = list(sets)
    return None if None in found else frozenset().union(*filter(None, found))


def _required(condition: Node, item: str, field: str) -> frozenset[str] | None:
    """The values of `item.field` without which the condition is false."""
    match condition:
        case Call("_&&_", sides):
            return next(filter(None, (_required(side, item, field) for side in sides)), None)
        case Call("_||_", sides):
            return union(_required(side, item, field) for side in sides)
        case Call("@in", (Select(Name(name), selected), ListOf(options))):
            pass
        case Call("_==_", (Select(Name(name), selected), option) | (option, Select(Name(name), selected))):
            options = (option,)
        case _:
            return None
    texts = [each.value for each in options if isinstance(each, Constant) and isinstance(each.value, str)]
    return frozenset(texts) if (name, selected) == (item, field) and len(texts) == len(options) else None


def _path(node: Node, scope: _Scope) -> Path:
    """Empty if the node's value is computed."""
    match node:
        case Name(name):
            return scope.get(name, ())
        case Select(operand, field):
            return _below(_path(operand, scope), field)
        case Call("_[_]", (operand, Constant(int()))):
            return _below(_path(operand, scope), ITEM)
        case Macro("filter", items):
            return _path(items, scope)
    return ()


def _below(path: Path, step: str) -> Path:
    return (*path, step) if path else ()


def _operand(node: Node, scope: _Scope) -> Path | Constant:
    return node if isinstance(node, Constant) else _path(node, scope)


def _is_map(path: Path) -> bool:
    earlier = ("recent", ITEM, "args"), (*PAST_CALLS, ITEM, "args")
    return path in (("args",), *earlier, ("user", "claims"), ("approver", "claims"))
