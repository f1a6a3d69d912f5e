"""Finds, in clang's dump of a kernel's syntax tree, what Metal refuses and OpenCL allows."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from tests.metalsim.errors import SimulatorError, quoting
from tests.metalsim.translate import CONST_REFERENCE, FILE_NAME

_BFLOAT = r"'(?:[^'\n]*':')?(?:const )?(?:__\w+ )?__bf16'"
_HALF = r"'(?:[^'\n]*':')?(?:const )?(?:__\w+ )?half'"
_IMPLICIT = r"ImplicitCastExpr [^'\n]*"
_RULES = (
    (rf"{_IMPLICIT}{_BFLOAT} <FloatingCast>\n", "Metal converts to bfloat only explicitly"),
    (
        rf"{_IMPLICIT}{_HALF} <FloatingCast>\n[^'\n]*{_BFLOAT}",
        "Metal converts bfloat to half only explicitly",
    ),
    (
        rf"CompoundAssignOperator [^'\n]*{_BFLOAT}[^\n]*ComputeResultTy='(?:[^'\n]*':')?float'",
        "Metal converts to bfloat only explicitly",
    ),
    (r"GotoStmt 0x", "Metal has no goto"),
    (
        r"CXX(?:New|Delete|Throw)Expr 0x",
        "Metal has no heap or exceptions",
    ),
    (r"CXXMethodDecl [^\n]*' virtual", "Metal has no virtual functions"),
    (
        r"VarDecl [^'\n]*'(?:[^'\n]*':')?"
        r"(?:(?:const |volatile )*__global [^'*&\n]*|[^'\n]*__global)'",
        "a static or program-scope variable must be in the constant address space",
    ),
)
_PATTERNS = [(re.compile(pattern), reason) for pattern, reason in _RULES]
# Where the text names no address space, OpenCL infers its generic one.
_UNQUALIFIED = re.compile(
    r"(?:(?:Var|Field|Function|CXXMethod)Decl|(?:CStyle|CXXReinterpret|CXXStatic)CastExpr) "
    r"([^'\n]*)'((?:const )?__generic [^'(\n]*[*&])"
)
_POINTER_PARAMETER = re.compile(r"ParmVarDecl [^'\n]* (\w+) '(?:const )?__private [^'\n]*\*")
_SHARED_REFERENCE = re.compile(
    rf"{_IMPLICIT}'const __generic [^\n]* lvalue <AddressSpaceConversion>\n"
    r"[^'\n]*'(?:const )?__(?:global|local) "
)
_LOCATION = re.compile(rf"\b(?:line|{re.escape(FILE_NAME)}):(\d+):\d+")
_END_OF_LOCATIONS = re.compile(r"['\n]")
_FUNCTION = re.compile(r"(?:FunctionDecl|CXXMethodDecl) (0x\w+)(?: parent \w+)?(?: prev (0x\w+))?")
_CALLEE = re.compile(
    r"' (?:lvalue )?(?:Function|CXXMethod) (0x\w+)|member function type>' \S+ (0x\w+)"
)


def check(source: str, tree: str) -> None:
    """Raise at the first fault."""
    for offset, reason in _faults(source, tree):
        raise SimulatorError("compile", quoting(reason, source, [_line(tree, offset)]))


def _faults(source: str, tree: str) -> Iterator[tuple[int, str]]:
    for pattern, reason in _PATTERNS:
        if match := pattern.search(tree):
            yield match.start(), reason
    # A kernel that uses tensor operations is only ever compiled as Metal 4.
    if "<MetalPerformancePrimitives/" not in source and (offset := tree.find("LambdaExpr 0x")) > 0:
        yield offset, "Metal has no lambdas before version 3.2"
    lines = source.split("\n")
    for match in _UNQUALIFIED.finditer(tree):
        if not _written_by_us(tree, match, lines):
            yield match.start(), "a pointer or reference must name its address space"
    for match in _POINTER_PARAMETER.finditer(tree):
        if _is_bare_array(match[1], lines[_line(tree, match.start()) - 1]):
            yield match.start(), "an array parameter must name its address space"
    for match in _SHARED_REFERENCE.finditer(tree):
        if "-CallExpr " in _parent(tree, match.start()):
            yield match.start(), "a thread reference cannot bind device or threadgroup memory"
    if (offset := _recursion(tree)) is not None:
        yield offset, "Metal kernels cannot recurse"


def _written_by_us(tree: str, match: re.Match[str], lines: list[str]) -> bool:
    """Whether the compiler made this reference, or the translation took `thread` from it."""
    if "&" not in match[2]:
        return False
    if " implicit " in match[1] or " implicit " in _parent(tree, match.start()):
        return True
    line = _line(tree, match.start())
    # A result's type may stand on the line above the function's name.
    is_result = match[0].startswith(("FunctionDecl", "CXXMethodDecl"))
    text = lines[max(line - 1 - is_result, 0) : line]
    return match[2].startswith("const") and bool(CONST_REFERENCE.search(" ".join(text)))


def _is_bare_array(name: str, line: str) -> bool:
    """OpenCL makes such a parameter private, so only the text tells it from a `thread` one."""
    parameter = re.search(rf"[(,]([\w\s:]*)\b{name}\b\s*(\[?)", "," + re.sub("<.*?>", "", line))
    return bool(parameter and parameter[2] and "thread" not in parameter[1].split())


def _parent(tree: str, offset: int) -> str:
    """The row of the node above the one at `offset`."""
    end, depth = tree.rfind("\n", 0, offset), _depth(tree, offset)
    while end > 0 and _depth(tree, end) >= depth:
        end = tree.rfind("\n", 0, end)
    return tree[tree.rfind("\n", 0, end) + 1 : end]


def _depth(tree: str, offset: int) -> int:
    """How far the node on the row that holds `offset` is indented."""
    start = tree.rfind("\n", 0, offset) + 1
    return tree.find("-", start) - start


def _line(tree: str, offset: int) -> int:
    """The last line that a node's row names. The dump leaves out a line that it would repeat."""
    end = _END_OF_LOCATIONS.search(tree, offset).start()
    while end > 0:
        start = tree.rfind("\n", 0, end)
        if found := _LOCATION.findall(tree, start + 1, end):
            return int(found[-1])
        end = start
    return 0


def _recursion(tree: str) -> int | None:
    """Where a function that can reach itself is declared, if there is one."""
    functions = list(_FUNCTION.finditer(tree))
    calls: dict[str, set[str]] = {}
    ends = [function.start() for function in functions[1:]] + [len(tree)]
    for function, end in zip(functions, ends, strict=True):
        end = _end_of_node(tree, function.start(), end)
        callees = {"".join(ids) for ids in _CALLEE.findall(tree, function.start(), end)}
        calls.setdefault(function[1], set()).update(callees)
        if function[2]:
            calls.setdefault(function[2], set()).add(function[1])
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as cycle:
        return next(function.start() for function in functions if function[1] in cycle.args[1])
    return None


def _end_of_node(tree: str, offset: int, limit: int) -> int:
    sibling = re.compile(rf"\n[ |`]{{0,{_depth(tree, offset)}}}-").search(tree, offset, limit)
    return sibling.start() if sibling else limit
