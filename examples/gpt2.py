"""GPT-2 from Hugging Face, with every layer on our kernels. PyTorch only holds the memory."""

import argparse
import math

import gpt2_kernels as kernels
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, GPT2LMHeadModel

import hipsr_dsl as hipsr

MODEL = "openai-community/gpt2"
ARCHITECTURE = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def tile_height(rows):
    return 1 if rows == 1 else 16 if rows <= 48 else 64


class Linear:
    """Its columns are padded to a whole number of panels."""

    def __init__(self, weight, bias, panel):
        padding = (0, -len(bias) % panel)
        self.bias = F.pad(bias, padding)
        self.panels = F.pad(weight, padding).unflatten(1, (-1, panel)).transpose(0, 1).contiguous()
        self.count, self.depth, self.panel = self.panels.shape

    def __call__(self, x, epilogue=None, out=None, strides=None):
        """`strides` are those of the result's rows and of its panels."""
        rows, width = x.shape[0], self.count * self.panel
        out = x.new_empty(rows, width) if out is None else out
        tile = tile_height(rows), self.panel, math.gcd(self.depth, 64)
        kernels.linear[hipsr.cdiv(rows, tile[0]), self.count](
            x, self.panels, self.bias, out, rows, *strides or (width, self.panel), self.depth, epilogue, *tile
        )
        return out


class LayerNorm:
    def __init__(self, module):
        self.weight, self.bias, self.eps = module.weight, module.bias, module.eps

    def __call__(self, x):
        out, (rows, width) = torch.empty_like(x), x.shape
        kernels.normalise[(rows,)](x, self.weight, self.bias, out, self.eps, width)
        return out


class Block:
    def __init__(self, block, config):
        self.heads, self.dim = config.n_head, config.n_embd // config.n_head
        self.norms = LayerNorm(block.ln_1), LayerNorm(block.ln_2)
        # A panel is one head wide, so the projection writes straight into the cache.
        layers = block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        self.qkv, self.merge, self.up, self.down = (Linear(x.weight, x.bias, self.dim) for x in layers)
        self.cache = self.qkv.bias.new_empty(3 * self.heads, config.n_positions, self.dim)
        self.q_k_v = self.cache.chunk(3)

    def update(self, x, past):
        """Add this block's attention and MLP to `x`, whose first row is at position `past`."""
        rows, attended, head_stride = x.shape[0], torch.empty_like(x), self.cache.stride(0)
        self.qkv(self.norms[0](x), out=self.cache[:, past:], strides=(self.dim, head_stride))
        height = tile_height(rows)
        kernels.attend[self.heads, hipsr.cdiv(rows, height)](
            *self.q_k_v, attended, past, rows, head_stride, self.dim, height, 64
        )
        self.merge(attended, "add", out=x)
        self.down(self.up(self.norms[1](x), "gelu"), "add", out=x)


class GPT2:
    """Runs one sequence in f32, with the weights of a `GPT2LMHeadModel` and on their device."""

    @torch.no_grad()
    def __init__(self, model):
        body, self.config = model.transformer, model.config
        for name, value in ARCHITECTURE.items():
            if getattr(self.config, name) != value:
                raise ValueError(f"the kernels are for a GPT-2 with {name}={value!r}")
        self.cached = 0  # Positions.
        self.words, self.positions = body.wte.weight.detach(), body.wpe.weight.detach()
        self.blocks = [Block(block, self.config) for block in body.h]
        self.norm = LayerNorm(body.ln_f)
        self.head = Linear(model.lm_head.weight.T, self.words.new_zeros(len(self.words)), panel=64)

    def logits(self, tokens, past=0, keep=1):
        """The logits of the last `keep` of `tokens`, which follow the first `past` that the cache holds."""
        if not 0 <= past <= self.cached:
            raise ValueError(f"the cache holds {self.cached} tokens, not {past}")
        if not 0 < len(tokens) <= len(self.positions) - past:
            raise ValueError(f"the model takes 1 to {len(self.positions)} tokens, not {past} + {len(tokens)}")
        if not 0 <= min(tokens) <= max(tokens) < len(self.words):
            raise ValueError(f"tokens must be from 0 to {len(self.words) - 1}")
        x = self.words.new_empty(len(tokens), self.config.n_embd)
        tokens = torch.tensor(tokens, device=x.device)
        kernels.embed[(len(x),)](tokens, self.words, self.positions[past:], x, x.shape[1])
        for block in self.blocks:
            block.update(x, past)
        self.cached = past + len(x)
        return self.head(self.norm(x[-keep:]))[:, : len(self.words)]

    def generate(self, prompt, count):
        """Yield the likeliest next token, `count` times or until the text ends."""
        past, tokens = 0, prompt
        for _ in range(count):
            token = int(self.logits(tokens, past).argmax())
            yield token
            if token == self.config.eos_token_id:
                return
            past, tokens = past + len(tokens), [token]


def compare(reference, prompt, count):
    """Check against `transformers`. Returns the new tokens, and the largest difference in a logit."""
    model, batch = GPT2(reference), torch.tensor([prompt], device=reference.device)
    tokens = list(model.generate(prompt, count))
    expected = reference.generate(
        batch, attention_mask=torch.ones_like(batch), max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    assert prompt + tokens == expected[0].tolist(), "the text differs from that of transformers"
    with torch.no_grad():
        ours, theirs = model.logits(prompt, keep=len(prompt)), reference(batch).logits[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
    return tokens, float((ours - theirs).abs().max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first compiler was written by")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the Hugging Face Hub, or a folder")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    reference = GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    prompt = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    tokens, error = compare(reference, prompt, arguments.tokens)
    print(tokenizer.decode(prompt + tokens))
    print(f"\ntransformers gives the same {len(tokens)} tokens, and logits within {error:.0e}.")


if __name__ == "__main__":
    main()
