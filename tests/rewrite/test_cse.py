"""What common-subgraph elimination merges, and what it must keep apart."""

import numpy as np
import onnx
import pytest

import loopwise as lw
from loopwise import recurrence
from loopwise.rewrite.simplify import PASS_NAMES
from tests.rewrite.checks import all_nodes, checked, operators
from tests.support import noise, parse

ONLY_CSE = {*PASS_NAMES, *recurrence.PASS_NAMES} - {"cse", "dce"}
TWINS = "g (float[N] x) => (float[N] y) { [one] a = Exp(x)  [two] b = Exp(x)  y = Sub(a, b) }"


def merged(text, **weights):
    return operators(checked(parse(text, **weights), skip=ONLY_CSE))


def test_whole_subgraphs_collapse_through_operand_order():
    text = """g (float[N] x, float[N] z) => (float[N] y) {
        a = Add(x, z)  b = Exp(a)  c = Add(z, x)  d = Exp(c)  y = Mul(b, d) }"""
    assert merged(text) == "Add Exp Mul"
    assert merged(text.replace("Add", "Sub")) == "Exp Exp Mul Sub Sub"


@pytest.mark.parametrize(("alpha", "count"), [(0.01, 1), (0.02, 2)])
def test_a_default_equals_its_spelling(alpha, count):
    text = f"""g (float[N] x) => (float[N] y) {{
        a = LeakyRelu(x)  b = LeakyRelu<alpha={alpha}>(x)  y = Add(a, b) }}"""
    assert merged(text).count("LeakyRelu") == count


def test_attributes_keep_the_sign_of_zero():
    text = """g (float[N] x) => (float[N] y) {
        a = LeakyRelu<alpha=0.0>(x)  b = LeakyRelu<alpha=-0.0>(x)  y = Add(a, b) }"""
    assert merged(text).count("LeakyRelu") == 2


def test_large_constants_compare_by_all_their_bytes():
    text = """g (float[5000] x) => (float[5000] y) {
        a = Mul(x, u)  b = Mul(x, v)  c = Mul(x, w)  d = Mul(x, t)  y = Sum(a, b, c, d) }"""
    base, other = noise(5000), noise(5000)
    other[1] += 1
    result = checked(parse(text, u=base, v=other, w=base, t=other))
    assert operators(result) == "Mul Mul Sum"
    assert len(result.graph.initializer) == 2


def test_names_and_annotations_do_not_count():
    model = parse(TWINS)
    model.graph.node[1].doc_string = "from line 7"
    model.graph.node[1].metadata_props.add(key="stack", value="forward")
    assert operators(checked(model)) == "Exp Sub"


@pytest.mark.parametrize("name", ["one", "two", "a", "b"])
def test_preserved_twins_stay_in_either_order(name):
    assert operators(checked(parse(TWINS), preserve={name})) == "Exp Exp Sub"


def test_preserved_values_are_not_removed_or_renamed():
    text = "g (float[N] x) => (float[N] y) { a = Exp(x)  dead = Sin(x)  y = Identity(a) }"
    result = checked(parse(text), preserve={"a", "dead"})
    assert {node.output[0] for node in result.graph.node} == {"a", "dead", "y"}


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniformLike<seed=1.0>(x)"])
def test_random_draws_stay_apart(draw):
    model = parse(f"g (float[N] x) => (float[N] y) {{ a = {draw}  b = {draw}  y = Sub(a, b) }}")
    assert len(lw.optimize(model).graph.node) == 3


def test_custom_operators_pass_through():
    model = parse(
        """g (float[N] x) => (float[N] y) {
        a = my.Exp<mode="fast">(x)  b = my.Exp<mode="fast">(x)  log = my.Print(a)
        c = my.Identity(b)  y = Sub(a, c) }"""
    )
    model.opset_import.add(domain="my", version=3)
    assert lw.optimize(model).graph.node == model.graph.node


def test_inside_bodies_and_across_captures():
    text = """g (float[N] x, float[T,N] s) => (float[N] y) { a = Exp(x)  b = Exp(x)
        y = Scan<num_scan_inputs=1, body = step (float[N] h, float[N] f) => (float[N] next) {
            p = Mul(a, f)  q = Mul(f, b)  r = Add(p, q)  next = Add(h, r) }>(x, s) }"""
    assert merged(text) == "Add Add Exp Mul Scan"


@pytest.mark.parametrize(("inner", "count"), [("Sin", 1), ("Cos", 2), ("RandomNormalLike", 2)])
def test_equal_branches_merge(inner, count):
    first = "Sin" if inner == "Cos" else inner
    model = parse(
        f"""g (float[N] x, bool p) => (float[N] y) {{
        a = If(p) <then_branch = t () => (float[N] r) {{ r = {first}(x) }},
                   else_branch = e () => (float[N] s) {{ s = Neg(x) }}>
        b = If(p) <then_branch = u () => (float[N] k) {{ k = {inner}(x) }},
                   else_branch = f () => (float[N] l) {{ l = Neg(x) }}>
        y = Add(a, b) }}"""
    )
    result = lw.optimize(model) if "Random" in inner else checked(model)
    assert operators(result).count("If") == count


def test_what_only_a_dead_part_of_a_branch_reads_is_removed():
    text = """g (float[N] x, bool p) => (float[2] y) { a = Exp(x)
        y = If(p) <then_branch = t () => (float[2] r) { d = Sin(a)  r = Neg(w) },
                   else_branch = e () => (float[2] s) { s = Identity(w) }> }"""
    result = checked(parse(text, w=np.float32([1, 2])), sizes=(1, 2, 3, 4))
    assert [node.op_type for node in all_nodes(result.graph)] == ["If"]
    onnx.checker.check_model(result, full_check=True)
