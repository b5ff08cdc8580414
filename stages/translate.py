"""The Transformer of 2017: an encoder-decoder that learns to translate (Vaswani et al.)."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import processors
from torch import Tensor
from transformers import GenerationConfig, MarianConfig, MarianMTModel

from trueup.configs.schema import Recipe
from trueup.data.formats.labelled import LabelledText, read_labelled_texts, split_hash_of_text
from trueup.data.io.records import ReadStats
from trueup.data.splits import split_train_held_out
from trueup.data.tokenizer import train_tokenizer
from trueup.data.types import Tokens, nothing_usable
from trueup.stages.engine.generation.translation import sentence_ids, translate
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.text import translation_scores
from trueup.stages.engine.modeling.architectures import vocabulary_for
from trueup.stages.engine.modeling.forward import next_logprobs, padded
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.loading import as_translator, save_plain
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.loop import Batch, fit
from trueup.stages.engine.training.optim import scratch_optimizers

RATE = 0.01  # Muon's, at the end of the warm-up
MAX_HELD_OUT, SAMPLES = 1000, 3
TOKENIZER_PAIRS = 200_000
POOL_BATCHES = 50  # that are sorted by length together, so that little of a batch is padding


@dataclass(frozen=True, slots=True)
class Sentence:
    source: Tokens
    target: Tokens

    @property
    def sequences(self) -> list[Tokens]:
        return [self.source, self.target]

    @property
    def terms(self) -> int:
        return len(self.target)


def run(job: Job) -> Result:
    config, stats = job.recipe.translate, ReadStats()
    taught, unseen = split_train_held_out(
        read_labelled_texts(job.data, stats, labelled=False), job.recipe.held_out, split_hash_of_text
    )
    tokenizer = new_tokenizer(job.recipe, taught)
    train = encode(taught, tokenizer, config.max_length)
    unseen = [case for case in unseen[:MAX_HELD_OUT] if encode([case], tokenizer, config.max_length)]
    counts = stats.dropped + Counter({"dropped: longer than max_length": len(taught) - len(train)})
    if not train:
        raise nothing_usable(job.data, counts, "Add pairs, raise translate.max_length or lower held_out.")
    counts.update({"training pairs": len(train), "held-out pairs": len(unseen)})

    model = new_model(job.recipe, tokenizer)
    network = as_translator(model, tokenizer, job.accelerator.device, job.recipe.precision)
    rate, (_, length) = config.learning_rate or RATE, supervised.schedule(job, train, config.epochs)
    model.train()  # the one stage with dropout: it passes over little data many times
    timing = fit(
        job,
        network,
        partial(batches, job, train),
        partial(smoothed_loss, smoothing=config.label_smoothing),
        scratch_optimizers(model, rate, network.dtype, sharded=job.sharded),
        length["steps"],
        rates=partial(inverse_root, warmup=config.warmup),
    )
    model.eval()

    metrics: dict[str, Any] = {"bleu": None, "chrf": None}
    if unseen:
        sources, references = [case.texts[0] for case in unseen], [case.label for case in unseen]
        written = map_across_ranks(job.accelerator, partial(translate, inference_copy(network)), sources)
        shown = list(zip(sources, references, written, strict=True))[:SAMPLES]
        metrics = translation_scores(written, references)
        metrics["samples"] = [
            dict(zip(("source", "reference", "translation"), s, strict=True)) for s in shown
        ]
    if job.accelerator.is_main_process:
        save_plain(model, tokenizer, job.folder)
    derived = length | {"learning_rate": rate, "vocab_size": len(tokenizer)}
    return Result(metrics | timing, derived, counts, network.parameter_count)


def smoothed_loss(network: Network, sentences: list[Sentence], smoothing: float) -> dict[str, Tensor]:
    """Cross-entropy against targets that give `smoothing` of their weight to all tokens alike."""
    model, start = network.model, [network.model.config.decoder_start_token_id]
    source, source_mask = padded([own.source for own in sentences], network.device, "right")
    shifted, mask = padded([np.r_[start, own.target[:-1]] for own in sentences], network.device, "right")
    with network.autocast():
        output = model.base_model(source, source_mask, shifted, use_cache=False)
    hidden = output.last_hidden_state[mask.bool()].float()
    targets = np.concatenate([own.target for own in sentences])
    # The mean log-probability is the target's plus a difference of logits, so no logits need be kept.
    weight = model.get_output_embeddings().weight
    rows = weight.index_select(0, torch.as_tensor(targets, device=network.device))
    gaps = (hidden * (weight.mean(0) - rows)).sum()
    return {"loss": -next_logprobs(network, hidden, targets).sum() - smoothing * gaps}


def inverse_root(step: int, warmup: int) -> float:
    return min((step + 1) / warmup, math.sqrt(warmup / (step + 1)))


def batches(job: Job, sentences: list[Sentence], start: int) -> Iterator[Batch[Sentence]]:
    size, rng = job.recipe.translate.batch_size, random.Random(job.recipe.seed)

    def epoch() -> list[list[Sentence]]:
        order, found = rng.sample(sentences, len(sentences)), []
        for first in range(0, len(order), POOL_BATCHES * size):
            pool = sorted(
                order[first : first + POOL_BATCHES * size], key=lambda s: max(map(len, s.sequences))
            )
            found += [pool[place : place + size] for place in range(0, len(pool), size)]
        return rng.sample(found, len(found))

    endless = itertools.chain.from_iterable(iter(epoch, None))
    for step, own in enumerate(itertools.islice(endless, start, None), start):
        # By the step's number, so that a resumed run drops out the same units.
        torch.manual_seed(
            random.Random(f"{job.recipe.seed} {step} {job.accelerator.process_index}").getrandbits(32)
        )
        yield Batch(own)


def encode(cases: list[LabelledText], tokenizer: Any, max_length: int) -> list[Sentence]:
    """Those that fit. Half a translation would teach the model to leave things out."""
    sides = (sentence_ids(tokenizer, own) for own in ([c.texts[0] for c in cases], [c.label for c in cases]))
    return [Sentence(*pair) for pair in zip(*sides, strict=True) if max(map(len, pair)) <= max_length]


def new_tokenizer(recipe: Recipe, cases: list[LabelledText]) -> Any:
    """One vocabulary for both languages."""
    texts = [
        text for case in cases[:: len(cases) // TOKENIZER_PAIRS + 1] for text in (*case.texts, case.label)
    ]
    size = recipe.translate.vocab_size or vocabulary_for(sum(len(text.encode()) for text in texts) + 1)
    tokenizer = train_tokenizer(texts, size, recipe.translate.max_length)
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"$A {end[0]}", special_tokens=[end]
    )
    return tokenizer


def new_model(recipe: Recipe, tokenizer: Any) -> Any:
    config = recipe.translate
    shape = {"layers": config.size, "attention_heads": config.width // 64, "ffn_dim": 4 * config.width}
    tokens = {"eos_token_id": tokenizer.eos_token_id, "forced_eos_token_id": tokenizer.eos_token_id}
    tokens |= {"pad_token_id": tokenizer.pad_token_id, "decoder_start_token_id": tokenizer.pad_token_id}
    model = MarianMTModel(
        MarianConfig(
            vocab_size=len(tokenizer),
            d_model=config.width,
            max_position_embeddings=config.max_length,
            activation_function="relu",
            scale_embedding=True,
            dropout=config.dropout,
            **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()},
            **tokens,
        )
    )
    # Once scaled, a token then weighs as much as its position.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=config.width**-0.5)
    model.generation_config = GenerationConfig(
        num_beams=config.beams, max_length=config.max_length, early_stopping=config.beams > 1, **tokens
    )
    return model
