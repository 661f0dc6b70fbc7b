"""From a PyTorch module, written for whole signals, to a live stream.

python examples/torch_to_stream.py
"""

import numpy as np
import torch
from torch import nn

import loopwise as lw


class Denoiser(nn.Module):
    """An ordinary module: it has no caches, and knows nothing of chunks."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Conv1d(1, 32, 32, stride=16, padding=8)
        self.remember = nn.GRU(32, 32, batch_first=True)
        self.decode = nn.ConvTranspose1d(32, 1, 32, stride=16, padding=8)

    def forward(self, audio):
        features = self.encode(audio).relu()
        mask, _ = self.remember(features.transpose(1, 2))
        return self.decode(features * mask.transpose(1, 2).sigmoid())


def main():
    torch.manual_seed(0)
    module, audio = Denoiser().eval(), torch.randn(1, 1, 16_000)

    graph = lw.from_torch(module, {"audio": audio[..., :1600]}, time={"audio": 2})
    stream = lw.stream(graph, time={"audio": 2}, chunk=160)

    # 10 ms at a time, as a sound card would deliver them.
    parts = [stream.push({"audio": block.numpy()})["output"] for block in audio.split(160, dim=2)]
    live = np.concatenate([*parts, stream.flush()["output"]], axis=2)

    offline = module(audio).detach().numpy()
    np.testing.assert_allclose(live, offline, rtol=0, atol=1e-4)
    print(f"{len(parts)} pushes match PyTorch within {np.abs(live - offline).max():.1e}.")


if __name__ == "__main__":
    main()
