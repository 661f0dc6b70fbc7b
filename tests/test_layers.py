"""The borders between packages, as docs/architecture.md draws them."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import loopwise

ROOT = Path(loopwise.__file__).parent
RUNTIME = ["errors", "limits", "options", "version", "dump", "targets", "runtime"]
COMPILER = ["graph", "kernel", "ops", "rewrite", "recurrence", "streaming", "schedule", "codegen"]
# Each imports only from itself and from those before it.
LAYERS = [
    *RUNTIME,
    *("graph", "kernel", "ops", "frontends"),
    *("rewrite", "recurrence", "streaming", "schedule"),
    *("progress", "codegen", "pass_runner", "pipeline"),
    *("jit", "tools", "compat", "backend", "transformers", "cli", "__main__"),
]
MAY_USE_PROTOBUF = {"frontends", "jit", "tools", "compat", "cli"}
PROTOBUF = {"onnx", "google"}


class Import(NamedTuple):
    source: str
    target: str
    place: str  # "top", "function" or "typing".


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def imports_in(node, source, place="top"):
    if isinstance(node, ast.Import):
        yield from (Import(source, alias.name, place) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, f"{source} has a relative import"
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield Import(source, name if name in TREES else node.module, place)
    elif isinstance(node, ast.FunctionDef):
        place = "function"
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        place = "typing"
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, source, place)


IMPORTS = sorted({each for name, tree in TREES.items() for each in imports_in(tree, name)})
# The package itself only lists the public names, and imports them on first use.
OWN = [each for each in IMPORTS if each.target in TREES and "loopwise" not in each[:2]]


def layer_of(module):
    package = module.split(".")[1]
    return "jit" if package == "api" else package  # Only stored pickles name `api`.


@cache
def imported_at_top(module):
    parent = module.rpartition(".")[0]
    found = {each.target for each in IMPORTS if each.source == module and each.place == "top"}
    return found | ({parent} if parent in TREES else set())


@cache
def is_heavy(module):
    """Whether importing it loads `onnx` or the compiler."""
    seen, pending = set(), [module]
    while pending:
        seen.add(name := pending.pop())
        pending += imported_at_top(name) - seen
    compiler = {f"loopwise.{package}" for package in COMPILER}
    return any(name in compiler or name.partition(".")[0] in PROTOBUF for name in seen)


def test_packages_import_only_from_those_before_them():
    rank = {layer: at for at, layer in enumerate(LAYERS)}
    assert [each for each in OWN if rank[layer_of(each.target)] > rank[layer_of(each.source)]] == []


def test_modules_import_one_another_in_no_circle():
    order = TopologicalSorter()
    for each in OWN:
        order.add(each.source, each.target)
    order.prepare()


def test_protobuf_stays_at_the_edges():
    users = {each.source for each in IMPORTS if each.target.partition(".")[0] in PROTOBUF}
    assert {name for name in users if layer_of(name) not in MAY_USE_PROTOBUF} == set()


def test_the_runtime_needs_no_compiler_and_keeps_no_import_for_later():
    inside = [each for each in OWN if layer_of(each.source) in RUNTIME]
    assert [each for each in inside if is_heavy(each.target) or each.place == "function"] == []


def test_an_import_inside_a_function_leads_from_a_light_module_to_a_heavy_one():
    late = [each for each in OWN if each.place == "function"]
    assert [each for each in late if is_heavy(each.source) or not is_heavy(each.target)] == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    del homes["Builder"]  # The public one for graphs, and that of the tensor language.
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
