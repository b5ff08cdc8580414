"""The three sentences that open a summary or a report: what changed, who judged it, and what to do next."""

from typing import NamedTuple

from trueup.configs.stage_specs import SPECS
from trueup.pipeline.run.guard_text import guard_cause
from trueup.pipeline.run.reward_findings import reward_model_faults
from trueup.pipeline.run.run_folder import Manifest
from trueup.pipeline.run.win_rates import REWARD_ROSE, Metrics, format_win_rate, scorer_roles, verdict

MAX_PROBLEMS_NAMED = 3


class Headline(NamedTuple):
    what_changed: str
    who_judged: str
    next_step: str


def outcome(manifest: Manifest) -> str:
    """An aligning stage's result in a few words. It is "better" only if nothing got clearly worse."""
    metrics = manifest["metrics"]
    roles = scorer_roles(manifest)
    if not roles:
        return "not judged"
    result = verdict(metrics, roles[0])
    return "mixed" if result in ("better", REWARD_ROSE) and problems(manifest) else result


def problems(manifest: Manifest) -> list[str]:
    """What got clearly worse in an aligning stage, apart from the mean score, each as a clause."""
    metrics = manifest["metrics"]
    roles = scorer_roles(manifest)
    found = []
    if roles and _is_worse(metrics, f"{roles[0]}_greedy") and not _is_worse(metrics, roles[0]):
        found.append("its greedy answers are worse")
    if _is_worse(metrics, "second_opinion"):
        found.append("the second opinion finds it worse")
    # When all is worse, naming each slice would only bury that.
    if roles and not _is_worse(metrics, roles[0]):
        worse_slices: dict[str, str] = {}
        for row in sorted(metrics.get("slices", ()), key=lambda row: -row["prompts"]):
            if row["worse"]:
                before, after = row["scores"]
                clause = (
                    f"it is worse on {row['slice']} ({row['decoding']} score {before:.2f} to {after:.2f})"
                )
                worse_slices.setdefault(row["slice"], clause)
        found += worse_slices.values()
    return found + metrics.get("changes_of_form", [])


def headline(manifest: Manifest) -> Headline | None:
    """The sentences for a stage of the chain that trained a model, or None for any other stage."""
    if SPECS[manifest["stage"]].aligning:
        return Headline(_what_aligning_changed(manifest), _who_judged(manifest), _next_step(manifest))
    match manifest["stage"]:
        case "pretrain":
            return _pretrain_headline(manifest["metrics"])
        case "sft":
            return _sft_headline(manifest["metrics"])
        case "reward":
            return _reward_headline(manifest)
    return None


def _is_worse(metrics: Metrics, name: str) -> bool:
    return f"{name}_win_rate" in metrics and verdict(metrics, name) == "worse"


def _what_aligning_changed(manifest: Manifest) -> str:
    metrics = manifest["metrics"]
    method = SPECS[manifest["stage"]].title
    cause = guard_cause(metrics)
    if metrics.get("constant_reward") is not None:
        reward = metrics["constant_reward"]
        return f"{method} learned nothing from its reward, which was constant: {reward:g} for every answer."
    if metrics.get("kept_step") == 0:
        return (
            f"{method} changed nothing: the guard kept the SFT model{f', because {cause}' if cause else ''}."
        )

    roles = scorer_roles(manifest)
    if not roles:
        sentence = f"{method} changed the model, but no score says whether for the better"
    else:
        wins = f"it wins {format_win_rate(metrics, roles[0])} of {metrics['test_prompts']:,} held-out prompts"
        result = verdict(metrics, roles[0])
        if result == REWARD_ROSE:
            sentence = f"With {method}, {REWARD_ROSE}: {wins}"
        elif result == "no gain shown":
            sentence = f"{method} shows no gain over SFT: {wins}"
        elif outcome(manifest) == "mixed":
            sentence = f"{method} is better than SFT only on average: {wins}"
        else:
            sentence = f"{method} is {result} than SFT: {wins}"
    clauses = problems(manifest)[:MAX_PROBLEMS_NAMED]
    if cause:
        clauses.append(f"the guard stepped in because {cause}")
    return f"{sentence}, but {'; '.join(clauses)}." if clauses else f"{sentence}."


