"""Writes api.md from the signatures and docstrings of the public names: `python docs/api.py`."""

import ast
import inspect
import textwrap
from importlib import import_module
from pathlib import Path

import loopwise

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# API reference

<!-- `python docs/api.py` writes this page. -->

Every public name of `import loopwise as lw`. The keyword options are explained in
[compile.md](compile.md#options). A `ModelSource` is a path, bytes, ONNX text, an `onnx.ModelProto`
or a `Graph`."""
# A name goes under the last heading that has the start of its module.
SECTIONS = {
    "Compiling and running": ("",),
    "Streams": ("api.stream", "api.batch"),
    "Optimizing and transforms": ("api.optimize", "api.faster", "rewrite"),
    "Building and loading graphs": ("api.builder", "api.kaldi", "graph"),
    "Errors and warnings": ("errors", "streaming", "api.mixed"),
    "ONNX Runtime's names": ("api.session",),
}
OPAQUE = {"Graph"}  # Users pass one along. Its members belong to the compiler.
WIDTH = 100


def public_names():
    """Each name that the package exports, with its module."""
    return {
        alias.name: node.module
        for node in ast.walk(ast.parse(inspect.getsource(loopwise)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname == alias.name
    }


def signature(function, indent=""):
    """As written in the source, since evaluated annotations differ between versions of Python."""
    arguments = ast.unparse(function.args)
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    decorators = [ast.unparse(each) for each in function.decorator_list]
    lines = [f"@{name}" for name in ("property", "staticmethod") if name in decorators]
    # Lines break only between arguments.
    text = f"def {function.name}({arguments}){result}".replace(" ", "\0").replace(",\0", ", ")
    lines += textwrap.wrap(
        text, WIDTH - len(indent), subsequent_indent=" " * 8, break_long_words=False
    )
    return [indent + line.replace("\0", " ") for line in lines]


def members(definition):
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            if not node.name.startswith("_") or node.name in ("__init__", "__call__"):
                yield from signature(node, " " * 4)
                if text := ast.get_docstring(node):
                    yield textwrap.indent(f'"""{text}"""', " " * 8)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            if not (line := ast.unparse(node)).startswith("_"):
                yield f"    {line}"


def entry(name, module):
    item = getattr(import_module(module), name)
    if isinstance(item, str):
        return [f"### {name}".replace("_", r"\_"), "A string."]
    if not inspect.isclass(item) and not inspect.isfunction(item):
        return [f"### {name}", inspect.getdoc(item)]
    [definition] = ast.parse(inspect.getsource(item)).body
    if inspect.isfunction(item):
        lines = signature(definition)
    else:
        bases = ", ".join(map(ast.unparse, definition.bases))
        lines = [f"class {name}({bases})" if bases else f"class {name}"]
        lines += [] if name in OPAQUE else members(definition)
    return [f"### {name}", "\n".join(["```py3", *lines, "```"]), ast.get_docstring(definition)]


def page():
    sections = {heading: [] for heading in SECTIONS}
    for name, module in sorted(public_names().items(), key=lambda pair: pair[0].swapcase()):
        inner = module.removeprefix("loopwise.")
        *_, heading = (heading for heading, starts in SECTIONS.items() if inner.startswith(starts))
        sections[heading] += filter(None, entry(name, module))
    parts = [part for heading, entries in sections.items() for part in (f"## {heading}", *entries)]
    return "\n\n".join([HEAD, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
