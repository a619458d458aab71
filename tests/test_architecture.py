"""Imports follow the levels in CONTRIBUTING.md, form no cycle, and respect private names."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

import skconv

PACKAGE = Path(skconv.__file__).parent
CONTRIBUTING = Path(__file__).parents[1] / "CONTRIBUTING.md"
NAMEDTUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
NUMBA_API = {"_cache"}  # a dispatcher has no public way to replace its cache


def get_module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {get_module_name(p): ast.parse(p.read_text("utf-8")) for p in PACKAGE.rglob("*.py")}


def read_levels():
    """Return the row index of each top-level module in the architecture table."""
    rows = re.findall(r"^\| (`.*?) \|", CONTRIBUTING.read_text("utf-8"), re.MULTILINE)
    return {name: level for level, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def iter_imports(tree):
    """Yield (module, member) for each import from skconv; member is None for a whole module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield (submodule, None) if submodule in MODULES else (node.module, alias.name)


def build_import_graph():
    return {name: {module for module, _ in iter_imports(tree)} for name, tree in MODULES.items()}


def is_private(name):
    return (
        name.startswith("_") and not name.endswith("__") and name not in NAMEDTUPLE_API | NUMBA_API
    )


def find_defined_members(tree):
    """Return the names that the classes in `tree` define, in their bodies or on `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def find_inherited_members(module_name):
    """Return the names that the module's classes inherit."""
    names = set()
    for _, cls in inspect.getmembers(importlib.import_module(module_name), inspect.isclass):
        for base in cls.__mro__[1:] if cls.__module__ == module_name else ():
            names.update(vars(base))
            if base.__module__ in MODULES:
                names |= find_defined_members(ast.parse(inspect.getsource(base)))
    return names


def find_foreign_attributes(tree):
    """Return the private attributes that `tree` uses and does not define."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                names.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                names.add(name)
    return set(filter(is_private, names)) - find_defined_members(tree)


def test_imports_point_down():
    levels = read_levels()
    edges = {
        (importer.split(".")[1], imported.split(".")[1])
        for importer, modules in build_import_graph().items()
        for imported in modules
        if "." in importer and "." in imported and importer != "skconv.__main__"
    }
    assert ("_engine", "_kernels") in edges
    assert not {(source, target) for source, target in edges if levels[source] > levels[target]}


def test_imports_form_no_cycle():
    try:
        graphlib.TopologicalSorter(build_import_graph()).prepare()
    except graphlib.CycleError as error:
        pytest.fail("Import cycle: " + " imports ".join(reversed(error.args[1])))


def test_no_module_uses_private_members_of_another():
    violations = set()
    for name, tree in MODULES.items():
        members = {member for _, member in iter_imports(tree) if member and is_private(member)}
        if attributes := find_foreign_attributes(tree):
            members |= attributes - find_inherited_members(name)
        violations |= {f"{name} uses {member}" for member in members}
    assert not violations, "\n".join(sorted(violations))


def test_private_attribute_access_is_detected():
    source = "self._own = a._own + b._other + c._replace().__doc__ + getattr(d, '_dynamic')"
    assert find_foreign_attributes(ast.parse(source)) == {"_other", "_dynamic"}


def test_kernels_do_not_import_scikit_learn():
    assert not [path for path in PACKAGE.glob("_kernels/*.py") if "sklearn" in path.read_text()]
