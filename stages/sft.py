"""Supervised fine-tuning: learn the assistant's side of each chat, and to end the turn."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.template import Unrenderable
from trueup.data.formats.load import read_examples
from trueup.data.splits import split_train_held_out
from trueup.data.types import Example, Tokens, nothing_usable
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training import chat_setup, supervised
from trueup.stages.engine.training.causal_lm import Text, next_token_loss, total_nats

SMALL_FILE_CHATS = 5000
MAX_HELD_OUT_CHATS = 500


@dataclass(frozen=True, slots=True)
class Chat:
    """A chat's sequences. It has several if the template renders a turn otherwise once another follows."""

    texts: list[Text]

    @property
    def sequences(self) -> list[Tokens]:
        return [text.ids for text in self.texts]

    @property
    def terms(self) -> int:
        return sum(text.terms for text in self.texts)


def run(job: Job) -> Result:
    assert job.start
    examples, counts = read_examples(job.data, "sft")
    network = load_policy(job.start, job.accelerator.device, job.recipe.precision)
    turn_tokens = chat_setup.give_chat_template(network)
    chat_setup.think_if_taught(job, network, examples)
    length = supervised.max_length(job.recipe, job.stage, network.max_positions)
    taught, unseen = split_train_held_out(examples, job.recipe.held_out)
    train = encode_chats(taught, network.codec, length, counts)
    held_out = texts_of(encode_chats(unseen[:MAX_HELD_OUT_CHATS], network.codec, length, counts))
    counts.update({"training chats": len(train), "held-out chats": len(unseen)})
    if not train:
        raise nothing_usable(job.data, counts, "Add chats, raise sft.max_length or lower held_out.")

    def held_out_loss() -> float | None:
        return total_nats(job, network, held_out) / sum(text.terms for text in held_out) if held_out else None

    new_tokens = chat_setup.find_new_tokens(job, network, [text.ids for text in texts_of(train)], turn_tokens)
    # Our own pretraining leaves larger weights than published models have, and they want larger steps.
    derived = supervised.make_trainable(job, network, 1.0 if job.recipe.model else 3.0, new_tokens)
    before = job.checkpoints.once("before", held_out_loss)
    timing, schedule = supervised.supervise(
        job, network, train, chat_loss, derived["learning_rate"], default_epochs(len(train))
    )
    metrics = {"held_out_loss_before": before, "held_out_loss": held_out_loss(), **timing}
    return Result(
        metrics, derived | schedule | {"max_length": length}, counts, supervised.save_merged(job, network)
    )


def default_epochs(chats: int) -> int:
    return 2 if chats < SMALL_FILE_CHATS else 1


def chat_loss(network: Network, chats: list[Chat]) -> dict[str, Tensor]:
    return next_token_loss(network, texts_of(chats))


def texts_of(chats: list[Chat]) -> list[Text]:
    return [text for chat in chats for text in chat.texts]


def encode_chats(
    examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> list[Chat]:
    chats = []
    for example in examples:
        try:
            sequences = codec.encode_chat(example, max_length)
        except Unrenderable as error:
            counts[error.reason] += 1
            continue
        texts = [Text(sequence.ids, sequence.answer_mask) for sequence in sequences]
        if not (texts := [text for text in texts if text.terms]):
            counts["dropped: prompt fills max_length"] += 1
            continue
        counts["without their oldest turns"] += sequences[0].shortened
        counts["with a cut answer"] += any(sequence.cut for sequence in sequences)
        chats.append(Chat(texts))
    return chats
