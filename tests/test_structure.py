"""The rules of docs/architecture.md that the import linter cannot check."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"facade": "unknot", "tools": "unknot"} | {
    name: f"unknot.{name}"
    for name in ("actors", "bridges", "core", "policies", "storage", "transport", "values")
}


def module_name(path):
    folder, *parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join([PACKAGES[folder], *parts]).removesuffix(".__init__")


FILES = {module_name(path): path for each in PACKAGES for path in (ROOT / each).rglob("*.py")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}


def imported(tree, modules):
    """Wherever the import stands: in a function, or under `TYPE_CHECKING`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports are not followed"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                if (name := whole if whole in modules else node.module) in modules:
                    yield name


def sort_by_imports(trees):
    graph = {name: set(imported(tree, trees)) for name, tree in trees.items()}
    return list(TopologicalSorter(graph).static_order())


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


DOCUMENTED = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_field_defaults",
    "_fields",
    "_getframe",
    "_make",
    "_replace",
}
"""Of named tuples, `os` and `sys`: public, in spite of their names."""


def is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def private_uses(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name) if is_private(name) and not is_own(owner):
                yield name
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            ) if is_private(name) and not is_own(owner):
                yield name
            case ast.ImportFrom(module=module, names=aliases):
                yield from filter(is_private, [*module.split("."), *(it.name for it in aliases)])


def test_no_imports_run_in_a_circle():
    assert len(sort_by_imports(TREES)) == len(FILES) > 100


def test_only_the_listed_adapters_read_another_objects_private_names():
    page = (ROOT / "docs/architecture.md").read_text("utf-8").partition("| adapts to |")[2]
    listed = set(re.findall(r"^\| `(\S+\.py)` \|", page, re.MULTILINE))
    found = {
        FILES[name].relative_to(ROOT).as_posix(): uses
        for name, tree in TREES.items()
        if (uses := sorted(set(private_uses(tree))))
    }
    assert {file: uses for file, uses in found.items() if file not in listed} == {}
    assert listed <= found.keys()


def test_the_outer_parts_import_only_the_api_of_the_runtime():
    for name, tree in TREES.items():
        if FILES[name].relative_to(ROOT).parts[0] in ("bridges", "facade", "tools"):
            inside = [each for each in imported(tree, TREES) if each.startswith("unknot.actors")]
            assert [each for each in inside if not each.startswith("unknot.actors.api")] == [], name


def test_the_outer_parts_take_none_of_the_runtimes_own_classes():
    inner = {"Call", "Chain", "DomainRuntime", "FederationRuntime", "Home", "Mailbox"}
    for name, tree in TREES.items():
        if FILES[name].relative_to(ROOT).parts[0] in ("bridges", "facade", "tools"):
            taken = {
                alias.name
                for node in ast.walk(tree)
                if isinstance(node, ast.ImportFrom) and node.module.startswith("unknot.actors")
                for alias in node.names
            }
            assert not taken & inner, name


def test_the_checks_can_fail():
    hidden = "if TYPE_CHECKING:\n    from a import A"
    with pytest.raises(ValueError, match="cycle"):
        sort_by_imports({"a": ast.parse("import b"), "b": ast.parse(hidden)})
    code = "self._own; other._one; getattr(other, '_two'); from x import _three"
    assert sorted(private_uses(ast.parse(code))) == ["_one", "_three", "_two"]
