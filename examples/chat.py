"""Chat with a small language model, whose answers are streamed as they are made.

By default that is Hugging Face's SmolLM2-135M-Instruct, of which the first run downloads 270 MB. This needs
transformers: `numtorch run -m pip install torch==2.13.0 transformers jinja2`. Then `numtorch run examples/chat.py`.
"""

import argparse
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import numtorch


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--precision", default="int8", choices=["float32", "bfloat16", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=numtorch.float32).eval()
    model = numtorch.optimize(model, options.precision)
    streamer, messages = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []

    print("Write a message, or end with Ctrl-D. The first answers wait for the compiler.", file=sys.stderr)
    for line in filter(str.strip, sys.stdin):
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        start = time.perf_counter()
        tokens = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        print(f"[{len(answer) / (time.perf_counter() - start):.0f} tokens a second]", file=sys.stderr)
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})


if __name__ == "__main__":
    main()
