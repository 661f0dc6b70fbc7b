import ast
from pathlib import Path

import loopwise

ROOT = Path(loopwise.__file__).parent
LAYERS = [
    *("errors", "limits", "options", "runtime", "graph", "kernel", "ops", "formats", "rewrite"),
    *(
        "recurrence",
        "streaming",
        "schedule",
        "codegen",
        "exporting",
        "pipeline",
        "report",
        "api",
        "backend",
        "cli",
    ),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        if layer.startswith("__"):
            continue
        for name in imports(path):
            package, _, rest = name.partition(".")
            if package == "loopwise" and rest:
                assert LAYERS.index(rest.split(".")[0]) <= LAYERS.index(layer), (path, name)
            assert package != "onnx" or layer in ("formats", "api", "backend", "cli"), (path, name)
