"""A model as a GGUF file for llama.cpp, and a Modelfile for Ollama."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.tokenizer import SPLIT_PATTERN, start_of_text
from trueup.pipeline.export.ollama import modelfile
from trueup.pipeline.run.models import open_policy

_LLAMA = gguf.MODEL_ARCH.LLAMA
ARCHITECTURES = {
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "llama": _LLAMA,
    "mistral": _LLAMA,
}
# llama.cpp has the ways to split text built in, each under a name.
SPLITS = {
    (SPLIT_PATTERN,): "qwen2",
    (SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    ("digits", "gpt-2"): "smollm",
    ("gpt-2",): "gpt-2",
}


def write_gguf(folder: Path, target: Path, recipe: Path, kind: str) -> None:
    network = open_policy(folder, "fp32")
    model, config = network.model, network.model.config
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type not in ARCHITECTURES:
        raise _use_their_converter(f"{config.model_type} models")
    if (
        getattr(config, "sliding_window", None)
        or config.hidden_act != "silu"
        or rope["rope_type"] not in ("default", "llama3")
    ):
        raise _use_their_converter("a sliding window, another activation or these scaled positions")
    architecture, head = ARCHITECTURES[config.model_type], model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(target.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(network.max_positions)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, network.codec, config.vocab_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied output layer is not among them, and needs no copy
        values = weight.detach().cpu()
        if architecture == _LLAMA and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            values = values.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        wanted = "F32" if values.ndim == 1 else "F16" if values.shape[1] % 32 else kind.upper()
        stored = gguf.GGMLQuantizationType[wanted]
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert own
        writer.add_tensor(own, gguf.quantize(values.numpy(), stored), raw_dtype=stored)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        writer.add_tensor(
            "rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.cpu()).numpy().astype(np.float32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    recipe.write_text(modelfile(network.codec, target.name), encoding="utf-8")


def _add_tokenizer(writer: Any, codec: ChatCodec, size: int) -> None:
    words = codec.tokenizer
    spec = json.loads(words.backend_tokenizer.to_str())
    steps = (spec["pre_tokenizer"] or {}).get("pretokenizers", [spec["pre_tokenizer"] or {}])
    split = SPLITS.get(tuple(filter(None, map(_split_of, steps))))
    byte_level = (
        spec["model"]["type"] == "BPE"
        and steps[-1].get("type") == "ByteLevel"
        and not steps[-1]["add_prefix_space"]
    )
    if not (split and byte_level and spec["normalizer"] in (None, {"type": "NFC"})):
        raise _use_their_converter("this kind of tokenizer")
    known, added = {index: token for token, index in words.get_vocab().items()}, words.added_tokens_decoder

    def type_of(index: int) -> gguf.TokenType:
        if index in added:
            return gguf.TokenType.CONTROL if added[index].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if index in known else gguf.TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list([known.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([type_of(index) for index in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bos_token_id(words.eos_token_id if words.bos_token_id is None else words.bos_token_id)
    writer.add_eos_token_id(words.eos_token_id)
    writer.add_eot_token_id(codec.end_of_turn)
    # GGUF has room for one more token that ends generation.
    if others := sorted(codec.stop_tokens - {words.eos_token_id, codec.end_of_turn}):
        writer.add_eom_token_id(others[0])
    writer.add_add_bos_token(bool(start_of_text(words)))
    if codec.is_chat:
        writer.add_chat_template(words.get_chat_template())


def _split_of(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return str(pattern)
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel"}:
            return "gpt-2" if step["use_regex"] else None
    return "unknown"


def _use_their_converter(what: str) -> UserError:
    return UserError(
        f"trueup writes no GGUF for {what}. Export with --format hf, and try llama.cpp's converter."
    )
