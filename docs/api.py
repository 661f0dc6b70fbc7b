"""Writes api.md from the signatures and docstrings of the public names: `python docs/api.py`."""

import ast
import inspect
import re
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
    "Streams": ("jit.streaming", "runtime"),
    "Optimizing and transforms": ("tools.optimize", "tools.faster", "tools.quantize", "rewrite"),
    "Building and loading graphs": ("tools.builder", "tools.kaldi", "graph"),
    "Errors and warnings": ("errors", "streaming", "jit.mixed"),
    "ONNX Runtime's names": ("compat",),
}
OPAQUE = {"Graph"}  # Users pass one along. Its members belong to the compiler.
MADE_BY_FUNCTIONS = {"Model", "Stream"}
WIDTH = 100


def public_names():
    """Each name that the package exports, with its module."""
    stub = ast.parse(Path(loopwise.__file__).with_suffix(".pyi").read_text())
    return {alias.name: f"loopwise.{node.module}" for node in stub.body for alias in node.names}


def signature(function, indent=""):
    """As written in the source, since evaluated annotations differ between versions of Python."""
    arguments = ast.unparse(function.args)
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    decorators = [ast.unparse(each) for each in function.decorator_list]
    lines = [f"@{name}" for name in ("property", "staticmethod") if name in decorators]
    # Lines break only between arguments.
    text = f"def {function.name}({arguments}){result}".replace(" ", "\0")
    text = re.sub(r",\0(?=\*|\w+[:=])", ", ", text)
    lines += textwrap.wrap(
        text, WIDTH - len(indent), subsequent_indent=" " * 8, break_long_words=False
    )
    return [indent + line.replace("\0", " ") for line in lines]


def parsed(item):
    return ast.parse(inspect.getsource(item)).body[0]


def members(kind):
    """Its own, and those of our base classes."""
    nodes = {}
    for base in kind.__mro__:
        for node in parsed(base).body if base.__module__.startswith("loopwise") else ():
            if isinstance(node, ast.FunctionDef):
                nodes.setdefault(node.name, node)
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                nodes.setdefault(re.match(r"\w+", ast.unparse(node))[0], node)
    for name, node in nodes.items():
        if name.startswith("_") and (name != "__init__" or kind.__name__ in MADE_BY_FUNCTIONS):
            continue
        if isinstance(node, ast.FunctionDef):
            yield from signature(node, " " * 4)
            if text := ast.get_docstring(node):
                yield textwrap.indent(f'"""{text}"""', " " * 8)
        elif "Refused(" not in (line := ast.unparse(node)):
            yield f"    {line}"


def fenced(code):
    return f"```py3\n{code}\n```"  # A name for Python under which formatters leave it alone.


def entry(name, module):
    item = getattr(import_module(module), name)
    if isinstance(item, str):
        return [f"### {name}".replace("_", r"\_"), "A string."]
    if not inspect.isclass(item) and not inspect.isfunction(item):
        return [f"### {name}", inspect.getdoc(item)]
    definition = parsed(item)
    if inspect.isfunction(item):
        lines = signature(definition)
    else:
        bases = ", ".join(map(ast.unparse, definition.bases))
        lines = [f"class {name}({bases})" if bases else f"class {name}"]
        lines += [] if name in OPAQUE else members(item)
    # A paragraph with an assignment at the start of a line is an example.
    paragraphs = (ast.get_docstring(definition) or "").split("\n\n")
    prose = (fenced(text) if re.search(r"(?m)^\w+ = ", text) else text for text in paragraphs)
    return [f"### {name}", fenced("\n".join(lines)), *prose]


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
