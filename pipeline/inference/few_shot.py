"""Zero-shot and few-shot prompting as in GPT-2: the prompt is a text that the answer would continue."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.formats.labelled import LabelledText
lazy from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
lazy from trueup.stages.engine.metrics.likelihood import document_start_ids, encode_plain
lazy from trueup.stages.engine.modeling.network import Network

SHOTS = 8  # This is the default number of examples in a prompt.


@dataclass(frozen=True, kw_only=True)
class PromptTemplate:
    """How a base model is prompted for one task, and how its answer is sampled."""

    examples: str = ""  # These solved examples begin every prompt.
    prefix: str = ""
    cue: str  # This follows the input text, and the answer follows it.
    max_new_tokens: int
    top_k: int = 1
    max_sentences: int | None = None
    may_truncate_input: bool = False

    def prompt(self, text: str) -> str:
        return self.examples + self.prefix + text + self.cue


# These follow Radford et al. (2019), who sample summaries from the top two tokens because greedy ones repeat.
# The start of an article can stand for the whole article, but half a question cannot stand for the question.
_TEMPLATES = {
    "summary": PromptTemplate(
        cue="\nTL;DR:", max_new_tokens=100, top_k=2, max_sentences=3, may_truncate_input=True
    ),
    "translation": PromptTemplate(cue=" =", max_new_tokens=128),
    "answer": PromptTemplate(prefix="Q: ", cue="\nA:", max_new_tokens=32),
}


def few_shot_template(task: str, candidates: Sequence[LabelledText], shots: int = SHOTS) -> PromptTemplate:
    """Return a task's template with up to `shots` examples. The draw from `candidates` has a fixed seed."""
    zero_shot = _TEMPLATES[task]
    examples = random.Random(0).sample(candidates, min(shots, len(candidates)))
    lines = [f"{zero_shot.prompt(example.texts[0])} {example.label}\n" for example in examples]
    return replace(zero_shot, examples="".join(lines))


def complete_prompts(sampler: Sampler, template: PromptTemplate, texts: Sequence[str]) -> list[str]:
    """Return the first line that the model writes after the prompt for each text."""
    network = sampler.network
    max_new_tokens = min(template.max_new_tokens, network.max_positions // 2)
    temperature = 1.0 if template.top_k > 1 else 0.0
    prompts = _encode_prompts(network, template, texts, max_new_tokens)
    completions = []
    for token_ids, text in zip(prompts, texts, strict=True):
        prompt = np.array(token_ids, np.int32)
        request = Request(prompt, max_new_tokens, temperature, seed=text, top_k=template.top_k)
        completions.append(sampler.submit(request))

    def decode(completion: Completion) -> str:
        return network.codec.decode_text(completion.tokens).lstrip()

    while running := [completion for completion in completions if not completion.done]:
        sampler.step()
        for completion in running:
            completion.cancelled = bool(completion.tokens) and "\n" in decode(completion)
    sampler.reset()

    lines = [decode(completion).partition("\n")[0].strip() for completion in completions]
    if template.max_sentences:
        return [_first_sentences(line, template.max_sentences) for line in lines]
    return lines


def _encode_prompts(
    network: Network, template: PromptTemplate, texts: Sequence[str], max_new_tokens: int
) -> list[list[int]]:
    """Tokenise each text's prompt, so that it leaves room in the context for `max_new_tokens`."""
    start_ids = document_start_ids(network)
    max_length = network.max_positions - max_new_tokens - len(start_ids)
    # Each prompt is tokenised whole, because a token may span the end of the text and the start of the cue.
    prompts = encode_plain(network, [template.prompt(text) for text in texts])
    example_ids, cue_ids = encode_plain(network, [template.examples, template.cue])
    may_truncate = template.may_truncate_input and len(example_ids) <= max_length // 2
    if max(map(len, prompts)) > max_length and not may_truncate:
        advice = "Lower --shots, or shorten it" if template.examples else "Shorten it"
        raise UserError(
            f"A text does not fit the model's context of {network.max_positions:,} tokens. {advice}."
        )

    def truncate(token_ids: list[int]) -> list[int]:
        if len(token_ids) <= max_length:
            return token_ids
        return token_ids[: max_length - len(cue_ids)] + cue_ids

    return [start_ids + truncate(token_ids) for token_ids in prompts]


def _first_sentences(text: str, count: int) -> str:
    return " ".join(re.split(r"(?<=[.!?])\s+", text)[:count])
