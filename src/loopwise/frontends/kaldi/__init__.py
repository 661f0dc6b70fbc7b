"""Reads Kaldi's nnet3 networks as ordinary operators and delays."""

from loopwise.frontends.kaldi.network import is_kaldi
from loopwise.frontends.kaldi.translation import read_kaldi

__all__ = ["is_kaldi", "read_kaldi"]
