"""How the kinds of model file are told apart. A warm start needs this, but not `onnx`."""

import re

TEXT_SUFFIXES = frozenset({".onnxtxt", ".onnxtext", ".txt"})
KALDI_START = re.compile(rb"\0B|(\xef\xbb\xbf)?\s*<(Nnet3|TransitionModel)>")
# A Kaldi file does not store its subsampling factor, so its path may: "final.mdl:subsampling=3".
KALDI_PATH = re.compile(r"(.+):subsampling=([0-9]{1,9})")
