"""The scorers that are models: our reward models, other classifiers, and a chat model as a judge."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from trueup.configs.errors import UserError
from trueup.configs.schema import Precision
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.template import escape_names, names_pattern
from trueup.data.chat.template_patches import accept_plain_chats
from trueup.data.types import Conversation, Example, Tokens
from trueup.stages.engine.modeling.forward import hidden_states, infer, last_tokens, token_logprobs
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.loading import as_network, load_policy, load_pretrained
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.scorers.llm_judge import LETTERS, Ask, Duel


def load_scorer(folder: Path, device: torch.device, precision: Precision) -> RewardModel | Classifier:
    model, tokenizer = load_pretrained(AutoModelForSequenceClassification, folder)
    # Only of our own reward models is it known at which token they were trained to be read.
    if hasattr(model.config, "reward_offset"):
        return RewardModel(inference_copy(as_network(model, tokenizer, device, precision, folder)))
    return Classifier(model.to(device).eval(), tokenizer, folder)


def ask_model(folder: Path, device: torch.device, precision: Precision) -> Ask:
    """A chat model's choice, read from how likely it finds each letter as the start of its reply."""
    network = load_policy(folder, device, precision)
    codec = network.codec
    if not codec.is_chat:
        raise UserError(f"{folder} has no chat template, so it cannot judge. Name a model that chats.")
    letters = [codec.tokenizer(letter, add_special_tokens=False)["input_ids"][-1] for letter in LETTERS]

    def fitted(duel: Duel) -> Tokens:
        most = 16 * network.max_positions
        while len(ids := codec.encode_prompt(duel.request(most))) >= network.max_positions:
            if not (most := most * 3 // 4):
                raise UserError(f"The context of {folder} is too short for a judge's question. Name another.")
        return ids

    def ask(duels: list[Duel]) -> list[float]:
        sequences = [np.append(ids, np.int32(letter)) for ids in map(fitted, duels) for letter in letters]
        logprobs = torch.cat(infer(network, token_logprobs, sequences, last_tokens(sequences)))
        return logprobs.view(-1, 2).softmax(1)[:, 0].tolist()

    return ask


def head_scores(network: Network, sequences: Sequence[Tokens], wanted: Sequence[Indices]) -> Tensor:
    """(positions,) outputs of a reward model's head, before calibration."""
    return head_of(network.model)(hidden_states(network, sequences, wanted))[:, 0]


class RewardModel:
    """A decoder with a scalar head, read at the token that ends the last turn."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def offset(self) -> float:
        return float(getattr(self.network.model.config, "reward_offset", 0.0))

    def __call__(self, conversations: list[Conversation]) -> list[float]:
        codec, context = self.network.codec, self.network.max_positions
        examples = (Example(turns[:-1], (turns[-1]["content"],)) for turns in conversations)
        return self.score_ids([codec.encode(e, context, cut=False)[0].ids[-context:] for e in examples])

    def score_ids(self, sequences: Sequence[Tokens]) -> list[float]:
        return [
            float(s) - self.offset
            for s in infer(self.network, head_scores, sequences, last_tokens(sequences))
        ]

    @torch.no_grad()
    def read(self, sequences: Sequence[Tokens], starts: Sequence[int]) -> tuple[list[float], list[Tensor]]:
        """Scores, with the (tokens, width) hidden states from each start on, which a critic can use."""
        wanted = [np.arange(start, len(ids)) for ids, start in zip(sequences, starts, strict=True)]
        states = infer(self.network, hidden_states, sequences, wanted)
        last = torch.stack([rows[-1] for rows in states]).to(self.network.device)
        return (head_of(self.network.model)(last)[:, 0] - self.offset).tolist(), states

    def reads_ids_of(self, codec: ChatCodec, max_length: int) -> bool:
        """Whether a policy's ids mean the same here. Equal vocabulary sizes would prove nothing."""
        own = self.network.codec
        probe = [{"role": "user", "content": "Hello, 세계"}]
        return (
            codec.tokenizer.get_vocab().items() <= own.tokenizer.get_vocab().items()
            and codec.end_of_turn == own.end_of_turn
            and np.array_equal(codec.encode_prompt(probe), own.encode_prompt(probe))
            and max_length <= self.network.max_positions
        )


class Classifier:
    """Any other Hugging Face classifier, which reads text through its own tokenizer.

    The score is its one logit or, with two classes, the log-odds of the second.
    """

    def __init__(self, model: Any, tokenizer: Any, folder: Path) -> None:
        if model.config.num_labels > 2:
            raise UserError(
                f"{folder} has {model.config.num_labels} classes, and trueup cannot tell which is good. "
                "Wrap it in a function and name that as file.py:function."
            )
        self._model, self._tokenizer = model, tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._special_names = names_pattern(token.content for token in added if token.special)
        if tokenizer.chat_template:
            accept_plain_chats(tokenizer)
        tokenizer.truncation_side = "left"  # the answer matters most
        self._max_length = min(
            tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512)
        )

    @torch.no_grad()
    def __call__(self, conversations: list[Conversation]) -> list[float]:
        tokenizer = self._tokenizer
        if templated := bool(tokenizer.chat_template):
            # Escaped, or a policy could end its turn and write the user's praise.
            escaped = escape_names(conversations, self._special_names, " ")
            texts = tokenizer.apply_chat_template(escaped, tokenize=False)
        else:
            texts = ["\n".join(turn["content"] for turn in turns) for turns in conversations]
        plain = {"add_special_tokens": not templated, "split_special_tokens": not templated}
        ids = tokenizer(texts, truncation=True, max_length=self._max_length, **plain)
        order = sorted(range(len(texts)), key=lambda index: len(ids["input_ids"][index]))
        can_pad = (
            tokenizer.pad_token_id is not None and tokenizer.pad_token_id == self._model.config.pad_token_id
        )
        size = 16 if can_pad else 1
        scores = torch.empty(len(texts))
        for part in (order[start : start + size] for start in range(0, len(order), size)):
            rows = {name: [values[index] for index in part] for name, values in ids.items()}
            batch = tokenizer.pad(rows, padding=can_pad, padding_side="right", return_tensors="pt")
            logits = self._model(**batch.to(self._model.device)).logits.cpu()
            scores[part] = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return scores.tolist()
