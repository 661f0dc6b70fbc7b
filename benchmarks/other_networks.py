"""Architectures of our own, with random weights, that `other_models.py` exports.

Each entry gives a network and the shapes of its inputs. In a stream, "T" is the time axis.
"""

import itertools

import torch
from torch import nn
from torch.nn import functional


class Causal(nn.Conv1d):
    def forward(self, x):
        reach = self.dilation[0] * (self.kernel_size[0] - 1) + 1 - self.stride[0]
        return super().forward(functional.pad(x, (reach, 0)))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Sequence(nn.Module):
    """A recurrent layer without its final state."""

    def __init__(self, kind, *sizes):
        super().__init__()
        self.layer = kind(*sizes, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


class GruStep(nn.Module):
    """Band gains from one frame of features, as RNNoise and NSNet2 give them."""

    def __init__(self, features, widths, head):
        super().__init__()
        self.first = nn.Linear(features, widths[0])
        pairs = zip((widths[0], *widths), widths, strict=False)
        self.cells = nn.ModuleList(nn.GRU(*pair) for pair in pairs)
        self.head = nn.Sequential(dense(widths[-1], *head), nn.Sigmoid())

    def forward(self, x, *states):
        x, following = self.first(x).tanh(), []
        for cell, state in zip(self.cells, states, strict=True):
            x, state = cell(x, state)
            following.append(state)
        return self.head(x), *following


class Amplifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, width), nn.Linear(width, 1)

    def forward(self, x, h, c):
        y, (h, c) = self.cell(x, (h, c))
        return x + self.head(y), h, c


class CachedAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.rest = feed_forward(width, 2 * width)

    def forward(self, x, keys, values):
        parts = self.project(self.norm(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        y = functional.scaled_dot_product_attention(q, keys, values).transpose(1, 2).flatten(2)
        new = x.shape[1]
        return self.rest(x + self.merge(y)), keys[:, :, new:], values[:, :, new:]


class Gate(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.wide = Causal(width, 2 * width, 3, dilation=dilation)
        self.mix = nn.Conv1d(width, width, 1)

    def forward(self, x):
        signal, gate = self.wide(x).chunk(2, 1)
        return x + self.mix(signal.tanh() * gate.sigmoid())


class SpectralMask(nn.Module):
    """A Fourier basis in a Conv, a GRU's mask, and the way back in a ConvTranspose."""

    def __init__(self, size, width):
        super().__init__()
        basis = torch.fft.rfft(torch.diag(torch.hann_window(size).sqrt())).T
        self.register_buffer("basis", torch.cat([basis.real, basis.imag])[:, None])
        self.hop, bins = size // 2, len(basis)
        layers = Swap(), Sequence(nn.GRU, bins, width), nn.Linear(width, bins), Swap()
        self.mask = nn.Sequential(*layers, nn.Sigmoid())

    def forward(self, x):
        spectrum = functional.conv1d(x, self.basis, stride=self.hop)
        real, imaginary = spectrum.chunk(2, 1)
        mask = self.mask((real * real + imaginary * imaginary + 1).log()).repeat(1, 2, 1)
        return functional.conv_transpose1d(spectrum * mask, self.basis / self.hop, stride=self.hop)


class Bands(nn.Module):
    """Convolutions over time and frequency, down and up again, around a GRU."""

    def __init__(self, bins, *widths):
        super().__init__()
        pairs = list(zip((2, *widths), widths, strict=False))
        self.down = nn.ModuleList(nn.Conv2d(a, b, (2, 3), (1, 2)) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, (2, 3), (1, 2)) for a, b in pairs[::-1])
        middle = widths[-1] * (bins >> len(widths))
        self.middle = Sequence(nn.GRU, middle, middle)

    def forward(self, x):
        skips = []
        for layer in self.down:
            x = functional.elu(layer(functional.pad(x, (0, 0, 1, 0))))
            skips.append(x)
        flat = self.middle(x.transpose(1, 2).flatten(2))
        x = flat.unflatten(2, (self.down[-1].out_channels, -1)).transpose(1, 2)
        for layer in self.up:
            x = functional.elu(layer(x + skips.pop())[:, :, :-1])
        return x


def dense(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[each for pair in pairs for each in (nn.Linear(*pair), nn.ReLU())][:-1])


def feed_forward(width, inner):
    return Residual(
        nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
    )


def keyword_spotter(width):
    layers = [nn.Conv2d(1, width, (10, 4), 2, (5, 1)), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Conv2d(width, width, 3, padding=1, groups=width), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 12))


def activity(*widths):
    layers = [Swap()]
    for pair in itertools.pairwise(widths):
        layers += [nn.Conv1d(*pair, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)]
    tail = nn.AdaptiveAvgPool1d(1), nn.Flatten(), dense(widths[-1], 50, 7), nn.Softmax(-1)
    return nn.Sequential(*layers, *tail)


def wavenet(width, layers):
    gates = (Gate(width, 2**depth) for depth in range(layers))
    return nn.Sequential(nn.Conv1d(1, width, 1), *gates, nn.Conv1d(width, 1, 1))


def convnext(features, width, blocks):
    layers = [Causal(features, width, 7)]
    for _ in range(blocks):
        mixing = Causal(width, width, 7, groups=width)
        layers.append(Residual(mixing, Swap(), *feed_forward(width, 3 * width), Swap()))
    return nn.Sequential(*layers, nn.Conv1d(width, 130, 1))


def demucs(*widths):
    down, up = [], []
    for narrow, wide in zip((1, *widths), widths, strict=False):
        down += [Causal(narrow, wide, 8, 4), nn.ReLU(), nn.Conv1d(wide, 2 * wide, 1), nn.GLU(1)]
        up[:0] = [nn.Conv1d(wide, 2 * wide, 1), nn.GLU(1), nn.ConvTranspose1d(wide, narrow, 8, 4)]
    return nn.Sequential(*down, Swap(), Sequence(nn.LSTM, widths[-1], widths[-1]), Swap(), *up)


def heartbeat(leads, width):
    blocks = (
        Residual(nn.Conv1d(width, width, 9, padding=4), nn.PReLU(width), nn.Conv1d(width, width, 1))
        for _ in range(3)
    )
    return nn.Sequential(Swap(), Causal(leads, width, 15), nn.AvgPool1d(2), *blocks, Swap())


class Transducer(nn.Module):
    """The predictor and the joiner of a recognizer, for a beam of hypotheses."""

    def __init__(self, width, tokens):
        super().__init__()
        self.cell, self.join = nn.LSTM(width, width), dense(2 * width, width, tokens)

    def forward(self, token, frame, h, c):
        y, (h, c) = self.cell(token, (h, c))
        return self.join(torch.cat([y, frame], -1)).log_softmax(-1), h, c


def temporal_resnet(*widths):
    layers = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Conv1d(narrow, wide, 9, 2, 4), nn.Hardswish()]
        layers += [Residual(nn.Conv1d(wide, wide, 9, padding=4), nn.GroupNorm(2, wide), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(widths[-1], 35))


class Snake(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rate = nn.Parameter(torch.rand(width, 1) + 0.5)

    def forward(self, x):
        return x + (self.rate * x).sin() ** 2 / self.rate


def codec(*widths):
    layers = [Causal(16, widths[0], 7)]
    for wide, narrow in itertools.pairwise(widths):
        layers += [Snake(wide), nn.ConvTranspose1d(wide, narrow, 10, 5)]
        layers += [Residual(Snake(narrow), Causal(narrow, narrow, 7, dilation=d)) for d in (1, 3)]
    return nn.Sequential(*layers, Snake(widths[-1]), Causal(widths[-1], 1, 7), nn.Tanh())


def turns(features, width):
    layers = Sequence(nn.GRU, features, width), nn.LayerNorm(width), Sequence(nn.GRU, width, width)
    return nn.Sequential(*layers, dense(width, 40, 3), nn.Softmax(-1))


def steps():
    return {
        "small_gru": (GruStep(42, (24, 48, 96), [22]), [[1, 1, n] for n in (42, 24, 48, 96)]),
        "wide_gru": (GruStep(161, (400, 400), [600, 161]), [[1, 1, n] for n in (161, 400, 400)]),
        "amplifier": (Amplifier(20), [[64, 1, 1], [1, 1, 20], [1, 1, 20]]),
        "cached_attention": (CachedAttention(144, 4), [[1, 4, 144], *[[1, 4, 60, 36]] * 2]),
        "keyword_spotter": (keyword_spotter(76), [[1, 1, 49, 10]]),
        "activity": (activity(9, 27, 45, 61), [[1, 128, 9]]),
        "anomaly": (dense(640, 128, 128, 128, 8, 128, 128, 128, 640), [[5, 640]]),
        "transducer": (Transducer(160, 501), [[1, 4, 160]] * 4),
        "temporal_resnet": (temporal_resnet(40, 24, 36, 50), [[1, 40, 98]]),
    }


def streams():
    """With a chunk for each."""
    return {
        "wavenet": (wavenet(12, 10), [1, 1, "T"], 64),
        "spectral_mask": (SpectralMask(512, 96), [1, 1, "T"], 256),
        "bands": (Bands(127, 10, 18, 22, 26), [1, 2, "T", 127], 1),
        "convnext": (convnext(80, 112, 4), [1, 80, "T"], 4),
        "demucs": (demucs(24, 48, 96), [1, 1, "T"], 256),
        "heartbeat": (heartbeat(12, 35), [3, "T", 12], 50),
        "codec": (codec(96, 48, 20), [1, 16, "T"], 4),
        "turns": (turns(23, 70), [2, "T", 23], 5),
    }
