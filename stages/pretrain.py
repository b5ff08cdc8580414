"""Pretraining: a new tokenizer and model, or more text for a given model."""

import math
from collections import Counter
from typing import Any

from trueup.configs.schema import GPT2_SIZES, Recipe
from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.corpus.token_windows import corpus_tokenizer, corpus_windows
from trueup.data.types import nothing_usable
from trueup.stages.engine.job import OUTLINE, Job, Result
from trueup.stages.engine.modeling import architectures
from trueup.stages.engine.modeling.loading import as_network, load_policy, save_config_and_tokenizer
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH
from trueup.stages.engine.runtime.device import pick_dtype
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.causal_lm import Text, Texts, next_token_loss, total_nats
from trueup.stages.engine.training.optim import MUON_LR, scratch_optimizers

# Up to four passes over a small corpus are nearly as good as new text (Muennighoff et al., 2023).
MAX_EPOCHS = 4
GPT2_VOCABULARY, GPT2_CONTEXT = 50_257, 1024


def run(job: Job) -> Result:
    config, device = job.recipe.pretrain, job.accelerator.device
    corpus = open_corpus(job.recipe)

    derived: dict[str, Any]
    if job.start:
        network = load_policy(job.start, device, job.recipe.precision)
        derived = supervised.make_trainable(job, network)
        optimizers = []
    else:
        shape, tokenizer = new_outline(job.recipe, corpus)
        network = as_network(architectures.new_model(shape), tokenizer, device, job.recipe.precision)
        if job.accelerator.is_main_process:
            save_config_and_tokenizer(network, job.folder.with_name(OUTLINE))
        # Long sequences with logits for every token make bf16 pay at half the usual width.
        network.dtype = pick_dtype(job.recipe.precision, device, 2 * network.hidden_size)
        rate = config.learning_rate or MUON_LR
        derived = {"architecture": config.architecture or "modern", "size": shape.num_hidden_layers}
        derived |= {"vocab_size": len(tokenizer), "lora": False, "learning_rate": rate}
        derived["optimizer"] = "AdamW" if job.sharded else "Muon"
        optimizers = scratch_optimizers(network.model, rate, network.dtype, sharded=job.sharded)

    derived["max_length"] = length = window_length(job.recipe, network.max_positions, network.hidden_size)
    train, unseen = corpus_windows(corpus, network.codec.tokenizer, length)
    held_out, held_out_bytes, tokens = [Text(ids) for ids in unseen], corpus.held_out_bytes, train.targets
    if not tokens:
        raise nothing_usable(job.data, corpus.stats.dropped, "Raise the weight of a source.")

    def bits_per_byte() -> float | None:
        return total_nats(job, network, held_out) / math.log(2) / held_out_bytes if held_out else None

    metrics = {"bits_per_byte_before": job.checkpoints.once("before", bits_per_byte)} if job.start else {}
    timing, schedule = supervised.supervise(
        job,
        network,
        Texts(train),
        next_token_loss,
        derived["learning_rate"],
        default_epochs(job.recipe, network.parameter_count, tokens),
        optimizers=optimizers,
        warmup=0.0 if derived.get("architecture") == "modern" and not job.sharded else 0.05,
    )
    metrics["bits_per_byte"] = bits_per_byte()
    counts = corpus.stats.dropped + Counter({"training tokens": tokens, "held-out bytes": held_out_bytes})
    return Result(metrics | timing, derived | schedule, counts, supervised.save_merged(job, network))


def new_outline(recipe: Recipe, corpus: Corpus) -> tuple[Any, Any]:
    """A new model's config and tokenizer."""
    config = recipe.pretrain
    vocabulary, context = architectures.vocabulary_for(corpus.size), DEFAULT_MAX_LENGTH
    if config.architecture in GPT2_SIZES:
        vocabulary, context = GPT2_VOCABULARY, GPT2_CONTEXT
    tokenizer = corpus_tokenizer(
        corpus, config.vocab_size or vocabulary, max(config.max_length or 0, context)
    )
    size = config.size or architectures.size_for(corpus.size)
    return architectures.new_config(size, tokenizer, config.architecture), tokenizer


def window_length(recipe: Recipe, context: int, width: int) -> int:
    return supervised.max_length(recipe, "pretrain", context, min(2 * width, DEFAULT_MAX_LENGTH))


def default_epochs(recipe: Recipe, parameters: int, tokens: int) -> int:
    wanted = architectures.TOKENS_PER_PARAMETER * parameters
    return 1 if recipe.model else min(max(wanted // tokens, 1), MAX_EPOCHS)
