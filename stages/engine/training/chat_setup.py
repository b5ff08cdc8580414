"""Getting a model ready to learn chats: its template, its thinking mode, and its untrained tokens."""

import heapq
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.reasoning import teaches_reasoning
from trueup.data.chat.template_patches import think_by_default
from trueup.data.tokenizer import add_chat_template, markup_tokens
from trueup.data.types import Example, Tokens
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.forward import infer, last_tokens, token_logprobs
from trueup.stages.engine.modeling.loading import fit_embeddings
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.console import say

PROBED_CHATS = 8
# The mean probability of the end-of-turn token after finished answers, below which it counts as untrained.
TRAINED_END_PROBABILITY = 0.01
# How much likelier another end-of-sequence token must be, for the end of a turn to start out as a copy of it.
COPY_RATIO = 10.0
# An embedding is untrained if it lies this near the mean or another one, as a share of their usual spread.
UNTRAINED_DISTANCE = 0.1

# The names under which a checkpoint keeps what was decided here.
_THINKS, _NEW_TOKENS = "thinks by default", "new tokens"


def give_chat_template(network: Network) -> list[int]:
    """Give a model that has no chat template ChatML. Returns the turn tokens, if they are new to it."""
    if network.codec.is_chat:
        return []
    tokenizer = network.codec.tokenizer
    start, end = add_chat_template(tokenizer)
    fit_embeddings(network.model, tokenizer)
    # A base model already knows when a text is over, so the end of a turn starts out as that.
    _set_embedding(network, end, [tokenizer.eos_token_id])
    _rebuild_codec(network)
    return [start, end]


def think_if_taught(job: Job, network: Network, examples: Sequence[Example]) -> None:
    """A model that is taught to reason has to be prompted to, in training and afterwards."""
    if job.checkpoints.once(_THINKS, lambda: teaches_reasoning(examples)) and _switch_thinking_on(network):
        say("  The data has reasoning, so the template's thinking mode is now on by default.")


def find_new_tokens(job: Job, network: Network, chats: Sequence[Tokens], turn_tokens: list[int]) -> list[int]:
    """The added tokens in the chats whose embeddings have to be trained too, which adapters alone do not do.

    Those are the user's own, and the template's if the model does not end its turns. Untrained embeddings
    among them are initialised here. `turn_tokens` are the ones that `give_chat_template` returned.
    """
    codec = network.codec
    markup = markup_tokens(codec.tokenizer)
    used = np.zeros(len(codec.tokenizer), bool)
    for ids in chats:
        used[ids] = True
    added = [token for token in markup if used[token] and token != codec.tokenizer.bos_token_id]
    template = codec.tokenizer.get_chat_template()
    from_user = [token for token in added if token not in codec.turn_tokens and markup[token] not in template]
    if not turn_tokens and not _prepare_end_of_turn(network, chats):
        added = from_user
    _initialise_from_spelling(network, {token: markup[token] for token in from_user})
    # A checkpoint that does not name its tokens is from a release that trained only those of a new template.
    found = turn_tokens if job.checkpoints.last else list(dict.fromkeys([*turn_tokens, *sorted(added)]))
    return job.checkpoints.once(_NEW_TOKENS, lambda: found)


def restore_chat_setup(network: Network, stage: str, checkpoint: Path) -> list[int]:
    """Change a stage's starting model as the stage did. Returns the tokens whose embeddings it trained."""
    decided = json.loads((checkpoint / checksums.PROGRESS_FILE).read_bytes()).get("known", {})
    turn_tokens = give_chat_template(network) if stage == "sft" else []
    if decided.get(_THINKS):
        _switch_thinking_on(network)
    return list(decided.get(_NEW_TOKENS, turn_tokens))


def preferred_stop_token(network: Network, chats: Sequence[Tokens]) -> int | None:
    """The token with which the model would much rather end the chats than with its end-of-turn token."""
    return _preferred(_stop_probabilities(network, chats), network.codec.end_of_turn)


def _prepare_end_of_turn(network: Network, chats: Sequence[Tokens]) -> bool:
    """Returns whether the end-of-turn token is untrained, as in a base model that ships a chat template."""
    probabilities, end = _stop_probabilities(network, chats), network.codec.end_of_turn
    if (preferred := _preferred(probabilities, end)) is not None:
        _set_embedding(network, end, [preferred])
        return True
    return probabilities.get(end, 1.0) < TRAINED_END_PROBABILITY


def _preferred(probabilities: dict[int, float], end_of_turn: int) -> int | None:
    likeliest = max(probabilities, key=probabilities.__getitem__, default=None)
    is_preferred = (
        likeliest is not None and probabilities[likeliest] > COPY_RATIO * probabilities[end_of_turn]
    )
    return likeliest if is_preferred else None


def _stop_probabilities(network: Network, chats: Sequence[Tokens]) -> dict[int, float]:
    """For each stop token, its mean probability where some of the chats end. Empty if none of them does."""
    codec = network.codec
    ended = [ids for ids in chats if ids[-1] == codec.end_of_turn and len(ids) <= network.max_positions]
    if not (probed := heapq.nsmallest(PROBED_CHATS, ended, key=len)):
        return {}
    stops = sorted(codec.stop_tokens)
    sequences = [np.append(ids[:-1], np.int32(stop)) for ids in probed for stop in stops]
    logprobs = torch.cat(infer(network, token_logprobs, sequences, last_tokens(sequences)))
    return dict(zip(stops, logprobs.view(len(probed), -1).exp().mean(0).tolist(), strict=True))


@torch.no_grad()
def _set_embedding(network: Network, target: int, sources: list[int]) -> None:
    """Set a token's input and output embeddings to the mean of those of the source tokens."""
    for layer in (network.model.get_input_embeddings(), network.model.get_output_embeddings()):
        layer.weight[target] = layer.weight[sources].mean(0)


@torch.no_grad()
def _initialise_from_spelling(network: Network, names: dict[int, str]) -> None:
    """Start each of these tokens that is untrained at the mean embedding of the pieces that spell it.

    `resize_token_embeddings` puts all new tokens at one point, and a short run cannot tell them apart.
    """
    if not names:
        return
    tokenizer = network.codec.tokenizer
    embeddings = network.model.get_input_embeddings().weight
    from_mean = (embeddings - embeddings.mean(0)).norm(dim=1)
    from_others = torch.cdist(embeddings[list(names)], embeddings)
    nearest = from_others.topk(2, largest=False).values[:, 1]  # the first is the token itself
    untrained = torch.minimum(nearest, from_mean[list(names)]) < UNTRAINED_DISTANCE * from_mean.median()
    for token, name in itertools.compress(names.items(), untrained.tolist()):
        # In two parts, or the tokenizer would find the added token again.
        parts = tokenizer([name[:-1], name[-1]], add_special_tokens=False)["input_ids"]
        _set_embedding(network, token, parts[0] + parts[1])


def _switch_thinking_on(network: Network) -> bool:
    if switched := think_by_default(network.codec.tokenizer):
        _rebuild_codec(network)
    return switched


def _rebuild_codec(network: Network) -> None:
    network.codec = ChatCodec(network.codec.tokenizer, network.codec.eos_ids)
