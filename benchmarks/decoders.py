"""SmolLM2 beside onnxruntime-genai, and Whisper-tiny beside ONNX Runtime.

    pip install onnxruntime-genai optimum-onnx
    python benchmarks/decoders.py FOLDER [--threads 1] [float32] [int4] [whisper]

FOLDER holds these exports of HuggingFaceTB/SmolLM2-135M-Instruct and openai/whisper-tiny:

    smollm2_plain/model.onnx     torch.onnx.export of the logits, with use_cache=False
    smollm2_genai_fp32, _int4    python -m onnxruntime_genai.models.builder -e cpu -p fp32, or int4
    whisper_optimum              optimum-cli export onnx

A token's time is the median of the 16 that follow a prompt of that length. Each engine has a new
process, and ours finds its code in the cache.
"""

import argparse
import json
import re
import resource
import statistics
import time
from pathlib import Path

import numpy as np
from workloads import DATA, in_new_process

HELD, STEPS, ROUNDS = (32, 512, 2048), 16, 3
CAPACITY = max(HELD) + STEPS
WHISPER_PROMPT, WHISPER_END = [50258, 50259, 50359, 50363], 50257


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def from_plain_export(folder, threads):
    import loopwise as lw

    path = folder / "smollm2_plain/model.onnx"
    stream = lw.stream(path, time={"input_ids": 1}, capacity=CAPACITY, threads=threads)
    return stream.reset, lambda ids: stream.push({"input_ids": ids[None]})


def from_step_model(folder, threads):
    import loopwise as lw

    path = folder / "smollm2_genai_int4/model.onnx"
    parts = [f"{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    state = {f"past_key_values.{part}": f"present.{part}" for part in parts}
    stream, held = lw.stream(path, state=state, capacity=CAPACITY, threads=threads), []

    def push(ids):
        held.append(len(ids))
        mask = np.ones((1, 1, sum(held)), np.int64)
        stream.push({"input_ids": ids[None, None], "attention_mask": mask})

    return lambda: (stream.reset(), held.clear()), push


def genai(folder, threads):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}, "search": {"max_length": CAPACITY}}))
    model, generators = og.Model(config), []

    def reset():
        generators[:] = [og.Generator(model, og.GeneratorParams(model))]

    return reset, lambda ids: generators[0].append_tokens(ids.astype(np.int32))


def token_times(load, *arguments):
    """For each length: the seconds for the prompt, and for one token after it."""
    reset, push = load(*arguments)
    ids, found = np.random.default_rng(0).integers(100, 40_000, CAPACITY), []
    for held in HELD:
        prompts, tokens = [], []
        for _ in range(ROUNDS):
            reset()
            prompts.append(seconds(push, ids[:held]))
            tokens += [seconds(push, ids[at : at + 1]) for at in range(held, held + STEPS - 1)]
        found.append((min(prompts), statistics.median(tokens)))
    return found


def smollm2(folder, threads, weights):
    ours = from_plain_export if weights == "float32" else from_step_model
    peer = folder / f"smollm2_genai_{weights.replace('float', 'fp')}"
    mine = in_new_process(token_times, ours, folder, threads)
    theirs = in_new_process(token_times, genai, peer, threads)
    for held, (a, b) in zip(HELD, zip(mine, theirs, strict=True), strict=True):
        cells = (f"{a[at] * 1e3:.1f} | {b[at] * 1e3:.1f} | {b[at] / a[at]:.2f}x" for at in (1, 0))
        print(f"| {weights} | {held} | {' | '.join(cells)} |", flush=True)


def our_whisper(folder, threads):
    import loopwise as lw

    encoder = lw.compile(folder / "encoder_model.onnx", threads=threads)
    keywords = {"time": {"input_ids": 1}, "outputs": ["logits"], "capacity": 448}
    shapes = {"input_ids": [1, None], "encoder_hidden_states": [1, 1500, None]}
    stream = lw.stream(folder / "decoder_model.onnx", **keywords, shapes=shapes, threads=threads)

    def decode(ids, heard):
        if len(ids) > 1:
            stream.reset()
        return stream.push({"input_ids": np.array([ids]), "encoder_hidden_states": heard})["logits"]

    return lambda feeds: encoder.run(feeds)["last_hidden_state"], decode


def onnxruntime_whisper(folder, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    encoder, first, later = (
        onnxruntime.InferenceSession(folder / f"{name}_model.onnx", options)
        for name in ("encoder", "decoder", "decoder_with_past")
    )
    caches, names = {}, {s: [y.name for y in s.get_outputs()] for s in (first, later)}
    pasts = {s: [re.sub("^present", "past_key_values", y) for y in ys] for s, ys in names.items()}

    def decode(ids, heard):
        session = first if len(ids) > 1 else later
        feeds = {"encoder_hidden_states": heard} if session is first else caches
        logits, *presents = session.run(None, {"input_ids": np.array([ids]), **feeds})
        caches.update(zip(pasts[session][1:], presents, strict=True))
        return logits

    return lambda feeds: encoder.run(None, feeds)[0], decode


def utterance(load, folder, threads, features):
    """The tokens, the seconds to encode and to decode, and the peak memory in MB."""
    (encode, decode), times = load(folder, threads), []
    for _ in range(2 * ROUNDS):
        start = time.perf_counter()
        heard, ids, text = encode({"input_features": features}), WHISPER_PROMPT, []
        middle = time.perf_counter()
        while ids != [WHISPER_END]:
            text += (ids := [int(decode(ids, heard)[0, -1].argmax())])
        times.append((middle - start, time.perf_counter() - middle))
    return text, *np.min(times, 0), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def speech_features():
    import soundfile
    from transformers import WhisperFeatureExtractor

    samples, rate = soundfile.read(DATA / "models/noisy_speech.wav")
    return WhisperFeatureExtractor()(samples, sampling_rate=rate).input_features


def whisper(folder, threads):
    given = folder / "whisper_optimum", threads, in_new_process(speech_features)
    in_new_process(utterance, our_whisper, *given)
    ours, theirs = (
        in_new_process(utterance, f, *given) for f in (our_whisper, onnxruntime_whisper)
    )
    assert ours[0] == theirs[0], "the texts differ"
    print(f"\n| Whisper | tokens a second | utterance (ms) | peak (MB) |\n{'| --- ' * 4}|")
    for name, (text, encoding, decoding, peak) in (("loopwise", ours), ("ONNX Runtime", theirs)):
        print(
            f"| {name} | {len(text) / decoding:.0f} | {(encoding + decoding) * 1e3:.0f} | {peak} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["float32", "int4", "whisper"])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    columns = "weights | held | token (ms) | genai | gain | prompt (ms) | genai | gain"
    print(f"| {columns} |\n{'| --- ' * 8}|")
    for name in arguments.names:
        if name == "whisper":
            whisper(arguments.folder, arguments.threads)
        else:
            smollm2(arguments.folder, arguments.threads, name)
