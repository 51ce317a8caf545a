"""Optimised models, and other engines on the same work. It serves as `real_models.py` does.

A case is "work, precision, engine". Weights are seeded, so these say nothing of accuracy. The engines need PyTorch to
export the models, which are kept in the folder that EXPORTS names.
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import real_models
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
THREADS = int(os.environ.get("OMP_NUM_THREADS", "2"))
PROMPT, NEW_TOKENS, VOCABULARY = 256, 32, 49152
# Width, hidden width, layers, heads, and heads of keys and values.
LLAMAS = {"SmolLM2-135M": (576, 1536, 30, 9, 3), "SmolLM2-360M": (960, 2560, 32, 15, 5)}


def distilbert(batch, length):
    import transformers

    model = real_models.Embedder()
    model.bert = transformers.DistilBertModel(transformers.DistilBertConfig())
    return model, real_models.minilm(batch, length)[1]


NETWORKS = {
    "ResNet-50": partial(real_models.timm_model, "resnet50", 1),
    "ResNet-34": partial(real_models.timm_model, "resnet34", 1),
    "MiniLM 32x64": partial(real_models.minilm, 32, 64),
    "MiniLM 1x16": partial(real_models.minilm, 1, 16),
    "DistilBERT 4x96": partial(distilbert, 4, 96),
}


def ours_of_network(work, precision):
    model, inputs = NETWORKS[work]()
    return partial(torch.optimize(model.eval(), precision, examples=[inputs]), *inputs)


def ours_of_llama(name, is_decoding, precision):
    import transformers

    fields = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = dict(zip(fields, LLAMAS[name], strict=True))
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)
    model = torch.optimize(transformers.LlamaForCausalLM(config).eval(), precision)
    prompt = torch.randint(10, VOCABULARY, (1, 1 if is_decoding else PROMPT))
    if is_decoding:
        return partial(model.generate, prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    return lambda: model(prompt, logits_to_keep=1).logits


def kept(name, write):
    if not (path := Path(os.environ["EXPORTS"], name.replace(" ", "-"))).exists():
        write(draft := path.with_name("draft-" + path.name))
        draft.rename(path)
    return path


def exported(work):
    """The ONNX file, and its inputs."""
    model, inputs = NETWORKS[work]()
    feed = {f"input{number}": each.numpy() for number, each in enumerate(inputs)}
    if hasattr(model, "bert"):
        model.bert.set_attn_implementation("eager")  # which the engines recognise, and fuse
    write = partial(torch.onnx.export, model.eval(), inputs, input_names=list(feed), opset_version=17, dynamo=False)
    return kept(f"{work}.onnx", write), feed


def quantised(path, feed, is_dynamic):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter([feed]), None)

    if is_dynamic:
        return kept(
            f"dynamic-{path.name}", partial(quantization.quantize_dynamic, path, op_types_to_quantize=["MatMul"])
        )
    options = {
        "calibration_data_reader": Reader(),
        "per_channel": True,
        "activation_type": quantization.QuantType.QUInt8,
    }
    if len(feed) > 1:  # an encoder: only its products with weights
        options["op_types_to_quantize"] = ["MatMul"]
        options["extra_options"] = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    return kept(f"static-{path.name}", partial(quantization.quantize_static, path, **options))


def onnx_runtime(work, precision):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    (path, feed), options = exported(work), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(
        quantised(path, feed, len(feed) > 1) if precision == "int8" else path, options
    )
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def open_vino(work, precision):
    import openvino

    (path, feed), settings = exported(work), {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    settings["INFERENCE_PRECISION_HINT"] = "bf16" if precision == "bfloat16" else "f32"
    path = quantised(path, feed, False) if precision == "int8" else path
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(feed)[0])


def write_gguf(name, kind, path):
    import gguf

    (width, hidden, layers, heads, shared), kinds = LLAMAS[name], gguf.GGMLQuantizationType
    writer, made = gguf.GGUFWriter(path, "llama"), {}
    settings = {
        "context_length": 8192, "embedding_length": width, "feed_forward_length": hidden, "block_count": layers,
        "head_count": heads, "head_count_kv": shared, "rope_dimension_count": 64, "layer_norm_rms_eps": 1e-5,
        "vocab_size": VOCABULARY, "tokenizer_model": "none",
    }  # fmt: skip
    for field, value in settings.items():
        getattr(writer, f"add_{field}")(value)
    shapes = {"attn_q": (width, width), "attn_k": (64 * shared, width), "attn_v": (64 * shared, width)}
    shapes |= {"attn_output": (width, width), "ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
    shapes |= {"ffn_down": (width, hidden), "attn_norm": (width,), "ffn_norm": (width,)}
    tensors = {f"blk.{layer}.{part}": shape for layer in range(layers) for part, shape in shapes.items()}
    for part, shape in (tensors | {"token_embd": (VOCABULARY, width), "output_norm": (width,)}).items():
        # Its own quantiser keeps a tied table in 8 bits where the rest has 4.
        own = kinds["F32" if len(shape) == 1 else kind.replace("Q4", "Q8") if part == "token_embd" else kind]
        if shape not in made:
            made[shape] = gguf.quants.quantize(np.random.default_rng(0).standard_normal(shape, "float32") / 50, own)
        writer.add_tensor(f"{part}.weight", made[shape], raw_dtype=own)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def llama_cpp(name, is_decoding, precision):
    from llama_cpp import _logger
    from llama_cpp import llama_cpp as api

    _logger.set_verbose(False)
    api.llama_backend_init()
    kind = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}[precision]
    path, settings = kept(f"{name}-{kind}.gguf", partial(write_gguf, name, kind)), api.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 512, THREADS, THREADS
    context = api.llama_init_from_model(
        api.llama_model_load_from_file(bytes(path), api.llama_model_default_params()), settings
    )
    steps, length = (NEW_TOKENS, 1) if is_decoding else (1, PROMPT)
    tokens = (api.llama_token * length)(*range(10, 10 + length))

    def call():
        api.llama_memory_clear(api.llama_get_memory(context), False)
        for _ in range(steps):
            assert not api.llama_decode(context, api.llama_batch_get_one(tokens, length))
            tokens[0] = int(np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (VOCABULARY,)).argmax())
        return torch.tensor(tokens[0])

    return call


real_models.CASES.clear()
for _name in LLAMAS:
    for _work in ("decoding", "prompt"):
        for _precision in ("bfloat16", "int8", "int4"):
            for _engine, _make in (("numtorch", ours_of_llama), ("llama.cpp", llama_cpp)):
                _case = partial(_make, _name, _work == "decoding", _precision)
                real_models.CASES[f"{_name} {_work}, {_precision}, {_engine}"] = _case
for _name in NETWORKS:
    for _precision in ("float32", "bfloat16", "int8"):
        for _engine, _make in (("numtorch", ours_of_network), ("OpenVINO", open_vino), ("ONNX Runtime", onnx_runtime)):
            if (_engine, _precision) != ("ONNX Runtime", "bfloat16"):  # which it lacks
                real_models.CASES[f"{_name}, {_precision}, {_engine}"] = partial(_make, _name, _precision)

if __name__ == "__main__":
    print(*real_models.CASES, sep="\n") if sys.argv[1:] == ["--list"] else real_models.serve()
