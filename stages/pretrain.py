"""Pretraining: a new tokenizer and Qwen3 model from one size dial, or more text for a given model."""

import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Qwen3Config, Qwen3ForCausalLM

from trueup.configs.errors import UserError
from trueup.data.corpus import Corpus, encode_documents
from trueup.data.tokenizer import train_tokenizer
from trueup.stages.engine import tuning
from trueup.stages.engine.hardware import pick_dtype
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.language import Text, next_token_loss, total_nats
from trueup.stages.engine.models import as_network, load_policy
from trueup.stages.engine.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.optimizers import Muon, adamw

MUON_RATE = 0.02
# The compute-optimal amount of text (Hoffmann et al., 2022). Up to four passes over a small corpus
# are nearly as good as new text (Muennighoff et al., 2023).
TOKENS_PER_PARAMETER, MOST_EPOCHS = 20, 4


def run(job: Job) -> Result:
    config, device = job.recipe.pretrain, job.accelerator.device
    corpus = Corpus.open(job.data, job.recipe.held_out)
    if next(corpus.documents(held_out=False), None) is None:
        raise UserError(f"All of {job.data} fell into the held-out share. Add text, or set held_out=0.")

    derived: dict[str, Any]
    if job.start:
        network = load_policy(job.start, device, job.recipe.precision)
        derived = tuning.make_trainable(job, network)
        optimizers = []
    else:
        size = config.size or size_for(corpus.size)
        context = max(config.max_length or 0, DEFAULT_MAX_LENGTH)
        vocabulary = config.vocab_size or vocabulary_for(corpus.size)
        tokenizer = train_tokenizer(corpus.documents(held_out=False), vocabulary, context)
        network = as_network(new_model(size, tokenizer), tokenizer, device, job.recipe.precision)
        # Long sequences with logits for every token make bf16 pay at half the usual width.
        network.dtype = pick_dtype(job.recipe.precision, device, 2 * network.width)
        rate = config.learning_rate or MUON_RATE
        derived = {"size": size, "vocab_size": len(tokenizer), "lora": False, "learning_rate": rate}
        optimizers = scratch_optimizers(network, rate)

    tokenizer = network.codec.tokenizer
    derived["max_length"] = length = tuning.max_length(
        job, network, min(2 * network.width, DEFAULT_MAX_LENGTH)
    )
    train = [Text(ids) for ids in encode_documents(corpus.documents(held_out=False), tokenizer, length)]
    held_out = [Text(ids) for ids in encode_documents(corpus.documents(held_out=True), tokenizer, length)]
    held_out_bytes = sum(len(document.encode()) for document in corpus.documents(held_out=True))
    tokens = sum(len(text.ids) - 1 for text in train)

    def bits_per_byte() -> float | None:
        return total_nats(job, network, held_out) / math.log(2) / held_out_bytes if held_out else None

    metrics = {"bits_per_byte_before": bits_per_byte()} if job.start else {}
    epochs = 1 if job.start else min(max(TOKENS_PER_PARAMETER * network.size // tokens, 1), MOST_EPOCHS)
    timing, schedule = tuning.supervise(
        job,
        network,
        train,
        partial(next_token_loss, network),
        derived["learning_rate"],
        epochs,
        optimizers=optimizers,
        warmup=0.05 if job.start else 0.0,
    )
    metrics["bits_per_byte"] = bits_per_byte()
    counts = Counter({"training tokens": tokens, "held-out bytes": held_out_bytes})
    return Result(metrics | timing, derived | schedule, counts, tuning.save_merged(job, network))


def width_for(size: int) -> int:
    """128 for 4 layers, 256 for 6, 640 for 12 and 1,856 for 24."""
    return 64 * max(round(size**1.5 / 4), 1)


def size_for(corpus_bytes: int) -> int:
    """The largest model that the corpus can train well, at about four bytes a token, and at least 4."""
    affordable = corpus_bytes / 4 / TOKENS_PER_PARAMETER
    return max(size for size in range(4, 65) if size == 4 or 13 * size * width_for(size) ** 2 <= affordable)


def vocabulary_for(corpus_bytes: int) -> int:
    """4,096 for 2 MB and 32,768 from about 60 MB: a token has to occur often to be learned."""
    return int(2 ** min(max(round(math.log2(3 * math.sqrt(corpus_bytes))), 9), 15))


def new_model(size: int, tokenizer: Any) -> Any:
    width = width_for(size)
    heads = max(width // 64, 2)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=size,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        max_position_embeddings=tokenizer.model_max_length,
        tie_word_embeddings=False,
        initializer_range=width**-0.5,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = Qwen3ForCausalLM(config)
    # Every block starts as the identity and the output as uniform, so no warm-up is needed.
    nn.init.normal_(model.get_input_embeddings().weight, std=1.0)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            nn.init.zeros_(weight)
    return model


def scratch_optimizers(network: Network, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices and AdamW for the rest. `rate` is Muon's, and scales the others."""
    model, scale = network.model, rate / MUON_RATE
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    groups = [
        {"params": [model.get_input_embeddings().weight], "lr": 0.15 * scale},
        {"params": [model.lm_head.weight], "lr": 0.008 * scale * (128 / network.width) ** 0.5},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "lr": 0.008 * scale},
    ]
    return [Muon(matrices, rate, network.dtype), adamw(groups, rate)]
