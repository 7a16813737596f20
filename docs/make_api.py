"""Writes docs/api.md from the docstrings of the names in protomotions_eval/__init__.pyi.

    python docs/make_api.py

It parses the source and imports none of it, so it needs no optional package and shows signatures as they are written.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = "protomotions_eval"
Definition = ast.ClassDef | ast.FunctionDef

INTRODUCTION = """# API reference

These are the names that `import protomotions_eval as pe` gives. [Python](python.md) says which function belongs to
which command. `python docs/make_api.py` generates this page from the docstrings, so edit those instead."""
# A name is listed under the title of the package that defines it.
SECTIONS = {
    "workflows": "Workflows",
    "results": "Results",
    "reporting": "Reports",
    "motion_lib": "Clips",
    "model": "Robots, contracts and conditions",
    "policies": "Policies",
    "evaluator": "The evaluator",
    "env": "Envs",
    "sim": "Simulators",
    "tasks": "Tasks",
    "integrations": "Integrations",
}


@cache
def _statements(module: str) -> tuple[str, list[ast.stmt]]:
    """Returns the module's package and its top-level statements."""
    path = ROOT.joinpath(*module.split("."))
    file = next(it for it in (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py")) if it.exists())
    return module if path.is_dir() else module.rpartition(".")[0], ast.parse(file.read_text()).body


def _find(module: str, name: str) -> tuple[str, Definition] | None:
    """Follows imports to the module and the node that define the name. Returns None for another library's name."""
    if not (ROOT / module.partition(".")[0]).is_dir():
        return None
    package, statements = _statements(module)
    for node in reversed(statements):
        if isinstance(node, Definition) and node.name == name:
            return module, node
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return _find(resolve_name("." * node.level + (node.module or ""), package), alias.name)
    return None


@cache
def _public() -> dict[str, tuple[str, Definition]]:
    imports = [node for node in _statements(PACKAGE)[1] if isinstance(node, ast.ImportFrom)]
    names = sorted((alias.asname or alias.name for node in imports for alias in node.names), key=str.lower)
    return {name: _find(PACKAGE, name) for name in names}


def undocumented() -> list[str]:
    return [name for name, (_, node) in _public().items() if not ast.get_docstring(node)]


def _markdown(docstring: str | None) -> str:
    """Turns the entries of Google-style sections, such as `Args:`, into lists."""
    blocks = []
    for block in (docstring or "").split("\n\n"):
        title, _, body = block.partition("\n")
        if re.fullmatch(r"(Args|Attributes|Raises|Returns|Yields):", title):
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", body)]
            block = "\n".join([f"{title}\n", *("- " + re.sub(r"^([\w*, ]+):", r"`\1`:", it) for it in entries)])
        blocks.append(block)
    return "\n\n".join(blocks)


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return f"{name}({arguments}){returns}"


class _PlainTypes(ast.NodeTransformer):
    """Removes the validators and serializers from a field's annotation."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        wrapper = ast.unparse(node.value)
        if wrapper in ("Annotated", "SerializeAsAny"):
            return self.visit(node.slice.elts[0] if wrapper == "Annotated" else node.slice)
        return self.generic_visit(node)


def _default(value: ast.expr | None) -> str:
    """Returns ` = DEFAULT` for a field, looking inside pydantic's `Field` and dataclasses' `field`."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("Field", "field"):
        value = next(iter([*value.args, *(it.value for it in value.keywords if it.arg == "default")]), None)
    return "" if value is None else f" = {ast.unparse(value)}"


def _members(module: str, node: ast.ClassDef) -> Iterator[tuple[str, str, str]]:
    """Yields each public member's name, declaration and docstring, with those of bases that have no entry."""
    for base in node.bases:
        if (name := ast.unparse(base)) not in _public() and name != "Config" and (found := _find(module, name)):
            yield from _members(*found)
    for member, following in pairwise([*node.body, None]):
        if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            docstring = inspect.cleandoc(str(following.value.value)) if is_text else ""
            name, annotation = member.target.id, ast.unparse(_PlainTypes().visit(member.annotation))
            if not annotation.startswith("ClassVar"):
                yield name, f"{name}: {annotation}{_default(member.value)}", docstring
        elif isinstance(member, ast.FunctionDef):
            decorators, docstring = " ".join(map(ast.unparse, member.decorator_list)), ast.get_docstring(member) or ""
            if "property" in decorators:
                yield member.name, f"{member.name}: {ast.unparse(member.returns)}", docstring
            elif not re.search("setter|validator|serializer", decorators):
                name = node.name if member.name == "__init__" else member.name
                yield member.name, _signature(name, member), docstring


def _entry(name: str, module: str, node: Definition) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield f"`{_signature(name, node)}`"
    yield _markdown(ast.get_docstring(node))
    if isinstance(node, ast.ClassDef):
        if bases := [f"[`{it}`](#{it.lower()})" for it in map(ast.unparse, node.bases) if it in _public()]:
            yield f"It also has the members of {' and '.join(bases)}."
        items = {
            member: f"- `{declaration}`" + (": " + re.sub(r"\n(?=.)", "\n  ", _markdown(text)) if text else "")
            for member, declaration, text in _members(module, node)
            if member in ("__init__", "__call__") or not member.startswith(("_", "model_"))
        }
        if items:
            yield "\n".join(["Members:\n", *items.values()])


def page() -> str:
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS.values()}
    for name, (module, node) in _public().items():
        title = SECTIONS.get(module.removeprefix(f"{PACKAGE}.").partition(".")[0], "Other")
        sections.setdefault(title, []).extend(_entry(name, module, node))
    blocks = [block for title, entries in sections.items() if entries for block in (f"## {title}", *entries) if block]
    return "\n\n".join([INTRODUCTION, *blocks]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page())
    if names := undocumented():
        raise SystemExit(f"These public names have no docstring: {', '.join(names)}")
