"""Users' rules, the general form of a transform, and the registry."""

import pytest

import loopwise as lw
from loopwise import op
from loopwise.rewrite import registry
from tests.rewrite.checks import checked, operators
from tests.support import parse


def chain(*op_types):
    nodes = "\n".join(f"v{at + 1} = {name}(v{at})" for at, name in enumerate(op_types))
    return parse(f"g (float[N] v0) => (float[N] v{len(op_types)}) {{ {nodes} }}")


def graph_of(body, outputs="float[N] y"):
    return parse(f"g (float[N] x, float[N] z) => ({outputs}) {{ {body} }}")


class Sequence(lw.Transform):
    """Fuses the operators named, in that order, and records its matches."""

    def __init__(self, *op_types, order="connected"):
        self.op_types, self.order, self.found = op_types, order, []

    def admits(self, match, node):
        return self.op_types[len(match) : len(match) + 1] == (node.op_type,)

    def accepts(self, match):
        return len(match) == len(self.op_types)

    def replace(self, match):
        self.found.append([node.outputs[0].name for node in match])
        inputs = [v for node in match for v in node.inputs if v.producer not in match]
        return {match[-1].outputs[0]: op("Fused", "test")(*inputs)}


class Anything(lw.Transform):
    def __init__(self, order):
        self.order, self.sets, self.sizes = order, 0, []

    def admits(self, match, node):
        self.sets += 1
        return True

    def accepts(self, match):
        return True

    def replace(self, match):
        self.sizes.append(len(match))


def test_repeats_are_each_replaced_and_outer_names_kept():
    result = lw.apply_transform(Sequence("Sin", "Cos"), chain(*["Sin", "Cos"] * 100))
    assert [node.output[0] for node in result.graph.node] == [f"v{2 * n}" for n in range(1, 101)]
    assert {(node.domain, node.op_type) for node in result.graph.node} == {("test", "Fused")}
    assert "test" in [entry.domain for entry in result.opset_import]


@pytest.mark.parametrize(
    ("order", "wanted", "found"),
    [
        ("connected", ("Sin", "Cos"), []),
        ("execution", ("Sin", "Cos"), [["a", "c"]]),
        ("execution", ("Cos", "Sin"), []),
        ("general", ("Cos", "Sin"), [["c", "a"]]),
    ],
)
def test_the_order_decides_what_may_join(order, wanted, found):
    transform = Sequence(*wanted, order=order)
    lw.apply_transform(transform, graph_of("a = Sin(x)  b = Exp(a)  c = Cos(z)  y = Add(b, c)"))
    assert transform.found == found


def test_the_largest_match_wins_over_an_earlier_one():
    class Either(Sequence):
        def admits(self, match, node):
            names = [each.op_type for each in (*match, node)]
            return any(names == full[: len(names)] for full in self.op_types)

        def accepts(self, match):
            return [node.op_type for node in match] in self.op_types

    transform = Either(["Sin", "Cos"], ["Cos", "Exp", "Abs"])
    lw.apply_transform(transform, chain("Sin", "Cos", "Exp", "Abs"))
    assert transform.found == [["v2", "v3", "v4"]]


@pytest.mark.parametrize("order", ["connected", "execution", "general"])
def test_a_permissive_search_stays_within_its_budget(order):
    transform = Anything(order)
    lw.apply_transform(transform, chain(*["Sin"] * 40))
    assert transform.sizes == [40]
    assert transform.sets < 40 * transform.budget


def test_a_match_may_be_deeper_than_the_stack():
    transform = Anything("execution")
    lw.apply_transform(transform, chain(*["Sin"] * 1500))
    assert transform.sizes == [1500]


def test_a_cycle_is_refused_and_rolled_back():
    class Both(Sequence):
        def replace(self, match):
            self.found.append(match)
            results = op("Fused", "test")(match[0].inputs[0], match[1].inputs[1]).results(2)
            return dict(zip([node.outputs[0] for node in match], results, strict=True))

    model, transform = graph_of("a = Sin(x)  b = Exp(a)  y = Add(a, b)"), Both("Sin", "Add")
    assert lw.apply_transform(transform, model) == model
    assert len(transform.found) == 1


def test_dropping_a_value_in_use_is_refused():
    model = graph_of("a = Sin(x)  b = Cos(a)  y = Add(a, b)")
    transform = Sequence("Sin", "Cos")
    assert lw.apply_transform(transform, model) == model
    assert transform.found


