"""Reads Kaldi's nnet3 networks as ordinary operators and delays."""

from loopwise.frontends.kaldi.translation import read_kaldi

__all__ = ["read_kaldi"]
