"""What import-linter cannot see: names that are private to another package."""

import ast

import pytest

from tests.cli import ROOT

NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(trees):
    """By file, the private names that are used but that none of these files defines."""
    nodes = {file: list(ast.walk(tree)) for file, tree in trees.items()}
    own = set(NAMED_TUPLE)
    for node in (node for found in nodes.values() for node in found):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            own |= {node.attr} if isinstance(node.ctx, ast.Store) else set()

    def names(node):
        if isinstance(node, ast.Attribute) and node.attr not in own:
            return [node.attr]
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            return ".".join(paths).split(".")
        return []

    used = {f: {n for node in ns for n in names(node) if is_private(n)} for f, ns in nodes.items()}
    return {file: found for file, found in used.items() if found}


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("ema", {"torch_private.py", "deepspeed_private.py"}),
        ("tasks", set()),
        ("trainer", {"torch_private.py", "hydra_private.py"}),
    ],
)
def test_private_parts_of_other_packages_stand_in_one_module(package, allowed):
    files = (ROOT / package).rglob("*.py")
    trees = {str(f.relative_to(ROOT / package)): ast.parse(f.read_bytes()) for f in files}
    found = foreign_private_names(trees)
    assert found.pop("engine/interrupts.py", set()) <= {"_signal"}
    assert found.keys() == allowed, found
