"""Writes small nnet3 files, and evaluates them one frame at a time by Kaldi's rules."""

import functools
import struct

import numpy as np


def _value(value, binary):
    if isinstance(value, bool):
        return b"TF"[not value :][:1] + b" " * (not binary)
    if isinstance(value, int | float):
        code = "<bi" if isinstance(value, int) else "<bf"
        return struct.pack(code, 4, value) if binary else f"{value} ".encode()
    if not binary:
        rows = "\n".join(" ".join(map(str, row)) for row in np.atleast_2d(value))
        return f" [ {rows} ]\n".encode()
    if isinstance(value, list):
        return _value(len(value), True) + np.array(value, "<i4").tobytes()
    sizes = b"".join(_value(size, True) for size in value.shape)
    return (b"FV ", b"FM ")[value.ndim - 1] + sizes + value.astype("<f4").tobytes()


def write(nodes, components, binary=True, transitions=False):
    """`components` maps a name to its kind and fields."""
    data = f"<Nnet3> \n{nodes.strip()}\n\n<NumComponents> ".encode()
    data += _value(len(components), binary)
    for name, (kind, fields) in components.items():
        data += f"<ComponentName> {name} <{kind}Component> ".encode()
        data += b"".join(f"<{tag}> ".encode() + _value(v, binary) for tag, v in fields.items())
        data += f"</{kind}Component> ".encode()
    data += b"</Nnet3> "
    if transitions:
        data = b"<TransitionModel> <Topology> </Topology> </TransitionModel> " + data
        data += b"<LeftContext> " + _value(0, binary) + b"<RightContext> " + _value(0, binary)
        data += b"<Priors> " + _value(np.ones(2), binary)
    return b"\0B" * binary + data


def spell(term):
    """A descriptor is a name, a number, or a tuple of a function's name and its operands."""
    return f"{term[0]}({', '.join(map(spell, term[1:]))})" if isinstance(term, tuple) else str(term)


class Network:
    """Layers `tanh(W x + b)` of one size, each with a descriptor for `x`."""

    dim = 3

    def __init__(self, sources, output, seed=0):
        self.sources, self.output = sources, output
        random = np.random.default_rng(seed)
        self.weights = {}
        for name, source in sources.items():
            inputs = self.dim * (len(source) - 1 if source[0] == "Append" else 1)
            self.weights[name] = [
                random.normal(0, 0.5, shape).astype(np.float32)
                for shape in ((self.dim, inputs), self.dim)
            ]

    def file(self, **form):
        lines = [f"input-node name={name} dim={self.dim}" for name in ("input", "ivector")]
        components = {"tanh": ("Tanh", {"Dim": self.dim})}
        for name, (weights, bias) in self.weights.items():
            components[name] = "FixedAffine", {"LinearParams": weights, "BiasParams": bias}
            source = spell(self.sources[name])
            lines.append(f"component-node name={name}.sum component={name} input={source}")
            lines.append(f"component-node name={name} component=tanh input={name}.sum")
        lines.append(f"output-node name=output input={spell(self.output)} objective=linear")
        return write("\n".join(lines), components, **form)

    def run(self, feeds, subsampling):
        """With the least context from which the output can be computed."""

        def outputs(times, left, right):
            frame = self._evaluator(feeds, -left, times[-1] + right)
            return [frame(self.output, t) for t in times]

        left = next(n for n in range(40) if outputs([0], n, 40)[0] is not None)
        right = next(n for n in range(40) if outputs([0], 40, n)[0] is not None)
        return np.float32(outputs(range(0, len(feeds["input"]), subsampling), left, right))

    def _evaluator(self, feeds, first, last):
        @functools.cache
        def frame(term, t):
            if term in feeds:
                rows = np.atleast_2d(feeds[term])
                exists = term == "ivector" or first <= t <= last
                return rows[np.clip(t, 0, len(rows) - 1)] if exists else None
            if isinstance(term, str):
                x = frame(self.sources[term], t) if first - 20 <= t <= last + 20 else None
                weights, bias = self.weights[term]
                return None if x is None else np.tanh(weights @ x + bias)
            kind, *operands = term
            if kind == "Const":
                return np.full(operands[1], operands[0])
            if kind in ("Offset", "ReplaceIndex"):
                return frame(operands[0], t + operands[1] if kind == "Offset" else t)
            if kind == "Scale":
                return None if (x := frame(operands[1], t)) is None else operands[0] * x
            values = []
            for operand in operands:
                if (x := frame(operand, t)) is None and kind in ("Sum", "Append"):
                    return None
                values.append(x)
            if kind in ("Sum", "Append"):
                return sum(values) if kind == "Sum" else np.concatenate(values)
            values += [np.zeros(self.dim)] * (kind == "IfDefined")
            return next((x for x in values if x is not None), None)

        return frame
