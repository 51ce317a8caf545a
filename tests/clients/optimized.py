"""`optimize` on pretrained models. `numtorch run optimized.py CHECK` prints that check's figures, or fails."""

import gc
import math
import sys
from pydoc_data.topics import topics

import matplotlib.cbook
import PIL.Image
import sentence_transformers
import sklearn.datasets
import timm
import torch
import torch.nn.functional as F
import transformers

from numtorch.kernels.cpu import heap

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROSE = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "exceptions", "import")).split())


def language_model(name, dtype=torch.float32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval(), tokenizer


def check_generation():
    for name in (GPT2, LLAMA):
        model, tokenizer = language_model(name)
        fast, texts = torch.optimize(model), ["The lighthouse keeper climbed the stairs and", "Rain fell on"]
        ways = [{}, {"num_beams": 2}, {"cache_implementation": "static"}] if name == GPT2 else [{}]
        for options in ways:
            given = dict(tokenizer(texts, padding=True, return_tensors="pt")) | options | {"max_new_tokens": 12}
            assert fast.generate(**given).equal(model.generate(**given)), (name, options)
        if name == GPT2:
            pipes = [transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in (fast, model)]
            assert len({str(pipe(texts[0], max_new_tokens=8, do_sample=False)) for pipe in pipes}) == 1
            assert fast.transformer.h[0].mlp.c_fc.weight.panels


@torch.no_grad()
def check_perplexity():
    model, tokenizer = language_model(LLAMA)
    rows = tokenizer(PROSE, return_tensors="pt").input_ids[0, : 6 * 512].view(6, 1, 512)

    def perplexity(model):
        return math.exp(sum(F.cross_entropy(model(row).logits[0, :-1], row[0, 1:]).item() for row in rows) / len(rows))

    found = {"eager": perplexity(model)}
    found |= {each: perplexity(torch.optimize(model, each)) for each in ("float32", "bfloat16", "int8", "int4")}
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.view(-1, 32)
            scales = groups.gather(1, groups.abs().argmax(1, True)) / -8
            groups.copy_(((groups / scales + 8.5).floor().clamp(0, 15) - 8) * scales.half())
    print(found := found | {"Q4_0": perplexity(model)})
    assert abs(found["float32"] / found["eager"] - 1) < 1e-4
    assert max(found["int8"], found["bfloat16"]) < 1.02 * found["eager"] and found["int4"] <= found["Q4_0"]


def compare(want, run):
    torch.testing.assert_close(run("float32"), want, atol=1e-4, rtol=1e-4)
    print(least := {each: F.cosine_similarity(run(each), want).min().item() for each in ("bfloat16", "int8")})
    assert min(least.values()) > 0.99


def check_embeddings():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
    texts, given = PROSE.split(". ")[:64], {"convert_to_tensor": True}
    compare(model.encode(texts, **given), lambda precision: torch.optimize(model, precision).encode(texts, **given))


@torch.no_grad()
def check_photographs():
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    photographs = list(map(PIL.Image.fromarray, sklearn.datasets.load_sample_images().images))
    photographs.append(PIL.Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")))
    images = torch.stack(list(map(prepare, photographs)))
    for examples in (None, [(images[:1],)]):
        compare(model(images), lambda precision, x=examples: torch.optimize(model, precision, examples=x)(images))


def check_memory():
    before = heap.usage().live_bytes
    model, tokenizer = language_model(LLAMA, torch.bfloat16)
    whole, model = sum(each.nbytes for each in model.parameters()), torch.optimize(model, "int4")
    model.generate(**tokenizer("Rain fell on", return_tensors="pt"), max_new_tokens=8)
    gc.collect()
    print(share := (heap.usage().live_bytes - before) / whole)
    assert 0.25 < share < 0.45


if __name__ == "__main__":
    globals()[f"check_{sys.argv[1]}"]()
