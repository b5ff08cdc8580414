"""An LLM judge that runs in this process: `chat:MODEL`."""

from pathlib import Path

import numpy as np
import torch

from trueup.configs.errors import UserError
from trueup.configs.schema import Precision
from trueup.data.types import Tokens
from trueup.stages.engine.modeling.forward import infer, last_tokens, token_logprobs
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.scorers.llm_judge import ANSWER_LETTERS, Comparison

# Text rarely has more characters per token, so a first cut at this rate loses nothing that would fit.
MAX_CHARACTERS_PER_TOKEN = 16


class LocalJudge:
    """Reads a chat model's preference from the probabilities of "A" and "B" as its reply's first token."""

    def __init__(self, folder: Path, device: torch.device, precision: Precision) -> None:
        self._folder = folder
        self._network = load_policy(folder, device, precision)
        codec = self._network.codec
        if not codec.is_chat:
            raise UserError(f"{folder} has no chat template, so it cannot judge. Name a chat model.")
        self._letter_ids = [
            codec.tokenizer(letter, add_special_tokens=False)["input_ids"][-1] for letter in ANSWER_LETTERS
        ]

    def __call__(self, comparisons: list[Comparison]) -> list[float]:
        """For each comparison, the probability that the model prefers the first answer."""
        sequences = []
        for comparison in comparisons:
            prompt_ids = self._encode_to_fit(comparison)
            sequences += [np.append(prompt_ids, np.int32(letter_id)) for letter_id in self._letter_ids]
        logprobs = torch.cat(infer(self._network, token_logprobs, sequences, last_tokens(sequences)))
        letter_probabilities = logprobs.view(-1, len(ANSWER_LETTERS)).softmax(1)
        return letter_probabilities[:, 0].tolist()

    def _encode_to_fit(self, comparison: Comparison) -> Tokens:
        """The judge's prompt, with its texts shortened until it leaves room for the letter."""
        max_positions = self._network.max_positions
        max_characters = MAX_CHARACTERS_PER_TOKEN * max_positions
        while max_characters:
            prompt_ids = self._network.codec.encode_prompt(comparison.messages(max_characters))
            if len(prompt_ids) < max_positions:
                return prompt_ids
            max_characters = max_characters * 3 // 4
        raise UserError(
            f"The context of {self._folder} is too short for a judge's question. "
            "Name a model with a longer context."
        )
