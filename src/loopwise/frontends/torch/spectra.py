"""PyTorch's Fourier transforms as DFT, STFT and Col2Im nodes, which stream.

The parameters have PyTorch's names, since calls are passed on as they come.
"""

from typing import Any

import torch
from torch.nn import functional

from loopwise.frontends.torch.nodes import integer, onnx_node
from loopwise.frontends.torch.pairs import Pair


def transform(
    is_inverse: bool, is_half: bool, input: Any, n: Any = None, dim: int = -1, norm: Any = None
) -> Any:
    """`fft`, `ifft`, `rfft` or `irfft`."""
    gives_real = is_inverse and is_half
    is_complex = isinstance(input, Pair) or is_inverse
    x = Pair.of(input).stacked() if is_complex else input.unsqueeze(input.dim())
    dim, shape = dim % (x.dim() - 1), list(x.shape)
    if n is None:
        n = 2 * (shape[dim] - 1) if gives_real else shape[dim]
    shape[dim], shape[-1] = n // 2 + 1 if is_half and not is_inverse else n, 2 - gives_real

    def compute() -> torch.Tensor:
        function = getattr(torch.fft, f"{'i' * is_inverse}{'r' * is_half}fft")
        y = function(torch.view_as_complex(x.contiguous()) if is_complex else input, int(n), dim)
        return y[..., None] if gives_real else torch.view_as_real(y.resolve_conj())

    operands = x, integer(n), integer(dim)
    y = onnx_node("DFT", operands, shape, compute, inverse=int(is_inverse), onesided=int(is_half))
    if exponent := {"ortho": 0.5, "forward": 1.0}.get(norm):
        y = y * integer(n).to(y.dtype) ** (exponent if is_inverse else -exponent)
    return y.squeeze(y.dim() - 1) if gives_real else Pair.unstacked(y)


def _framing(
    like: torch.Tensor, n_fft: Any, hop_length: Any, win_length: Any, window: Any
) -> tuple[int, int, torch.Tensor]:
    """The length of a frame, the hop, and a window of that length."""
    size = int(n_fft)
    width = size if win_length is None else int(win_length)
    if window is None:
        window = torch.ones(width, dtype=like.dtype)
    if width < size:
        window = functional.pad(window, ((size - width) // 2, (size - width + 1) // 2))
    return size, size // 4 if hop_length is None else int(hop_length), window.to(like.dtype)


def stft(
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if isinstance(input, Pair) or isinstance(window, Pair) or align_to_window:
        return NotImplemented
    size, hop, window = _framing(input, n_fft, hop_length, win_length, window)
    x, is_half = input if input.dim() == 2 else input.unsqueeze(0), onesided is not False
    if center:
        x = functional.pad(x.unsqueeze(1), (size // 2, size // 2), pad_mode).squeeze(1)

    def compute() -> torch.Tensor:
        z = torch.stft(x, size, hop, size, window, False, onesided=is_half, return_complex=True)
        return torch.view_as_real(z).transpose(1, 2)

    shape = x.shape[0], (x.shape[1] - size) // hop + 1, size // 2 + 1 if is_half else size, 2
    operands = x.unsqueeze(2), integer(hop), window, integer(size)
    y = onnx_node("STFT", operands, shape, compute, onesided=int(is_half)).transpose(1, 2)
    y = y * size**-0.5 if normalized else y
    y = y if input.dim() == 2 else y.squeeze(0)
    return Pair.unstacked(y) if return_complex else y


def istft(
    input: Pair,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if return_complex or isinstance(window, Pair):
        return NotImplemented
    size, hop, window = _framing(input.real, n_fft, hop_length, win_length, window)
    z = input if input.real.dim() == 3 else input.map(lambda part: part.unsqueeze(0))
    half = z.map(lambda part: part[:, : size // 2 + 1])
    frames = transform(True, True, half, size, 1, "ortho" if normalized else None)
    weights = window.unsqueeze(1)
    summed = _overlapped(frames * weights, size, hop)
    envelope = _overlapped((weights * weights).expand(1, size, frames.shape[2]), size, hop)
    start = size // 2 if center else 0
    if length is None:
        y = (summed / envelope)[:, start : -start or None]
    else:
        y = functional.pad(summed / envelope, (-start, start + length - summed.shape[1]))
    return y if input.real.dim() == 3 else y.squeeze(0)


def _overlapped(frames: torch.Tensor, size: int, hop: int) -> torch.Tensor:
    """[batch, size, frames] added up to [batch, samples]."""
    samples = size + hop * (frames.shape[2] - 1)
    image = torch.stack([integer(1), integer(samples)])
    return onnx_node(
        "Col2Im",
        (frames, image, torch.tensor([1, size])),
        (frames.shape[0], 1, 1, samples),
        lambda: functional.fold(frames, (1, int(samples)), (1, size), stride=(1, hop)),
        strides=[1, hop],
    )[:, 0, 0]
