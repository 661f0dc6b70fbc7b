import html
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console

import loopwise as lw
from loopwise.tools.explain.terminal import summary
from tests.support import noise, parse

NAME = "</script></title><img src=x>'\"&amp;{{7*7}}[bold]:x:\x1b[2J\x07\u202e\n"
SHOWN = "</script></title><img src=x>'\"&amp;{{7*7}}[bold]:x:\\x1b[2J\\x07\\u202e\\n"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=500,800 --dump-dom"""
VISITOR = """<script>
const count = () => document.querySelectorAll("#kernels tbody tr").length;
const seen = { first: count(), images: document.images.length };
document.getElementById("more").click();
seen.all = count();
seen.overflows = document.documentElement.scrollWidth > innerWidth;
const box = document.getElementById("filter");
box.value = "<img";
box.dispatchEvent(new Event("input"));
seen.filtered = count();
seen.name = document.querySelector("#kernels .name").textContent;
document.querySelector("rect").dispatchEvent(new Event("pointerover", { bubbles: true }));
seen.caption = document.querySelector("figcaption").textContent;
document.body.replaceChildren(JSON.stringify(seen));
</script>"""


@pytest.fixture(scope="module")
def found():
    lines = " ".join(f"v{at + 1} = MatMul(v{at}, w)" for at in range(30))
    model = parse(f"g (float[T,8] v0) => (float[T,8] v30) {{ {lines} }}", w=noise(8, 8) / 3)
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = NAME
    model.graph.node[-1].output[0] = model.graph.output[0].name = NAME + "y"
    return replace(lw.explain(model, seconds=0), model=NAME)


def test_names_stay_text_and_nothing_is_fetched(found):
    tags, parser, page = [], HTMLParser(), found.html()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert [tag for tag, _ in tags if tag in ("script", "img", "link")] == ["script"]
    assert all(each.get("href", "#")[0] == "#" and "src" not in each for _, each in tags)
    assert SHOWN in html.unescape(page) and page.replace("\n", "").isprintable()


def test_names_stay_text_in_the_terminal(found):
    console = Console(file=io.StringIO(), width=400)
    console.print(summary(found, top=30))
    text = console.file.getvalue()
    assert text.count(SHOWN) >= 4 and text.replace("\n", "").isprintable()


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
def test_in_a_narrow_browser(found, tmp_path):
    page = tmp_path / "page.html"
    page.write_text(found.html().replace("</body>", f"{VISITOR}</body>"), encoding="utf-8")
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    result = subprocess.run(
        [BROWSER, *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", result.stdout, re.S)[1]))
    assert (seen["first"], seen["all"], seen["images"], seen["overflows"]) == (25, 30, 0, False)
    assert seen["filtered"] == sum(NAME in "".join(k.nodes) for k in found.kernels) > 0
    assert SHOWN in seen["name"] and SHOWN in seen["caption"]
