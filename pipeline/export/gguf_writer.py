"""Writes a model as a GGUF file for llama.cpp. A model that llama.cpp would run differently is refused."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.tokenizer import SPLIT_PATTERN, start_of_text
from trueup.stages.engine.modeling.network import Network

ARCHITECTURES = {
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
}
# llama.cpp has its pre-tokenizers built in. This maps a tokenizer's splitting rules to the name of one.
PRE_TOKENIZERS = {
    (SPLIT_PATTERN,): "qwen2",
    (SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    ("digits", "gpt-2"): "smollm",
    ("gpt-2",): "gpt-2",
}
Q8_BLOCK_SIZE = 32


def write_gguf(network: Network, target: Path, gguf_type: str) -> None:
    """Write an fp32 network with its matrices as `gguf_type`, which is "f16" or "q8_0"."""
    config = network.model.config
    _check_supported(config)
    architecture = ARCHITECTURES[config.model_type]
    head_dim = network.model.model.layers[0].self_attn.head_dim

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(target.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{gguf_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_hyperparameters(writer, network, head_dim)
    _add_tokenizer(writer, network.codec, config.vocab_size)
    _add_weights(writer, network.model, head_dim, gguf_type)
    if config.rope_parameters["rope_type"] == "llama3":
        _add_rope_scaling(writer, network.model, head_dim)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _check_supported(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise _unsupported(f"{config.model_type} models")
    if getattr(config, "sliding_window", None):
        raise _unsupported("a model with sliding-window attention")
    if config.hidden_act != "silu":
        raise _unsupported(f"a model with the {config.hidden_act} activation")
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in ("default", "llama3"):
        raise _unsupported(f"a model with {rope_type} RoPE scaling")


def _add_hyperparameters(writer: gguf.GGUFWriter, network: Network, head_dim: int) -> None:
    config = network.model.config
    writer.add_context_length(network.max_positions)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_weights(writer: gguf.GGUFWriter, model: Any, head_dim: int, gguf_type: str) -> None:
    architecture = ARCHITECTURES[model.config.model_type]
    name_map = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    # A tied output layer is not among the named parameters, and llama.cpp needs no copy of it.
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu()
        if architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
            # RoPE in transformers pairs each dimension with one in the head's other half.
            # For this architecture, llama.cpp pairs neighbouring dimensions.
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name
        storage_type = _storage_type(weight, gguf_type)
        writer.add_tensor(gguf_name, gguf.quantize(weight.numpy(), storage_type), raw_dtype=storage_type)


def _storage_type(weight: torch.Tensor, gguf_type: str) -> gguf.GGMLQuantizationType:
    if weight.ndim == 1:  # llama.cpp wants norms and biases in full precision.
        return gguf.GGMLQuantizationType.F32
    if weight.shape[1] % Q8_BLOCK_SIZE:  # A row has to consist of whole blocks to be quantised.
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[gguf_type.upper()]


def _add_rope_scaling(writer: gguf.GGUFWriter, model: Any, head_dim: int) -> None:
    """Store Llama 3's RoPE scaling as the factor by which llama.cpp divides each frequency."""
    unscaled = model.config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    factors = unscaled / model.model.rotary_emb.inv_freq.cpu()
    writer.add_tensor("rope_freqs.weight", factors.numpy().astype(np.float32))


def _add_tokenizer(writer: gguf.GGUFWriter, codec: ChatCodec, vocab_size: int) -> None:
    """`vocab_size` is the model's, which may be larger than the tokenizer's. The rest is padded."""
    tokenizer = codec.tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    added_tokens = tokenizer.added_tokens_decoder

    def token_type(token_id: int) -> gguf.TokenType:
        if token_id in added_tokens:
            return gguf.TokenType.CONTROL if added_tokens[token_id].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if token_id in tokens else gguf.TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(spec))
    writer.add_token_list([tokens.get(token_id, f"[PAD{token_id}]") for token_id in range(vocab_size)])
    writer.add_token_types([token_type(token_id) for token_id in range(vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bos_token_id(
        tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_eot_token_id(codec.end_of_turn)
    # GGUF has room for only one more token that ends generation.
    if other_stop_tokens := codec.stop_tokens - {tokenizer.eos_token_id, codec.end_of_turn}:
        writer.add_eom_token_id(min(other_stop_tokens))
    writer.add_add_bos_token(bool(start_of_text(tokenizer)))
    if codec.is_chat:
        writer.add_chat_template(tokenizer.get_chat_template())


def _pre_tokenizer_name(spec: dict[str, Any]) -> str:
    """Return llama.cpp's name for the pre-tokenizer in a tokenizer.json, which must be byte-level BPE."""
    pre_tokenizer = spec["pre_tokenizer"] or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    rules = tuple(filter(None, map(_splitting_rule, steps)))
    is_byte_level_bpe = (
        spec["model"]["type"] == "BPE"
        and steps[-1].get("type") == "ByteLevel"
        and not steps[-1]["add_prefix_space"]
    )
    if (
        rules not in PRE_TOKENIZERS
        or not is_byte_level_bpe
        or spec["normalizer"] not in (None, {"type": "NFC"})
    ):
        raise _unsupported("this kind of tokenizer")
    return PRE_TOKENIZERS[rules]


def _splitting_rule(step: dict[str, Any]) -> str | None:
    """Return how a pre-tokenizer step splits text, or None if it does not."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return str(pattern)
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel"}:
            return "gpt-2" if step["use_regex"] else None
    return "unknown"


def _unsupported(what: str) -> UserError:
    return UserError(
        f"trueup writes no GGUF for {what}. Export with --format hf, and try llama.cpp's converter."
    )
