"""examples/train_digits.py and examples/generate_text.py print the same on both libraries."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

DIGITS, TEXT = (str(Path(__file__).parents[1] / "examples" / name) for name in ("train_digits.py", "generate_text.py"))


def on_numtorch(*arguments):
    command = [sys.executable, "-X", "utf8", "-m", "numtorch", "run", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def on_pytorch(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def only_with_all(request):
    if not request.config.getoption("--all"):
        pytest.skip("needs --all")


def scores(output):
    """For each epoch, the loss and the percentage right: in training, and then on the held-out digits."""
    return np.array(re.findall(r"loss (\S+) accuracy (\S+)%", output), float).reshape(-1, 4)


def test_one_epoch_learns_the_digits_and_is_plotted(tmp_path):
    from matplotlib.image import imread

    ((*_, held_out),) = scores(on_numtorch(DIGITS, "--epochs", 1, "--plot", tmp_path / "mes courbes.png"))
    assert held_out > 90
    pixels = np.rint(255 * imread(tmp_path / "mes courbes.png")[..., :3])
    for colour in ((0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)):  # Matplotlib's first two
        assert (pixels == colour).all(-1).any()


@pytest.mark.usefixtures("only_with_all")
def test_the_digits_pass_95_percent_as_on_pytorch(on_pytorch, tmp_path):
    got, want = (scores(run(DIGITS, "--plot", tmp_path / "curves.svg")) for run in (on_numtorch, on_pytorch))
    assert got[-1, 3] > 95
    assert got[-1, 3] == pytest.approx(want[-1, 3], abs=1)
    assert got[0, 0] == pytest.approx(want[0, 0], abs=2e-3)  # later on, training has magnified the rounding


@pytest.mark.usefixtures("only_with_all")
@pytest.mark.parametrize("arguments", [[], ["At the café we", "--temperature", 0.8]], ids=["greedy", "sampled"])
def test_distilgpt2_writes_pytorchs_tokens(on_pytorch, arguments):
    got, want = (run(TEXT, *arguments).splitlines()[:-1] for run in (on_numtorch, on_pytorch))
    assert got == want
    assert len(json.loads(got[-1].removeprefix("tokens: "))) == 40


@pytest.mark.usefixtures("only_with_all")
def test_distilgpt2_knows_english():
    assert on_numtorch(TEXT, "The President of the United", "--tokens", 1).startswith(
        "The President of the United States"
    )


@pytest.fixture
def tiny_gpt2(tmp_path):
    """A folder with a random model, whose words are the numbers below 50."""
    from safetensors.numpy import save_file

    config = {"model_type": "gpt2", "activation_function": "gelu_new", "bos_token_id": 0, "eos_token_id": 50}
    config |= {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 24, "vocab_size": 50, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = {"type": "WordLevel", "vocab": {str(number): number for number in range(50)}, "unk_token": "0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    shapes, random = runpy.run_path(TEXT)["GPT2"](config).state_dict(), np.random.default_rng(0)
    weights = {f"transformer.{key}": random.standard_normal(each.shape, np.float32) for key, each in shapes.items()}
    save_file(
        {key: each * (0.1 if "bias" in key else 1) for key, each in weights.items()}, tmp_path / "model.safetensors"
    )
    return tmp_path


@pytest.mark.usefixtures("only_with_all")
def test_the_cache_gives_the_tokens_that_pytorch_does_without_it(tiny_gpt2):
    example, tokens = runpy.run_path(TEXT), [3, 1, 4]
    model = example["load_model"](*example["find_model"](tiny_gpt2))
    for _ in range(21):
        tokens.append(model(torch.tensor(tokens), [example["Cache"](24) for _ in model.h]).argmax().item())
    assert len(set(tokens)) > 6
    assert f"\ntokens: {tokens[3:]}\n" in on_numtorch(TEXT, "3 1 4", "--tokens", 21, "--model", tiny_gpt2)


def test_unusable_models_and_lengths_are_refused(on_pytorch, tiny_gpt2):
    with pytest.raises(SystemExit, match="the prompt's 1 tokens and 24 more exceed the model's 24"):
        on_pytorch(TEXT, "", "--tokens", 24, "--model", tiny_gpt2)
    (tiny_gpt2 / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SystemExit, match="is not a GPT-2"):
        on_pytorch(TEXT, "--model", tiny_gpt2)
    (tiny_gpt2 / "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=r"lacks tokenizer\.json"):
        on_pytorch(TEXT, "--model", tiny_gpt2)
    with pytest.raises(SystemExit, match="is no folder, and cannot be downloaded"):
        on_pytorch(TEXT, "--model", tiny_gpt2 / "absent")  # no name on the Hub has this form, so nothing is asked


@pytest.mark.parametrize(
    ("script", "arguments"),
    [(DIGITS, "--epochs 0"), (DIGITS, "--plot absent/x.png"), (DIGITS, "--plot x.txt"), (TEXT, "--temperature nan")],
    ids=lambda each: Path(each).name,
)
def test_bad_options_are_refused_before_any_work(on_pytorch, capsys, script, arguments):
    with pytest.raises(SystemExit):
        on_pytorch(script, *arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