def _who_judged(manifest: Manifest) -> str:
    stage = manifest["stage"]
    metrics = manifest["metrics"]
    roles = scorer_roles(manifest)
    if not metrics["test_prompts"]:
        all_seen = manifest["data"].get("test records seen in training")
        reason = "training has seen every test prompt" if all_seen else "no prompts were held out"
        return f"Nobody judged it, because {reason}."
    if "judge" in roles:
        key = f"{stage}.judge" if manifest["config"].get("judge") else "label.scorer"
        if metrics.get("judge_in_reward"):
            return f"The judge was {key}, which is not independent: it is a part of the reward."
        return f"The judge was the scorer in {key}, which {SPECS[stage].title} was not trained against."
    sentence = "The only judge was the reward, which is not independent of training"
    if not roles:
        sentence = "Nobody judged it, because the run has no judge and no reward"
    if "second_opinion_win_rate" in metrics:
        rate = format_win_rate(metrics, "second_opinion")
        sentence += f"; an n-gram model of the same pairs, as a second opinion, has it win {rate}"
    return f"{sentence}."


def _next_step(manifest: Manifest) -> str:
    stage = manifest["stage"]
    metrics = manifest["metrics"]
    if metrics.get("constant_reward") is not None:
        return "Next, try the reward on a few answers with 'trueup score', and make it tell them apart."
    if not metrics["test_prompts"]:
        return "Next, give it prompts that no stage trains on (held_out), so that it can be judged."
    guard_stepped_in = metrics.get("kept_step") == 0 or guard_cause(metrics)
    if outcome(manifest) == "worse" or (guard_stepped_in and outcome(manifest) != "better"):
        source = "reward favours" if SPECS[stage].on_policy else "pairs favour"
        return f"Next, read the answers in the report to see what the {source}, and mend that first."
    if problems(manifest):
        return "Next, read the worst regressions in the report, and make training cover such cases."
    if "judge" not in scorer_roles(manifest):
        return f"Next, read its answers in the report, or set {stage}.judge to have them checked."
    if outcome(manifest) == "better":
        return "Next, chat with it to try your own questions."
    return f"Next, train for longer, or raise {stage}.test_prompts so that a smaller gain can show."


def _pretrain_headline(metrics: Metrics) -> Headline | None:
    if metrics["bits_per_byte"] is None:
        return None
    return Headline(
        f"The pretrained model needs {metrics['bits_per_byte']:.3f} bits per byte of held-out text.",
        "That measures how well it predicts text, and nobody has judged what it writes.",
        "Next, read what it writes with 'trueup chat', or set sft.data to teach it to answer.",
    )


def _sft_headline(metrics: Metrics) -> Headline | None:
    if metrics["held_out_loss"] is None:
        return None
    before = metrics["held_out_loss_before"]
    change = f"SFT took the held-out loss from {before:.3f} to {metrics['held_out_loss']:.3f}"
    next_step = "Next, chat with it to try your own questions."
    if upturn := loss_upturn(metrics):
        change += f", but {upturn}"
        next_step = "Next, lower sft.epochs or sft.learning_rate, or add chats."
    return Headline(
        f"{change}.",
        "That measures how well it predicts your answers, and nobody has judged its own.",
        next_step,
    )


def loss_upturn(metrics: Metrics) -> str | None:
    """A clause on SFT's held-out loss, if it has turned upwards."""
    lowest = metrics.get("held_out_loss_upturn")
    if not lowest:
        return None
    when = f"at step {lowest['step']:,} of {metrics['steps']:,}" if lowest["step"] else "before training"
    return f"it has turned upwards from {lowest['loss']:.3f} {when}"


def _reward_headline(manifest: Manifest) -> Headline | None:
    metrics = manifest["metrics"]
    if metrics["accuracy"] is None:
        return None
    faults = reward_model_faults(manifest)
    pairs = metrics["held_out_pairs"]
    change = f"The reward model gets {metrics['accuracy']:.1%} of {pairs:,} held-out pairs right"
    return Headline(
        f"{change}, but {faults[0].description}." if faults else f"{change}.",
        "The judges were those pairs' own labels.",
        f"Next, {faults[0].remedies[0]}." if faults else "Next, train against it with 'trueup ppo'.",
    )
