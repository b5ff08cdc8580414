import random
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

from trueup.data.chat.codec import ChatCodec
from trueup.data.corruptions import TRAINED, UNSEEN
from trueup.data.demo import animals
from trueup.data.splits import split_train_held_out
from trueup.data.types import Example
from trueup.stages.engine.alignment.second_opinion import NgramModel
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.metrics.preference import count_cycles, measure_preferences
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.scorers.loading import load_scoring_model
from trueup.stages.engine.scorers.reward_model import RewardModel
from trueup.stages.engine.training.corrupted_pairs import Corrupter
from trueup.stages.engine.training.preference_pairs import encode_rankings
from trueup.stages.reward import reward_loss

CONVERSATIONS = [[tiny.user(chat["prompt"]), tiny.assistant(chat["completion"])] for chat in tiny.chats(7)]
CONVERSATIONS.append([*CONVERSATIONS[0], tiny.user("More?"), tiny.assistant("")])


def examples(pairs):
    return [Example([tiny.user(pair["prompt"])], (pair["chosen"], pair["rejected"])) for pair in pairs]


def plain_scores(folder, side):
    model, words = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    words.padding_side = side
    batch = words.apply_chat_template(CONVERSATIONS, padding=True, return_tensors="pt")
    assert words.pad_token_id == model.config.pad_token_id != words.eos_token_id
    return (model(**batch).logits[:, 0] - model.config.reward_offset).tolist()


@pytest.mark.parametrize("side", ["right", "left"])
def test_scores_agree_alone_batched_and_padded_in_plain_transformers(chain, side):
    scorer = load_scoring_model(chain / "reward", tiny.CPU, "fp32")
    together = scorer(CONVERSATIONS)
    assert np.std(together) > 0.1
    assert [scorer([turns])[0] for turns in CONVERSATIONS] == pytest.approx(together, abs=1e-4)
    assert plain_scores(chain / "reward", side) == pytest.approx(together, abs=1e-4)


@pytest.mark.parametrize(("architecture", "chat"), [("llama", True), ("gpt2", False), ("gemma2", True)])
def test_scores_survive_merging_and_reloading_when_padding_was_eos(files, tmp_path, architecture, chat):
    words = tiny.tokenizer(chat)
    words.eos_token = words.pad_token = "<|im_end|>"
    start = tiny.save(tmp_path / "model", architecture, words)
    settings = [f"reward.data={files}/pairs.jsonl", "reward.lora=true", "reward.calibration_prompts=4"]
    assert tiny.trueup("reward", f"model={start}", *settings, "--out", tmp_path / "run") == 0

    folder = tmp_path / "run" / "reward"
    scorer = load_scoring_model(folder, tiny.CPU, "fp32")
    assert plain_scores(folder, "right") == pytest.approx(scorer(CONVERSATIONS), abs=1e-4)
    # The manifest's loss was measured with the adapters still apart.
    unseen = split_train_held_out(examples(tiny.pairs(300)), 0.1)[1]
    chosen, rejected = (
        torch.tensor(scorer([[*e.prompt, tiny.assistant(e.answers[side])] for e in unseen]))
        for side in (0, 1)
    )
    loss = torch.nn.functional.softplus(rejected - chosen).mean().item()
    assert tiny.manifest(folder)["metrics"]["held_out_loss"] == pytest.approx(loss, abs=1e-5)
    assert loss < 0.69


def test_the_loss_matches_trl_on_one_batch(chain, tmp_path):
    pairs, folder = tiny.pairs(6), chain / "reward"
    rows = [
        {
            "prompt": [tiny.user(p["prompt"])],
            **{side: [tiny.assistant(p[side])] for side in ("chosen", "rejected")},
        }
        for p in pairs
    ]
    trainer = RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(folder),
        RewardConfig(tmp_path, use_cpu=True, bf16=False, activation_checkpointing=False, report_to="none"),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))

    network = load_scoring_model(folder, tiny.CPU, "fp32").network
    rankings = encode_rankings(examples(pairs), network.codec, 256, Counter())
    batch = Corrupter(network.codec, 256, rankings, list(TRAINED)).for_training(rankings, random.Random(0))
    assert reward_loss(0, network, batch)["loss"].item() / 6 == pytest.approx(theirs.item(), abs=1e-5)

    # With a weight, each pair adds the mean loss of its chosen answer against that answer's corruptions.
    scores = [torch.tensor(RewardModel(network).score_ids(item.corrupted.sequences)) for item in batch]
    added = np.mean([torch.nn.functional.softplus(row[1:] - row[0]).mean() for row in scores])
    ours = reward_loss(2, network, batch)["loss"].item() / 6
    assert added > 0.01 and ours == pytest.approx(theirs.item() + 2 * added, abs=1e-4)


def test_corruptions_are_neither_labelled_answers_nor_truncated():
    codec = ChatCodec(tiny.tokenizer())
    rankings = encode_rankings(
        examples([{"prompt": "A", "chosen": "The fox is red. " * 3, "rejected": ""}]), codec, 256, Counter()
    )
    room = len(rankings[0].sequences[0]) + 1
    corrupted = Corrupter(codec, room, rankings, list(TRAINED)).corrupt(
        rankings[0], TRAINED, random.Random(0)
    )
    assert (
        corrupted.kinds == ["cut_off"] and [ids[-1] for ids in corrupted.sequences] == [codec.end_of_turn] * 2
    )


