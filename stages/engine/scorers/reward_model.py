"""Scoring with a reward model that trueup trained."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trueup.data.chat.codec import ChatCodec, Encoded
from trueup.data.types import Conversation, Example, Tokens
from trueup.stages.engine.modeling.forward import hidden_states, infer, last_tokens
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.modeling.packing import Indices


def head_scores(network: Network, sequences: Sequence[Tokens], positions: Sequence[Indices]) -> Tensor:
    """(positions,) outputs of a scalar head at each sequence's given positions, without the offset."""
    return head_of(network.model)(hidden_states(network, sequences, positions))[:, 0]


class RewardModel:
    """A decoder with a scalar head. The score is the head's output at the token that ends the last turn."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def offset(self) -> float:
        """The constant that is subtracted from every score. The reward stage calibrates it after training."""
        return float(getattr(self.network.model.config, "reward_offset", 0.0))

    def __call__(self, conversations: list[Conversation]) -> list[float]:
        """The score of each conversation's last message."""
        return self.score_ids([encode_for_scoring(self.network, turns).ids for turns in conversations])

    def score_ids(self, sequences: Sequence[Tokens]) -> list[float]:
        """The score at the last token of each sequence."""
        raw_scores = infer(self.network, head_scores, sequences, last_tokens(sequences))
        return [float(score) - self.offset for score in raw_scores]

    @torch.no_grad()
    def read(self, sequences: Sequence[Tokens], starts: Sequence[int]) -> tuple[list[float], list[Tensor]]:
        """Each sequence's score, and its (tokens, hidden size) hidden states from its `starts` entry on.

        PPO's critic takes those states as features, so one forward serves both.
        """
        positions = [
            np.arange(start, len(token_ids)) for token_ids, start in zip(sequences, starts, strict=True)
        ]
        states = infer(self.network, hidden_states, sequences, positions)
        last_states = torch.stack([sequence_states[-1] for sequence_states in states])
        raw_scores = head_of(self.network.model)(last_states.to(self.network.device))[:, 0]
        return (raw_scores - self.offset).tolist(), states

    def accepts_token_ids_of(self, policy_codec: ChatCodec, max_length: int) -> bool:
        """Whether a policy's token ids, up to `max_length` of them, can be scored without re-tokenising.

        Equal vocabulary sizes would prove nothing, so the tokens and the chat templates are compared.
        """
        codec = self.network.codec
        probe = [{"role": "user", "content": "Hello, 세계"}]
        return (
            policy_codec.tokenizer.get_vocab().items() <= codec.tokenizer.get_vocab().items()
            and policy_codec.end_of_turn == codec.end_of_turn
            and np.array_equal(policy_codec.encode_prompt(probe), codec.encode_prompt(probe))
            and max_length <= self.network.max_positions
        )


def encode_for_scoring(network: Network, conversation: Conversation) -> Encoded:
    """A conversation that is too long loses its start, because the score is read at its end."""
    max_length = network.max_positions
    example = Example(conversation[:-1], (conversation[-1]["content"],))
    (encoded,) = network.codec.encode(example, max_length, cut=False)
    return Encoded(encoded.ids[-max_length:], encoded.answer_mask[-max_length:])
