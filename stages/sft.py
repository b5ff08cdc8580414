"""Supervised fine-tuning (SFT): the next-token loss on the assistant's turns, including their end."""

import math
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from trueup.configs.stage_configs import SftConfig
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.renderer import Unrenderable
from trueup.data.formats.load import read_examples
from trueup.data.splits import split_train_held_out
from trueup.data.types import Example, Tokens, nothing_usable
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training import chat_setup, supervised
from trueup.stages.engine.training.batches import TrainingLength, plan_batches
from trueup.stages.engine.training.causal_lm import Text, next_token_loss, total_nats
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import adamw

SMALL_FILE_CHATS = 5000
MAX_HELD_OUT_CHATS = 500
MAX_HELD_OUT_CHECKS = 10
MIN_UPTURN = 0.02  # as a share of the lowest loss
# The pretrain stage leaves larger weights than published models have, and those need larger steps.
FROM_SCRATCH_LR_SCALE = 3.0


@dataclass(frozen=True, slots=True)
class Chat:
    """A chat's sequences. It has several if the template renders a turn differently once another follows."""

    texts: list[Text]

    @property
    def sequences(self) -> list[Tokens]:
        return [text.ids for text in self.texts]

    @property
    def terms(self) -> int:
        return sum(text.terms for text in self.texts)


def run(job: Job[SftConfig]) -> Result:
    assert job.start
    examples, counts = read_examples(job.data, "sft")
    network = load_policy(job.start, job.accelerator.device, job.recipe.precision)
    turn_tokens = chat_setup.give_chat_template(network)
    chat_setup.think_if_taught(job, network, examples)

    max_length = supervised.max_length(job.recipe, job.stage, network.max_positions)
    train_examples, held_out_examples = split_train_held_out(examples, job.recipe.held_out)
    train = encode_chats(train_examples, network.codec, max_length, counts)
    held_out = encode_chats(held_out_examples[:MAX_HELD_OUT_CHATS], network.codec, max_length, counts)
    counts.update({"training chats": len(train), "held-out chats": len(held_out_examples)})
    if not train:
        raise nothing_usable(job.data, counts, "Add chats, raise sft.max_length or lower held_out.")

    new_tokens = chat_setup.find_new_tokens(job, network, [text.ids for text in texts_of(train)], turn_tokens)
    lr_scale = 1.0 if job.recipe.model else FROM_SCRATCH_LR_SCALE
    derived = supervised.make_trainable(job, network, lr_scale, new_tokens)
    loss_before = job.checkpoints.once("before", lambda: mean_loss(job, network, held_out))

    batches, length = plan_batches(job, train, default_epochs(len(train)))
    lr = derived["learning_rate"]
    trainer = Trainer(job, network, [adamw(network.model.parameters(), lr)], length.steps)
    check_steps = held_out_check_steps(job, length)
    with trainer.running():
        for batch in trainer.remaining(batches):
            trainer.update(batch, chat_loss)
            if trainer.step in check_steps:
                job.checkpoints.once(f"loss at {trainer.step}", lambda: mean_loss(job, network, held_out))

    loss = mean_loss(job, network, held_out)
    # A checkpoint of an earlier release has no loss for the steps before it.
    losses = {step: job.checkpoints.once(f"loss at {step}", lambda: None) for step in check_steps}
    metrics = {
        "held_out_loss_before": loss_before,
        "held_out_loss": loss,
        "held_out_loss_upturn": find_upturn({0: loss_before} | losses, loss),
    }
    derived |= length.derived | {"max_length": max_length}
    return Result(metrics | trainer.metrics, derived, counts, supervised.save_merged(job, network))


def default_epochs(chat_count: int) -> int:
    return 2 if chat_count < SMALL_FILE_CHATS else 1


def held_out_check_steps(job: Job, length: TrainingLength) -> range:
    """The steps after which to measure the held-out loss: the ends of epochs, where overfitting sets in."""
    if job.sharded and job.recipe.zero == 3:  # The whole model is not on the device during training.
        return range(0)
    interval = length.steps_per_epoch * math.ceil(length.epochs / MAX_HELD_OUT_CHECKS)
    return range(interval, length.steps, interval)


def find_upturn(earlier_losses: dict[int, float | None], loss: float | None) -> dict[str, float] | None:
    """The step and the value of the lowest earlier held-out loss, if the final `loss` is clearly above it."""
    measured = [(earlier, step) for step, earlier in earlier_losses.items() if earlier is not None]
    if loss is None or not measured:
        return None
    lowest, step = min(measured)
    return {"step": step, "loss": lowest} if loss > (1 + MIN_UPTURN) * lowest else None


def chat_loss(network: Network, chats: list[Chat]) -> dict[str, Tensor]:
    return next_token_loss(network, texts_of(chats))


def mean_loss(job: Job, network: Network, chats: list[Chat]) -> float | None:
    """The loss in nats per answer token, or None if there are no chats."""
    if not chats:
        return None
    return total_nats(job, network, texts_of(chats)) / sum(chat.terms for chat in chats)


def texts_of(chats: list[Chat]) -> list[Text]:
    return [text for chat in chats for text in chat.texts]


def encode_chats(
    examples: list[Example], codec: ChatCodec, max_length: int, counts: Counter[str]
) -> list[Chat]:
    """Tokenise the chats, with a mask on the answers. Dropped and cut ones are added to `counts`."""
    chats = []
    for example in examples:
        try:
            sequences = codec.encode_chat(example, max_length)
        except Unrenderable as error:
            counts[error.reason] += 1
            continue
        texts = [Text(sequence.ids, sequence.answer_mask) for sequence in sequences]
        texts = [text for text in texts if text.terms]
        if not texts:
            counts["dropped: prompt fills max_length"] += 1
            continue
        counts["without their oldest turns"] += sequences[0].shortened
        counts["with a cut answer"] += any(sequence.cut for sequence in sequences)
        chats.append(Chat(texts))
    return chats
