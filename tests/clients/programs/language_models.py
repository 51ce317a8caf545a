"""transformers, peft and accelerate, on pretrained GPT-2, BERT and Llama."""

import functools

import peft
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The lighthouse keeper climbed the stairs and", "Rain fell on"]
NO_DROPOUT = {  # the libraries draw different masks
    GPT2: {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    BERT: {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    LLAMA: {},
}


@functools.cache
def tokenizer(name):
    loaded = AutoTokenizer.from_pretrained(name, padding_side="right" if name == BERT else "left")
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def load(name, dtype=torch.float32, **options):
    kind = AutoModel if name == BERT else AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=dtype, **NO_DROPOUT[name], **options)


def batch(name):
    return tokenizer(name)(TEXTS, padding=True, return_tensors="pt")


@torch.no_grad()
def outputs(model, name):
    """Logits, or BERT's hidden states, where there is no padding."""
    inputs = batch(name)
    return model(**inputs)[0][inputs.attention_mask.bool()]


def loss_of(model, name):
    inputs = batch(name)
    if name == BERT:
        first, second = model(**inputs).last_hidden_state.mean(1).float()
        return 1 - torch.cosine_similarity(first, second, dim=0)
    follows_text = inputs.attention_mask * inputs.attention_mask.roll(1, 1)
    return model(**inputs, labels=inputs.input_ids.masked_fill(follows_text == 0, -100)).loss


def fine_tune(model, name, lr=1e-5):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    losses = []
    model.train()
    for _ in range(3):
        loss = loss_of(model, name)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    assert losses[-1] < losses[0]
    return losses


def generate(model, name, **options):
    defaults = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer(name).pad_token_id}
    return model.generate(**batch(name), **defaults | options)


def assert_survives_saving(model, name, folder):
    model.save_pretrained(folder)
    again = type(model).from_pretrained(folder)
    assert again.dtype == model.dtype and torch.equal(outputs(again, name), outputs(model, name))
    return sorted(path.name for path in folder.iterdir())


def in_float32(name, folder):
    model = load(name)
    results = {"outputs": outputs(model, name)}
    if name != BERT:
        results["greedy"] = generate(model, name)
    return results | {"losses": fine_tune(model, name), "files": assert_survives_saving(model, name, folder)}


def in_bfloat16(name, folder):
    model, exact = load(name, torch.bfloat16), outputs(load(name), name)
    rounded = outputs(model, name)
    results = {"dtype": str(rounded.dtype), "rounding error": (rounded - exact).square().mean().sqrt().item()}
    if name != BERT:
        results["generated"] = list(generate(model, name, min_new_tokens=12).shape)
    fine_tune(model, name, lr=1e-4)
    return results | {"files": assert_survives_saving(model, name, folder)}


def case_gpt2(folder):
    return in_float32(GPT2, folder)


def case_bert(folder):
    return in_float32(BERT, folder)


def case_llama(folder):
    return in_float32(LLAMA, folder)


def case_gpt2_bfloat16(folder):
    return in_bfloat16(GPT2, folder)


def case_bert_bfloat16(folder):
    return in_bfloat16(BERT, folder)


def case_llama_bfloat16(folder):
    return in_bfloat16(LLAMA, folder)


def case_ways_to_generate(folder):
    model = load(GPT2)
    return {
        "sampled": generate(model, GPT2, do_sample=True, top_k=20, top_p=0.9, temperature=0.8),
        "beams": generate(model, GPT2, num_beams=3, no_repeat_ngram_size=2),
        "penalised": generate(model, GPT2, repetition_penalty=1.3, stop_strings=["."], tokenizer=tokenizer(GPT2)),
        "static cache": generate(model, GPT2, cache_implementation="static"),
        "eager attention": generate(load(GPT2, attn_implementation="eager"), GPT2),
    }


def case_ways_to_load(folder):
    offloaded = load(GPT2, device_map="auto", max_memory={"cpu": "250MB"}, offload_folder=folder / "offloaded")
    assert "disk" in offloaded.hf_device_map.values()
    load(BERT).save_pretrained(folder / "shards", max_shard_size="50MB")
    return [outputs(offloaded, GPT2), outputs(AutoModel.from_pretrained(folder / "shards", device_map="cpu"), BERT)]


def case_compiled(folder):
    """Each is one graph. PyTorch runs its graphs as they are, because its compiler would take minutes."""
    options = {"fullgraph": True, "backend": "inductor" if hasattr(torch, "alias_torch") else "eager"}
    models = {name: load(name, num_hidden_layers=2) for name in (GPT2, BERT, LLAMA)}
    results = {name: outputs(torch.compile(model, **options), name) for name, model in models.items()}
    models[LLAMA].forward = torch.compile(models[LLAMA].forward, **options)
    return results | {"greedy": generate(models[LLAMA], LLAMA, cache_implementation="static", max_new_tokens=4)}


def case_pipelines(folder):
    chat = transformers.pipeline("text-generation", LLAMA, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    return {
        "text": transformers.pipeline("text-generation", GPT2)(TEXTS[0], max_new_tokens=8, do_sample=False),
        "chat": chat(question, max_new_tokens=10, do_sample=False),
        "features": torch.tensor(transformers.pipeline("feature-extraction", BERT)(TEXTS, batch_size=2)[0]),
    }


def lora(name, folder, **options):
    model = peft.get_peft_model(load(name), peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    losses, tuned = fine_tune(model, name, lr=1e-3), outputs(model, name)
    model.save_pretrained(folder)
    merged = peft.PeftModel.from_pretrained(load(name), folder).merge_and_unload()
    torch.testing.assert_close(outputs(merged, name), tuned, rtol=0, atol=1e-3)
    return {"losses": losses, "trainable": model.get_nb_trainable_parameters(), "greedy": generate(merged, name)}


def case_lora_on_gpt2(folder):
    return lora(GPT2, folder, fan_in_fan_out=True)


def case_lora_on_llama(folder):
    return lora(LLAMA, folder, target_modules=["q_proj", "v_proj"])


def case_trainer(folder):
    """With gradient checkpointing, an evaluation, and a second run that resumes from a checkpoint."""
    examples = [{**tokenizer(BERT)(text), "label": number % 2} for number, text in enumerate(TEXTS * 4)]
    settings = transformers.TrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=2, logging_steps=1, save_steps=2, report_to="none",
        activation_checkpointing=True, disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip

    def trained(checkpoint):
        model = AutoModelForSequenceClassification.from_pretrained(BERT, **NO_DROPOUT[BERT])
        trainer = transformers.Trainer(model, settings, train_dataset=examples, processing_class=tokenizer(BERT))
        trainer.train(checkpoint)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return {"losses": losses, "predictions": trainer.predict(examples).predictions}

    return [trained(None), trained(str(folder / "checkpoint-2"))]
