"""Pretraining: next-token prediction on raw text, for a new tokenizer and model or for a given model."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from trueup.configs.schema import Recipe
from trueup.configs.stage_configs import GPT2_SIZES, PretrainConfig
from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.corpus.token_windows import corpus_tokenizer, corpus_windows
from trueup.data.types import nothing_usable
from trueup.stages.engine.job import OUTLINE, Job, Result
from trueup.stages.engine.modeling import architectures
from trueup.stages.engine.modeling.loading import as_network, load_policy, save_config_and_tokenizer
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.runtime.device import pick_dtype
from trueup.stages.engine.statistics import bits_per_byte
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.batches import plan_batches
from trueup.stages.engine.training.causal_lm import Text, Texts, next_token_loss, total_nats
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import (
    MUON_LR,
    WARMUP_SHARE,
    adamw,
    scratch_optimizers,
    trapezoidal_schedule,
)

# Up to four passes over a small corpus are nearly as good as new text (Muennighoff et al., 2023).
MAX_EPOCHS = 4
GPT2_VOCABULARY = 50_257
GPT2_CONTEXT = 1024


def run(job: Job[PretrainConfig]) -> Result:
    corpus = open_corpus(job.recipe)
    optimizers: list[Optimizer]
    if job.start:
        network = load_policy(job.start, job.accelerator.device, job.recipe.precision)
        derived = supervised.make_trainable(job, network)
        optimizers = [adamw(network.model.parameters(), derived["learning_rate"])]
    else:
        network, derived = new_network(job, corpus)
        if job.accelerator.is_main_process:
            save_config_and_tokenizer(network, job.folder.with_name(OUTLINE))
        optimizers = scratch_optimizers(
            network.model, derived["learning_rate"], network.dtype, sharded=job.sharded
        )

    derived["max_length"] = window_length(job.recipe, network.max_positions, network.hidden_size)
    train, held_out_windows = corpus_windows(corpus, network.codec.tokenizer, derived["max_length"])
    held_out = [Text(ids) for ids in held_out_windows]
    held_out_bytes = corpus.held_out_bytes
    training_tokens = train.targets
    if not training_tokens:
        raise nothing_usable(job.data, corpus.stats.dropped, "Raise the weight of a source.")

    def held_out_bits_per_byte() -> float | None:
        return bits_per_byte(total_nats(job, network, held_out), held_out_bytes) if held_out else None

    metrics = {}
    if job.start:
        metrics["bits_per_byte_before"] = job.checkpoints.once("before", held_out_bits_per_byte)

    epochs = default_epochs(job.recipe, network.parameter_count, training_tokens)
    batches, length = plan_batches(job, Texts(train), epochs)
    # The modern architecture starts with its output layers at zero, and with Muon it needs no warm-up.
    warmup = 0.0 if derived.get("architecture") == "modern" and not job.sharded else WARMUP_SHARE
    lr_schedule = partial(trapezoidal_schedule, steps=length.steps, warmup=warmup)
    trainer = Trainer(job, network, optimizers, length.steps, lr_schedule=lr_schedule)
    trainer.fit(batches, next_token_loss)

    metrics["bits_per_byte"] = held_out_bits_per_byte()
    counts = corpus.stats.dropped + Counter(
        {"training tokens": training_tokens, "held-out bytes": held_out_bytes}
    )
    parameters = supervised.save_merged(job, network)
    return Result(metrics | trainer.metrics, derived | length.derived, counts, parameters)


def new_network(job: Job[PretrainConfig], corpus: Corpus) -> tuple[Network, dict[str, Any]]:
    """A randomly initialised model with a new tokenizer, and the values chosen for the stage's keys."""
    device = job.accelerator.device
    precision = job.recipe.precision
    model_config, tokenizer = new_outline(job.recipe, corpus)
    network = as_network(architectures.new_model(model_config), tokenizer, device, precision)
    # With long sequences and logits for every token, bf16 pays at half the usual hidden size.
    network = replace(network, dtype=pick_dtype(precision, device, 2 * network.hidden_size))
    return network, {
        "architecture": job.config.architecture,
        "size": model_config.num_hidden_layers,
        "vocab_size": len(tokenizer),
        "lora": False,
        "learning_rate": job.config.learning_rate or MUON_LR,
        "optimizer": "AdamW" if job.sharded else "Muon",
    }


def new_outline(recipe: Recipe, corpus: Corpus) -> tuple[Any, Any]:
    """A new model's transformers config and its tokenizer, both sized for the corpus."""
    config = recipe.pretrain
    if config.architecture in GPT2_SIZES:
        default_vocab_size = GPT2_VOCABULARY
        default_positions = GPT2_CONTEXT
    else:
        default_vocab_size = architectures.vocabulary_for(corpus.size)
        default_positions = DEFAULT_MAX_LENGTH
    max_positions = max(config.max_length or 0, default_positions)
    tokenizer = corpus_tokenizer(corpus, config.vocab_size or default_vocab_size, max_positions)
    layers = config.size or architectures.size_for(corpus.size)
    return architectures.new_config(layers, tokenizer, config.architecture), tokenizer


def window_length(recipe: Recipe, max_positions: int, hidden_size: int) -> int:
    """The tokens in one training sequence. By default that is twice the hidden size."""
    return supervised.max_length(recipe, "pretrain", max_positions, min(2 * hidden_size, DEFAULT_MAX_LENGTH))


def default_epochs(recipe: Recipe, parameter_count: int, corpus_tokens: int) -> int:
    """One epoch for a given model. A new one repeats a small corpus, to get enough tokens for its size."""
    if recipe.model:
        return 1
    target_tokens = architectures.TOKENS_PER_PARAMETER * parameter_count
    return min(max(target_tokens // corpus_tokens, 1), MAX_EPOCHS)