@lw.rule(op.Add(op.Sin("x"), op.Cos("x")))
def diamond(x):
    return op.Tanh(x)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Sin(x)  b = Cos(x)  y = Add(b, a)", "Tanh"),
        ("a = Sin(x)  b = Cos(z)  y = Add(a, b)", "Add Cos Sin"),
        ("a = Sin(x)  b = Exp(x)  y = Add(a, b)", "Add Exp Sin"),
        ("a = Sin(x)  b = Cos(x)  c = Add(a, b)  y = Mul(c, a)", "Add Cos Mul Sin"),
        (
            "a = Sin(x) c = Sin(z) b = Cos(x) d = Cos(z) e = Add(a, b) f = Add(c, d) y = Mul(e, f)",
            "Mul Tanh Tanh",
        ),
    ],
)
def test_diamonds(body, left):
    assert operators(lw.apply_transform(diamond, graph_of(body))) == left


def test_rules_run_to_a_fixed_point():
    @lw.rule(op.Cos(op.Sin("x")))
    def cancel(x):
        return x

    assert operators(lw.apply_transform(cancel, chain("Exp", *["Sin"] * 9, *["Cos"] * 9))) == "Exp"


def test_operand_slots_attributes_and_optional_inputs_count():
    @lw.rule(op.Sub(op.Elu("x"), "z"), op.Clip("x"), op.LeakyRelu("x", alpha=0.5))
    def erase(x):
        return op.Tanh(x)

    for body in (
        "a = Elu(x)  y = Sub(z, a)",
        "a = Elu<alpha=2.0>(x)  y = Sub(a, z)",
        "a = ReduceMax<keepdims=0>(z)  y = Clip(x, a)",
        "y = LeakyRelu(x)",
    ):
        assert "Tanh" not in operators(lw.apply_transform(erase, graph_of(body)))
    for body in ("a = Elu<alpha=1.0>(x)  y = Sub(a, z)", "y = LeakyRelu<alpha=0.5>(x)"):
        assert operators(lw.apply_transform(erase, graph_of(body))) == "Tanh"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: op.Cast(x, to=7),
        lambda x: op.Concat(x, x, axis=0),
        lambda x: op.Flatten(x),
        lambda x: op.Gelu(x),
        lambda x: op.Relu(x, alpha=1.0),
        lambda x: op.Transpose(x, perm=(1, 0)),
    ],
)
def test_a_replacement_of_another_type_or_opset_is_refused(wrong):
    model = chain("Sin")
    assert lw.apply_transform(lw.rule(op.Sin("x"))(wrong), model) == model


def test_rules_that_never_settle_are_named():
    @lw.rule(op.Add("a", "b"))
    def swap(a, b):
        return op.Add(b, a)

    with pytest.raises(lw.OptionError, match='"swap" keeps applying'):
        lw.optimize(graph_of("y = Add(x, z)"), transforms=[swap])


def test_users_rules_run_together_with_ours():
    @lw.rule(op.Sub("a", op.Neg("b")))
    def subtract_negative(a, b):
        return op.Add(a, b)

    model = graph_of("a = Neg(z)  b = Identity(a)  y = Sub(x, b)")
    assert operators(checked(model, transforms=[subtract_negative])) == "Add"


def test_the_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    model = graph_of("a = Sin(x)  b = Cos(x)  y = Add(a, b)")
    lw.register(diamond)
    assert operators(lw.optimize(model, transforms=["diamond"])) == "Tanh"
    assert operators(lw.optimize(model)) == "Add Cos Sin"
    assert operators(lw.apply_transform("drop_identity", chain("Identity", "Sin"))) == "Sin"
    with pytest.raises(lw.OptionError, match="already registered"):
        lw.register(lw.rule(op.Sin("x"))(diamond.function))
    with pytest.raises(lw.OptionError, match='Did you mean "diamond"'):
        lw.apply_transform("diamnd", model)


def test_plug_ins_come_through_entry_points(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(
        "from loopwise import op, rule\n@rule(op.Sin('x'))\ndef to_cos(x): return op.Cos(x)\n"
    )
    info = tmp_path / "my_rules-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[loopwise.transforms]\nto_cos = my_rules:to_cos\nbroken = my_rules:missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert operators(lw.apply_transform("to_cos", chain("Sin"))) == "Cos"
    with pytest.raises(lw.OptionError, match='Cannot load the transform "broken"'):
        lw.apply_transform("broken", chain("Sin"))
