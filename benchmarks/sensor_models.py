"""Exports published models of speech and sensors, for `steps.py --offline --others FOLDER`.

    pip install asteroid braindecode keras==3.12.0 mcfly onnxscript seisbench sleepecg \\
        speechbrain tensorflow-cpu tf2onnx torch-ecg torchcrepe transformers tsai ipython
    python benchmarks/sensor_models.py FOLDER

Each comes from its makers' package, with the weights that it ships or else with seeded random ones.
A random third is held out: tune the compiler on the rest, then judge it with `steps.py --held-out`.
Keras is pinned because 3.16 cannot read SleepECG's weights.
"""

import os
import random
from functools import partial

import numpy as np
import torch
from other_models import download, export, fill_folder

HELD_OUT = 5
# ICLabel sees each component four times, mirrored and negated.
COMPONENT = {"topo": [4, 1, 32, 32], "psds": [4, 1, 1, 100], "autocorr": [4, 1, 1, 100]}
PUBLISHED = "mne-icalabel==0.10.0", [("iclabel", "whole", "ICLabelNet.onnx", COMPONENT)]


def seismic(name):
    import seisbench.models

    return getattr(seisbench.models, name)()


def eeg(name, **options):
    import braindecode.models

    return getattr(braindecode.models, name)(**options)


def ecapa():
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

    return ECAPA_TDNN(80)


def crepe():
    import torchcrepe

    torchcrepe.load.model("cpu", "tiny")
    return torchcrepe.infer.model


def demask():
    from asteroid.models import DeMask

    return DeMask()


def ecg_crnn():
    from torch_ecg.models import ECG_CRNN

    return ECG_CRNN(classes=[f"rhythm {index}" for index in range(9)], n_leads=12)


def inception_time():
    from tsai.models.InceptionTime import InceptionTime

    return InceptionTime(c_in=9, c_out=6)


def patchtst():
    from transformers import PatchTSTConfig, PatchTSTForPrediction

    sizes = {"context_length": 512, "prediction_length": 96, "patch_length": 12, "patch_stride": 12}
    return PatchTSTForPrediction(PatchTSTConfig(num_input_channels=7, **sizes))


def deep_conv_lstm():
    from mcfly.models import DeepConvLSTM

    return DeepConvLSTM((1, 24, 113), 18).create_model(filters=[64] * 4, lstm_dims=[128] * 2)


def sleepecg():
    from sleepecg import load_classifier

    return load_classifier("wrn-gru-mesa", "SleepECG").model


def randomize(network):
    """Makes results depend on the input and on each layer, so that comparing them means something.

    As they are first made, batch norms do nothing, and a deep stack of convolutions fades out.
    """
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            for scale in (layer.weight, layer.running_var):
                torch.nn.init.uniform_(scale, 0.5, 1.5)
            for shift in (layer.bias, layer.running_mean):
                torch.nn.init.normal_(shift, 0, 0.1)


def from_torch(build, inputs, path, opset, dynamo=False):
    torch.manual_seed(0)
    network = build()
    if build not in TRAINED:
        randomize(network)
    export(network, inputs, path, opset=opset, dynamo=dynamo)


def from_keras(build, inputs, path, opset):
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    network = build()
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization) and build not in TRAINED:
            layer.set_weights([w + np.random.normal(0, 0.1, w.shape) for w in layer.get_weights()])
    signature = [tf.TensorSpec(shape, name=name) for name, shape in inputs.items()]
    function = tf.function(lambda x: network(x, training=False))
    tf2onnx.convert.from_function(function, signature, opset=opset, output_path=str(path))


TRAINED = (crepe, sleepecg)
from_dynamo = partial(from_torch, dynamo=True)
MOTOR_IMAGERY = {"n_chans": 22, "n_outputs": 4, "n_times": 1000}
SLEEP_STAGES = {"n_chans": 2, "n_outputs": 5, "n_times": 30 * 128, "sfreq": 128}

# For each name: what builds the model, the shape of its input, its exporter and its opset.
EXPORTED = {
    "phasenet": (partial(seismic, "PhaseNet"), [1, 3, 3001], from_torch, 11),
    "eqtransformer": (partial(seismic, "EQTransformer"), [1, 3, 6000], from_torch, 14),
    "gpd": (partial(seismic, "GPD"), [1, 3, 400], from_dynamo, 18),
    "eegnet": (partial(eeg, "EEGNet", **MOTOR_IMAGERY), [1, 22, 1000], from_dynamo, 19),
    "eeg_conformer": (
        partial(eeg, "EEGConformer", **MOTOR_IMAGERY),
        [1, 22, 1000],
        from_dynamo,
        20,
    ),
    "usleep": (partial(eeg, "USleep", **SLEEP_STAGES), [1, 35, 2, 30 * 128], from_dynamo, 18),
    "ecapa": (ecapa, [1, 300, 80], from_torch, 17),
    "crepe": (crepe, [10, 1024], from_torch, 12),
    "demask": (demask, [1, 32000], from_torch, 13),
    "ecg_crnn": (ecg_crnn, [1, 12, 4000], from_torch, 16),
    "inception_time": (inception_time, [1, 9, 128], from_dynamo, 21),
    "patchtst": (patchtst, [1, 512, 7], from_dynamo, 23),
    "deep_conv_lstm": (deep_conv_lstm, [1, 24, 113], from_keras, 15),
    "sleepecg": (sleepecg, [1, 960, 36], from_keras, 18),
}


def write_models(folder):
    models = download(*PUBLISHED, folder)
    for name, (build, shape, exporter, opset) in EXPORTED.items():
        exporter(build, {"x": shape}, folder / f"{name}.onnx", opset)
        models[name] = {"kind": "whole", "inputs": {"x": shape}}
    for name in random.Random(0).sample(sorted(models), HELD_OUT):
        models[name]["held_out"] = True
    return models


if __name__ == "__main__":
    fill_folder(write_models, __doc__)