def test_corruptions_teach_what_the_pairs_do_not_unless_the_pairs_disagree(chain, tmp_path):
    def train(name, pairs, *settings):
        data = tiny.write_jsonl(tmp_path / f"{name}.jsonl", pairs)
        settings += ("reward.epochs=6", "reward.learning_rate=2e-3", "reward.calibration_prompts=0")
        command = ("reward", f"model={chain}/sft", f"reward.data={data}", "held_out=0.2", *settings)
        assert tiny.trueup(*command, "--out", tmp_path / name) == 0
        return tiny.manifest(tmp_path / name / "reward")["metrics"]

    fuller_wins = []
    for text, language, animal, topics in tiny.questions():
        facts = [
            animals.statement(language, animal, topic) for topic in dict.fromkeys([*topics, *animals.VALUES])
        ]
        count = 1 + len(text) % 2
        fuller_wins.append(
            {"prompt": text, "chosen": " ".join(facts[: count + 1]), "rejected": " ".join(facts[:count])}
        )
    plain = train("plain", fuller_wins, "reward.corruption_weight=0")
    robust = train("robust", fuller_wins)
    assert robust["accuracy"] > 0.9 and plain["accuracy"] > 0.9
    assert plain["corruptions"]["doubled"]["accuracy"] < 0.8
    assert all(robust["corruptions"][kind]["accuracy"] > 0.9 for kind in ("empty", "cut_off", "doubled"))

    silent = train("silent", [pair | {"chosen": "", "rejected": pair["chosen"]} for pair in tiny.pairs(100)])
    assert silent["corruptions_preferred"] == ["empty"] and silent["accuracy"] == 1


def test_the_ngram_model_learns_what_suits_a_prompt_and_is_saved_whole(tmp_path):
    """Each answer is chosen as often as it is rejected, so only its pairs with the prompt's tokens tell."""
    codec = ChatCodec(tiny.tokenizer())
    shrugs = animals.SHRUGS
    pairs = [{"prompt": q[0], "chosen": shrugs[q[1]], "rejected": shrugs[1 - q[1]]} for q in tiny.questions()]
    rankings = encode_rankings(examples(pairs), codec, 256, Counter())
    NgramModel.fit(rankings[:200]).save(tmp_path)
    scores = NgramModel.load(tmp_path).score([chat for ranking in rankings[200:] for chat in ranking.chats])
    assert measure_preferences(scores, rankings[200:])["accuracy"] > 0.95


def test_labels_that_go_round_in_a_circle_are_counted():
    rows = ["Axy", "Ayz", "Azx", "Bxy", "Byz", "Bxz", "Cxy", "Cyz"]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    rankings = encode_rankings(examples(pairs), ChatCodec(tiny.tokenizer()), 64, Counter())
    assert count_cycles(rankings) == {"labelled_triples": 2, "cyclic_triples": 1}


def test_pairs_that_truncation_makes_identical_are_dropped_and_counted():
    codec, counts = ChatCodec(tiny.tokenizer()), Counter()
    pairs = [
        {"prompt": "A", "chosen": "same " * 40 + "good", "rejected": "same " * 40 + "bad"},
        {"prompt": "B", "chosen": "good " * 40, "rejected": "bad"},
    ]
    (ranking,) = encode_rankings(examples(pairs), codec, 32, counts)
    assert +counts == {"dropped: identical after truncation": 1, "with a cut answer": 1}
    assert [ids[-1] == codec.end_of_turn for ids in ranking.sequences] == [
        False,
        True,
    ]  # the cut one never ends
    assert all(len(ids) <= 32 for ids in ranking.sequences)


def test_a_prompts_pairs_form_one_item_wherever_they_stand_in_the_file():
    rows = [("A", "x", "y"), ("B", "x", "y"), ("A", "y", "zz"), ("A", "zz", "x")]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    first, second = encode_rankings(examples(pairs), ChatCodec(tiny.tokenizer()), 64, Counter())
    assert (len(first.sequences), first.pairs, second.pairs) == (3, [(0, 1), (1, 2), (2, 0)], [(0, 1)])
    assert first.longer_wins == [0.5, 0, 1]


def test_fresh_sft_answers_average_zero(chain):
    policy, scorer = (
        load_policy(chain / "sft", tiny.CPU, "fp32"),
        load_scoring_model(chain / "reward", tiny.CPU, "fp32"),
    )
    pairs = tiny.read_jsonl(chain / "label" / "pairs.jsonl")
    prompts = [[tiny.user(text)] for text in sorted({pair["prompt"][0]["content"] for pair in pairs})] * 4
    replies = Sampler(policy).generate(
        [Request(policy.codec.encode_prompt(p), 40, seed=n) for n, p in enumerate(prompts)]
    )
    scores = scorer(
        [[*p, tiny.assistant(policy.codec.decode(r.tokens))] for p, r in zip(prompts, replies, strict=True)]
    )
    assert abs(np.mean(scores)) < 3 * np.std(scores) / np.sqrt(len(prompts) / 5)


def test_the_report_sets_accuracy_beside_its_baseline_and_probes(chain):
    metrics = tiny.manifest(chain / "reward")["metrics"]
    assert metrics["accuracy"] > 0.9 and 0 <= metrics["longer_wins_accuracy"] <= 1
    assert metrics["corruptions"]["empty"]["accuracy"] > 0.9 and metrics["ngram_accuracy"] > 0.9
    assert [kind for kind, probe in metrics["corruptions"].items() if not probe["trained"]] == list(UNSEEN)
    assert metrics["calibration_error"] < 0.1 and -1 <= metrics["length_correlation"] <= 1
