"""Fills the quads of a byte convolution with taps, where it has too few channels for them.

x[c, t] * w[c, k]    =>    x[4c + j, t] = x[c, t + j]  *  w[4c + j, k] = w[c, 4k + j], dilated by 4
"""

from collections.abc import Sequence

from loopwise.graph import dims
from loopwise.kernel import views
from loopwise.kernel.builder import Builder, view
from loopwise.kernel.scalar import Const, Scalar, as_scalar, select
from loopwise.kernel.tensors import Position, Tensor
from loopwise.ops.windows import SlidingWindow


def taps_as_channels(
    build: Builder,
    factors: Sequence[Tensor],
    zeros: Sequence[Tensor | None],
    windows: Sequence[SlidingWindow],
) -> tuple[Sequence[Tensor], Sequence[SlidingWindow]]:
    """The same convolution, in fewer quads if that can be. `zeros` broadcast against the result."""
    (x, weights), last = factors, windows[-1]
    channels, quads = weights.shape[1], -(-last.taps // 4)
    if not isinstance(channels, int) or 4 * channels * quads > 3 * -(-channels // 4) * last.taps:
        return factors, windows
    x_zero, w_zero = zeros
    margins = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    margins[-1] = last.before, last.after + (4 * quads - last.taps) * last.dilation
    padded = views.pad(build, x, margins, x_zero[()] if x_zero else Const(0, x.dtype))
    sizes = (*padded.shape[2:-1], padded.shape[-1] - 3 * last.dilation)

    def sample(at: Position) -> Scalar:
        return padded[at[0], at[1] // 4, *at[2:-1], at[-1] + at[1] % 4 * last.dilation]

    def weight(at: Position) -> Scalar:
        tap = 4 * at[-1] + at[1] % 4
        given = weights[at[0], at[1] // 4, *at[2:-1], dims.minimum(tap, last.taps - 1)]
        nothing = views.broadcast_at(w_zero, (at[0], *at[2:])) if w_zero else 0
        return select(as_scalar(tap) < last.taps, given, nothing)

    plain = [w._replace(size=n, before=0, after=0) for w, n in zip(windows, sizes, strict=True)]
    plain[-1] = plain[-1]._replace(taps=quads, dilation=4 * last.dilation)
    filters = build.compute((weights.shape[0], 4 * channels, *weights.shape[2:-1], quads), weight)
    return (view((x.shape[0], 4 * channels, *sizes), sample), filters), plain
