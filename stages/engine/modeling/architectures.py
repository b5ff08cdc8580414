"""New decoders on stock transformers classes, from a name and one size dial."""

import math
from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from trueup.configs.stage_configs import GPT2_SIZES

# The compute-optimal amount of text (Hoffmann et al., 2022).
TOKENS_PER_PARAMETER = 20


def width_for(size: int) -> int:
    """The hidden size for that many layers: 128 for 4 layers, 256 for 6, 640 for 12 and 1,856 for 24."""
    return 64 * max(round(size**1.5 / 4), 1)


def size_for(corpus_bytes: int) -> int:
    """The largest model that the corpus can train well, at about four bytes a token, and at least 4."""
    affordable = corpus_bytes / 4 / TOKENS_PER_PARAMETER
    return max(size for size in range(4, 65) if size == 4 or 13 * size * width_for(size) ** 2 <= affordable)


def vocabulary_for(corpus_bytes: int) -> int:
    """The vocabulary size: 4,096 for 2 MB and 32,768 from 60 MB. A token must occur often to be learned."""
    return int(2 ** min(max(round(math.log2(3 * math.sqrt(corpus_bytes))), 9), 15))


def new_config(size: int, tokenizer: Any, architecture: str = "modern") -> Any:
    """The config of a new model of `size` layers. A published size of GPT-2 ignores `size`."""
    layers, width = GPT2_SIZES.get(architecture, (size, width_for(size)))
    heads = max(width // 64, 2)
    options: dict[str, Any]
    match architecture:
        case "modern":
            kind = "qwen3"
            options = {
                "intermediate_size": 3 * width,
                "num_key_value_heads": heads,
                "head_dim": width // heads,
                "tie_word_embeddings": False,
                "initializer_range": width**-0.5,
            }
        case "gpt1":  # the stock OpenAIGPT class has neither a KV cache nor pluggable attention
            kind = "opt"
            options = {"ffn_dim": 4 * width, "do_layer_norm_before": False, "activation_function": "gelu"}
        case "sinusoidal":
            kind = "ctrl"
            options = {"dff": 4 * width}
        case _:
            kind = "gpt2"
            options = {}
    return AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **options,
    )


def new_model(config: Any) -> Any:
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    if config.model_type == "qwen3":
        # Every block starts as the identity and the output as uniform, so no warm-up is needed.
        nn.init.normal_(model.get_input_embeddings().weight, std=1.0)
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                nn.init.zeros_(weight)
    return model
