"""Downloads or exports the large models that `whole.py` and `vendor_files.py` measure.

    pip install torch transformers onnx
    python benchmarks/large_models.py FOLDER [NAME ...]

MiniLM, Kokoro and Piper are published as ONNX files. ResNet-50 and the Whisper-tiny encoder are
exported with their published weights. MobileNetV2 has random weights. Existing files are kept.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

IMAGE = (1, 3, 224, 224)


def download(repository, filename, path):
    shutil.copyfile(hf_hub_download(repository, filename), path)


def export(make_network, input_name, shape, path):
    network = make_network().eval()
    network.config.return_dict = False
    torch.onnx.export(
        network,
        (torch.randn(shape),),
        path,
        input_names=[input_name],
        output_names=["output"],
        opset_version=17,
        dynamo=False,
    )


def resnet50():
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def mobilenet_v2():
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    network = transformers.MobileNetV2ForImageClassification(config).train()
    # Without statistics that fit the weights, activations vanish and any result would match.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network(torch.randn(8, *IMAGE[1:]))
    return network


def whisper_encoder():
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder


MODELS = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "kokoro_int8": partial(
        download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"
    ),
    "piper": partial(
        download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "resnet50": partial(export, resnet50, "image", IMAGE),
    "mobilenet_v2": partial(export, mobilenet_v2, "image", IMAGE),
    "whisper_encoder": partial(export, whisper_encoder, "features", (1, 80, 3000)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}; try {', '.join(MODELS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        path = arguments.folder / f"{name}.onnx"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            MODELS[name](unfinished)
            unfinished.replace(path)
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
