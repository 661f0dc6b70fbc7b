"""Kaldi's nnet3 models as graphs."""

import os

from loopwise.frontends.kaldi import read_kaldi
from loopwise.frontends.snapshot import read_file
from loopwise.graph import Graph
from loopwise.limits import model_in_memory
from loopwise.recurrence import resolve_delays
from loopwise.rewrite.dead_code import remove_dead_code


@model_in_memory
def load_kaldi(
    path: str | os.PathLike[str] | bytes, *, subsampling: int = 1, online_ivectors: bool = False
) -> Graph:
    """Read an nnet3 file, binary or text, raw or with a transition model in front.

    The graph takes `input` [T, dim] and, if the network has one, `ivector` [dim]. It gives
    `output` [ceil(T / subsampling), dim]. The file does not store `subsampling`; chain models
    use 3. With `online_ivectors`, `ivector` is [T, dim], with a row for each frame.
    """
    content, label = read_file(path)
    graph = read_kaldi(bytes(content), label, subsampling, online_ivectors)
    resolve_delays(graph)
    remove_dead_code(graph)
    return graph
