"""Reads Kaldi's nnet3 networks as ordinary operators and delays."""

from loopwise.formats.kaldi.network import is_kaldi
from loopwise.formats.kaldi.translation import read_kaldi

__all__ = ["is_kaldi", "read_kaldi"]
