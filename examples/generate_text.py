"""Generates text with SmolLM2. The model has no cache: loopwise derives one.

pip install ".[torch]" transformers
python examples/generate_text.py "Why is the sky blue?" [--model NAME] [--tokens 100]
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loopwise as lw


def stream_of(module, capacity):
    example = {"input_ids": torch.arange(12)[None], "use_cache": False}
    graph = lw.from_torch(module, example, time={"input_ids": 1})
    return lw.stream(graph, time={"input_ids": 1}, capacity=capacity)


def generate(stream, prompt, count, end):
    """The likeliest token each time. The whole prompt is one push, and then each token is one."""
    tokens = prompt
    for _ in range(count):
        logits = stream.push({"input_ids": np.array([tokens])})["logits"]
        tokens = [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    module = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    stream = stream_of(module, capacity=len(prompt) + arguments.tokens)
    start = time.perf_counter()
    answer = list(generate(stream, prompt, arguments.tokens, tokenizer.eos_token_id))
    seconds = time.perf_counter() - start
    print(tokenizer.decode(answer))

    logits = module(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    assert logits.argmax(1).tolist() == answer
    print(f"\n{len(answer)} tokens in {seconds:.2f} s. PyTorch chooses the same ones.")


if __name__ == "__main__":
    main()
