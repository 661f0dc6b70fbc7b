"""Transcribes English speech with Whisper. The decoder has no cache: loopwise derives one.

pip install ".[torch]" transformers
python examples/transcribe.py speech.wav [--model NAME]

The recording is sampled at 16 kHz, and lasts at most 30 seconds.
"""

import argparse
import time

import numpy as np
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import loopwise as lw

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Decoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens, heard):
        return self.head(self.decoder(tokens, encoder_hidden_states=heard, use_cache=False)[0])


def convert(whisper, features):
    encoder = lw.compile(lw.from_torch(whisper.model.encoder, {"input_features": features}))
    heard = encoder.run({"input_features": features})["last_hidden_state"]
    example = {"tokens": torch.arange(12)[None], "heard": heard}
    graph = lw.from_torch(Decoder(whisper), example, time={"tokens": 1})
    capacity = whisper.config.max_target_positions
    return encoder, lw.stream(graph, time={"tokens": 1}, capacity=capacity)


def transcribe(encoder, decoder, features, prompt, count, end):
    """`heard` has no time axis, so the keys that attend to it are computed in the first push."""
    heard = encoder.run({"input_features": features})["last_hidden_state"]
    decoder.reset()
    tokens, text = prompt, []
    while tokens != [end] and len(text) < count:
        logits = decoder.push({"tokens": np.array([tokens]), "heard": heard})["output"]
        text += (tokens := [int(logits[0, -1].argmax())])
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("speech")
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    samples, rate = soundfile.read(arguments.speech, dtype="float32", always_2d=True)
    if len(samples) > 30 * rate:
        parser.error("the recording is longer than 30 seconds")
    processor = WhisperProcessor.from_pretrained(arguments.model)
    features = processor(samples.mean(1), sampling_rate=rate, return_tensors="np").input_features
    prompt, end = (
        processor.tokenizer.convert_tokens_to_ids(PROMPT),
        processor.tokenizer.eos_token_id,
    )

    whisper = WhisperForConditionalGeneration.from_pretrained(arguments.model)
    encoder, decoder = convert(whisper, features)
    count, start = whisper.config.max_target_positions - len(prompt), time.perf_counter()
    text = transcribe(encoder, decoder, features, prompt, count, end)
    seconds = time.perf_counter() - start
    print(processor.decode(text, skip_special_tokens=True).strip())

    given = torch.tensor([prompt + text[:-1]])
    logits = whisper(torch.tensor(features), decoder_input_ids=given).logits[0, len(prompt) - 1 :]
    assert logits.argmax(1).tolist() == text
    print(f"\n{len(text)} tokens in {seconds:.2f} s. PyTorch chooses the same ones.")


if __name__ == "__main__":
    main()
