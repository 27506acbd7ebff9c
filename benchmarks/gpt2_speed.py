"""Tokens per second of examples/gpt2.py beside `transformers`, on this CPU with the same threads."""

import argparse
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import torch
from gpt2 import GPT2, MODEL
from transformers import GPT2LMHeadModel

from hipsr_dsl import settings


def with_hipsr(model, prompt):
    return model.generate(prompt, len(model.positions))


def with_transformers(model, prompt):
    """The bare loop, which is faster than `generate`."""
    cache, tokens = None, torch.tensor([prompt])
    while True:
        with torch.inference_mode():
            result = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        cache, tokens = result.cache, result.logits.argmax(-1)
        yield int(tokens)


def measure(stream, prompt_length, count):
    """The tokens, and the tokens per second of the prompt and of those after the first."""
    start = time.perf_counter()
    first = next(stream)
    middle = time.perf_counter()
    rest = [next(stream) for _ in range(count)]
    return [first, *rest], prompt_length / (middle - start), count / (time.perf_counter() - middle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", type=int, default=[16, 128, 900], help="their lengths")
    parser.add_argument("--tokens", type=int, default=16, help="how many to decode after each")
    parser.add_argument("--rounds", type=int, default=3, help="taken in turn; each side's best counts")
    arguments = parser.parse_args()

    torch.set_num_threads(settings.thread_count())
    reference = GPT2LMHeadModel.from_pretrained(MODEL, dtype=torch.float32)
    reference.config.eos_token_id = None
    contestants = [(with_hipsr, GPT2(reference)), (with_transformers, reference)]
    print(f"{torch.get_num_threads()} threads, f32.\n")
    print("| Prompt | Phase | hipsr, tokens/s | transformers, tokens/s | Ratio |\n|---|---|---|---|---|")
    for length in arguments.prompts:
        prompt = torch.randint(10_000, (length,), generator=torch.Generator().manual_seed(0)).tolist()
        rounds = [
            [measure(run(model, prompt), length, arguments.tokens) for run, model in contestants]
            for _ in range(arguments.rounds)
        ]
        if any(ours[0] != theirs[0] for ours, theirs in rounds):
            sys.exit(f"the tokens differ after a prompt of {length}")
        for column, phase in enumerate(["prefill", "decoding"], 1):
            ours, theirs = (max(result[column] for result in side) for side in zip(*rounds, strict=True))
            print(f"| {length} | {phase} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
