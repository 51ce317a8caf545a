"""Continue a text with a pretrained GPT-2.

By default that is DistilGPT2, which Hugging Face distilled from OpenAI's GPT-2. The first run downloads its 353 MB from
https://huggingface.co/distilbert/distilgpt2. This needs the `examples` extra.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from torch import nn

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Cache:
    """One layer's keys and values so far, so that a new token costs one position's work."""

    def __init__(self, capacity):
        self.capacity, self.length, self.pairs = capacity, 0, None

    def extend(self, pairs):
        """Takes [key or value, head, position, feature] for the new positions, and returns it for all."""
        if self.pairs is None:
            self.pairs = pairs.new_empty(2, pairs.size(1), self.capacity, pairs.size(3))
        start, self.length = self.length, self.length + pairs.size(2)
        self.pairs[:, :, start : self.length] = pairs
        return self.pairs[:, :, : self.length]


# The attributes below have the checkpoint's names.


class Affine(nn.Module):
    """A linear layer whose weight is [in, out]."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(inputs, outputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Block(nn.Module):
    def __init__(self, width, heads, epsilon):
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width, epsilon), nn.LayerNorm(width, epsilon)
        self.attn = nn.ModuleDict({"c_attn": Affine(width, 3 * width), "c_proj": Affine(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": Affine(width, 4 * width), "c_proj": Affine(4 * width, width)})

    def forward(self, x, cache, visible):
        parts = self.attn.c_attn(self.ln_1(x)).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        keys, values = cache.extend(parts[1:])
        mixed = F.scaled_dot_product_attention(parts[0], keys, values, visible)
        x = x + self.attn.c_proj(mixed.transpose(0, 1).reshape(x.shape))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(config["n_positions"], width)
        self.h = nn.ModuleList(Block(width, config["n_head"], epsilon) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width, epsilon)

    def forward(self, tokens, caches):
        """The logits of what comes next. `tokens` follow those that the caches have seen."""
        start = caches[0].length
        positions = torch.arange(start + len(tokens), device=tokens.device)
        x, visible = self.wte(tokens) + self.wpe(positions[start:]), positions <= positions[start:, None]
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache, visible)
        return F.linear(self.ln_f(x[-1]), self.wte.weight)

    @torch.inference_mode()
    def generate(self, prompt, count, temperature=0.0, top_k=40):
        """Yield `count` tokens: each the likeliest, or with a temperature, one drawn from the `top_k` likeliest."""
        caches = [Cache(len(prompt) + count) for _ in self.h]
        tokens = torch.tensor(prompt, device=self.wte.weight.device)
        for _ in range(count):
            logits = self(tokens, caches)
            if temperature:
                best, candidates = torch.topk(logits, min(top_k, len(logits)))
                tokens = candidates[torch.multinomial(F.softmax(best / temperature, dim=0), num_samples=1)]
            else:
                tokens = logits.argmax(0, keepdim=True)
            yield tokens.item()


def find_model(name):
    """The folder with its files, and its configuration."""
    try:
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{name} is no folder, and cannot be downloaded: {error}") from None
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise SystemExit(f"{name} lacks {', '.join(missing)}")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise SystemExit(f"{name} is not a GPT-2")
    return folder, config


def load_model(folder, config):
    with torch.device("meta"):  # no memory, and no time, for weights that would only be replaced
        model = GPT2(config)
    arrays = {key.removeprefix("transformer."): each for key, each in load_file(folder / "model.safetensors").items()}
    model.load_state_dict({key: torch.from_numpy(arrays[key]) for key in model.state_dict()}, assign=True)
    return model


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The history of computing began", help="the text to continue")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or a folder with one")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to write")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="for the draws, if there is a temperature")
    parser.add_argument("--device", default="cpu", help="where to run")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not args.temperature >= 0:
        parser.error("--temperature must be 0 or more")
    return args


def main():
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # the text may hold characters that the terminal's encoding lacks
    folder, config = find_model(args.model)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    prompt = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]]
    if len(prompt) + args.tokens > (limit := config["n_positions"]):
        raise SystemExit(f"the prompt's {len(prompt)} tokens and {args.tokens} more exceed the model's {limit}")
    model = load_model(folder, config).to(args.device)

    torch.manual_seed(args.seed)
    written, start = [], time.perf_counter()
    for token in model.generate(prompt, args.tokens, args.temperature):
        written.append(token)
        if token == config["eos_token_id"]:
            break
    milliseconds = 1000 * (time.perf_counter() - start) / len(written)
    print(f"{tokenizer.decode(prompt + written)}\n\ntokens: {written}\n{milliseconds:.1f} ms/token")


if __name__ == "__main__":
    main()
