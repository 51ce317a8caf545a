"""Train a small GPT to predict the next character of a text, then let it write some.

By default the text is the documentation topics that ship with Python.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class CausalSelfAttention(nn.Module):
    """Each position gathers from itself and the positions before it."""

    def __init__(self, width, heads, context, dropout, manual):
        super().__init__()
        self.heads, self.dropout, self.manual = heads, dropout, manual
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        if manual:
            self.register_buffer("future", torch.tril(torch.ones(context, context)) == 0, persistent=False)

    def forward(self, x):
        batch, length, width = x.shape
        query, key, value = (
            part.view(batch, length, self.heads, width // self.heads).transpose(1, 2)
            for part in self.query_key_value(x).split(width, dim=2)
        )
        dropout = self.dropout if self.training else 0.0
        if self.manual:
            scores = query @ key.transpose(-2, -1) / math.sqrt(key.size(-1))
            scores = scores.masked_fill(self.future[:length, :length], -math.inf)
            mixed = F.dropout(F.softmax(scores, dim=-1), dropout) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        return self.projection(mixed.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width, heads, context, dropout, manual_attention):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = CausalSelfAttention(width, heads, context, dropout, manual_attention)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary, layers=4, width=128, heads=4, context=128, dropout=0.0, manual_attention=False):
        super().__init__()
        self.context = context
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, heads, context, dropout, manual_attention) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.token_embedding.weight
        self.apply(initialise)

    def forward(self, tokens):
        """For each position, the logits of the token that follows it."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.dropout(self.token_embedding(tokens) + self.position_embedding(positions))
        return self.head(self.norm(self.blocks(x)))

    @torch.no_grad()
    def generate(self, tokens, count, temperature=0.8, top_k=10):
        """Append `count` tokens, each drawn from the `top_k` likeliest."""
        for _ in range(count):
            logits = self(tokens[:, -self.context :])[:, -1] / temperature
            best, candidates = torch.topk(logits, min(top_k, logits.size(-1)))
            choice = torch.multinomial(F.softmax(best, dim=-1), num_samples=1)
            tokens = torch.cat([tokens, candidates.gather(-1, choice)], dim=1)
        return tokens


def initialise(module):
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)


def make_optimizer(model, learning_rate=2e-3):
    """AdamW that decays the matrices, and leaves biases and norms alone."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.99))


def make_schedule(optimizer, steps):
    """Warm up over the first tenth of the run, then follow a cosine down to a tenth of the peak."""
    warmup = max(1, steps // 10)

    def factor(step):
        if step < warmup:
            return (step + 1) / warmup
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(1, steps - warmup))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def sample_batch(data, batch, context):
    """Random windows of the text, and the same windows one token later."""
    starts = torch.randint(len(data) - context, (batch, 1))
    windows = data[starts + torch.arange(context + 1)]
    return windows[:, :-1], windows[:, 1:]


def train_step(model, optimizer, inputs, targets):
    """Update the model on one batch. Returns the loss from before the update."""
    logits = model(inputs)
    loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.reshape(-1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    return loss.item()


def read_text(path, context):
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values())
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SystemExit(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise SystemExit(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if len(text) <= context:
        raise SystemExit(f"the text is too short: {len(text)} characters, but --context {context} needs {context + 1}")
    return text


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text file to learn from")
    parser.add_argument("--layers", type=int, default=4, help="transformer blocks")
    parser.add_argument("--width", type=int, default=128, help="features per position")
    parser.add_argument("--heads", type=int, default=4, help="attention heads")
    parser.add_argument("--context", type=int, default=128, help="characters that the model sees at once")
    parser.add_argument("--batch", type=int, default=16, help="windows of text per step")
    parser.add_argument("--dropout", type=float, default=0.0, help="probability of dropping an activation")
    parser.add_argument("--seed", type=int, default=1337, help="for the weights, the batches and the sample")
    parser.add_argument("--steps", type=int, default=500, help="training steps")
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--log-every", type=int, default=25, help="steps between progress lines")
    parser.add_argument("--threads", type=int, help="CPU threads, if not the library's choice")
    parser.add_argument("--sample-length", type=int, default=400, help="characters to write at the end")
    parser.add_argument("--manual-attention", action="store_true", help="spell attention out in matrix products")
    args = parser.parse_args()
    for name in ("layers", "width", "heads", "context", "batch", "steps", "log_every", "threads"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if args.width % args.heads:
        parser.error("--width must be a multiple of --heads")
    if not 0 <= args.dropout <= 1:
        parser.error("--dropout must be between 0 and 1")
    return args


def main():
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # the sample may hold characters that the terminal's encoding lacks
    if args.threads:
        torch.set_num_threads(args.threads)
    text = read_text(args.text, args.context)
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    data = torch.tensor([token_of[character] for character in text])

    torch.manual_seed(args.seed)
    model = GPT(len(alphabet), args.layers, args.width, args.heads, args.context, args.dropout, args.manual_attention)
    model.to(args.device)
    optimizer = make_optimizer(model)
    schedule = make_schedule(optimizer, args.steps)
    size = sum(p.numel() for p in model.parameters())
    print(f"{len(text):,} characters, {len(alphabet)} distinct; {size:,} parameters", flush=True)

    logged_step, logged_time = 0, time.perf_counter()
    for step in range(1, args.steps + 1):
        inputs, targets = sample_batch(data, args.batch, args.context)
        loss = train_step(model, optimizer, inputs.to(args.device), targets.to(args.device))
        schedule.step()
        if step in (1, args.steps) or step % args.log_every == 0:
            now = time.perf_counter()
            milliseconds = 1000 * (now - logged_time) / (step - logged_step)
            print(f"step {step:4d}  loss {loss:.4f}  {milliseconds:7.1f} ms/step", flush=True)
            logged_step, logged_time = step, now

    if args.sample_length > 0:
        tokens = model.eval().generate(data[None, :1].to(args.device), args.sample_length)
        print("\n" + "".join(alphabet[token] for token in tokens[0, 1:].tolist()))


if __name__ == "__main__":
    main()
