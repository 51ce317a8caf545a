"""sentence-transformers, diffusers, trl and datasets; and torchao, which they import if it is installed."""

import datasets
import torch

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The tide came in.", "Waves reached the wall.", "She baked rye bread.", "A loaf is in the oven."]
QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "max_steps": 2, "logging_steps": 1}


def losses_of(trainer):
    trainer.train()
    return [step["loss"] for step in trainer.state.log_history if "loss" in step]


def case_sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer(ENCODER)
    before = model.encode(SENTENCES)
    pairs = datasets.Dataset.from_dict({"anchor": SENTENCES[::2], "positive": SENTENCES[1::2]})
    loss = CachedMultipleNegativesRankingLoss(model, scale=2, mini_batch_size=1)
    losses = losses_of(SentenceTransformerTrainer(model, Arguments(str(folder), **QUIET), pairs, loss=loss))
    return before, losses, model.similarity(before, model.encode(SENTENCES))


def case_diffusers(folder):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    scheduler, noise, steps = diffusers.DDPMScheduler(), torch.randn(2, 3, 8, 8), torch.tensor([10, 500])
    noisy = scheduler.add_noise(torch.rand(2, 3, 8, 8), noise, steps)
    (loss := torch.nn.functional.mse_loss(unet(noisy, steps).sample, noise)).backward()
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    images = pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(1), output_type="np").images
    return loss, unet.conv_in.weight.grad, images


def case_trl(folder):
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)).save_pretrained(folder)
    options = {"output_dir": str(folder / "out"), "bf16": False, "per_device_train_batch_size": 2, **QUIET}
    preferences = {"prompt": SENTENCES, "chosen": SENTENCES[::-1], "rejected": SENTENCES}
    jobs = (trl.SFTTrainer, trl.SFTConfig, {"text": SENTENCES}), (trl.DPOTrainer, trl.DPOConfig, preferences)
    tokenizer.pad_token, results = tokenizer.eos_token, []
    for trainer, config, columns in jobs:
        data = datasets.Dataset.from_dict(columns)
        results.append(
            losses_of(trainer(str(folder), args=config(**options), train_dataset=data, processing_class=tokenizer))
        )
    return results


def case_datasets_as_tensors(folder):
    data = datasets.Dataset.from_dict({"x": [[n, n / 2] for n in range(10)], "y": range(10)}).with_format("torch")
    data = data.map(lambda row: {"z": row["x"].sum() * row["y"]})
    return list(torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=1))


def case_torchao(folder):
    from torchao import quantization

    def model():
        return torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.ReLU(), torch.nn.Linear(48, 8))

    quantization.quantize_(quantized := model(), quantization.Int8WeightOnlyConfig())
    torch.save(quantized.state_dict(), folder / "int8.pt")
    (loaded := model()).load_state_dict(torch.load(folder / "int8.pt"), assign=True)
    x = torch.randn(2, 5, 32)
    return quantized(x), loaded(x), type(loaded[0].weight).__name__, loaded[0].weight.qdata
