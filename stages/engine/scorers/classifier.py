"""Scoring with a Hugging Face classifier or reward model that trueup did not train."""

import itertools
from pathlib import Path
from typing import Any

import torch

from trueup.configs.errors import UserError
from trueup.data.chat.renderer import escape_names, names_pattern
from trueup.data.chat.template_patches import accept_plain_chats
from trueup.data.types import Conversation

BATCH_SIZE = 16
DEFAULT_MAX_POSITIONS = 512  # For a model whose config does not give its context length.


class Classifier:
    """A sequence classification model, run through its own tokenizer and its stock forward.

    The score is its one logit or, with two classes, the log-odds of the second class.
    """

    def __init__(self, model: Any, tokenizer: Any, folder: Path) -> None:
        if model.config.num_labels > 2:
            raise UserError(
                f"{folder} has {model.config.num_labels} classes, and trueup cannot tell which is good. "
                "Wrap it in a function and name that as file.py:function."
            )
        self._model = model
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        self._special_token_pattern = names_pattern(token.content for token in added_tokens if token.special)
        if tokenizer.chat_template:
            accept_plain_chats(tokenizer)
        tokenizer.truncation_side = "left"  # The answer is at the end, and it matters most.
        max_positions = getattr(model.config, "max_position_embeddings", DEFAULT_MAX_POSITIONS)
        self._max_length = min(tokenizer.model_max_length, max_positions)

    @torch.no_grad()
    def __call__(self, conversations: list[Conversation]) -> list[float]:
        """The score of each conversation."""
        encoded = self._tokenize(conversations)
        # A decoder finds its last token by the config's padding token, so the tokenizer must use the same.
        pad_token_id = self._tokenizer.pad_token_id
        can_pad = pad_token_id is not None and pad_token_id == self._model.config.pad_token_id
        batch_size = BATCH_SIZE if can_pad else 1
        # Batches of similar lengths need little padding.
        by_length = sorted(range(len(conversations)), key=lambda index: len(encoded["input_ids"][index]))
        scores = torch.empty(len(conversations))
        for indices in itertools.batched(by_length, batch_size, strict=False):
            rows = {name: [column[index] for index in indices] for name, column in encoded.items()}
            batch = self._tokenizer.pad(rows, padding=can_pad, padding_side="right", return_tensors="pt")
            logits = self._model(**batch.to(self._model.device)).logits.cpu()
            scores[list(indices)] = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return scores.tolist()

    def _tokenize(self, conversations: list[Conversation]) -> Any:
        """Use the model's chat template if it has one, and otherwise put each message on its own line."""
        has_template = bool(self._tokenizer.chat_template)
        if has_template:
            # Special tokens are escaped, or a policy could end its turn and write the user's praise.
            escaped = escape_names(conversations, self._special_token_pattern, " ")
            texts = self._tokenizer.apply_chat_template(escaped, tokenize=False)
        else:
            texts = ["\n".join(turn["content"] for turn in conversation) for conversation in conversations]
        return self._tokenizer(
            texts,
            truncation=True,
            max_length=self._max_length,
            add_special_tokens=not has_template,
            split_special_tokens=not has_template,
        )
