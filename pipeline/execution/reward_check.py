"""A check that keeps a run from spending hours on a reward model that has failed on its held-out pairs."""

from contextlib import suppress
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import SPECS
from trueup.pipeline.run.fingerprints import Step, local_model
from trueup.pipeline.run.reward_findings import reward_model_faults
from trueup.pipeline.run.run_folder import Manifest, read_manifest
from trueup.stages.engine.runtime.console import say

# A run of up to this many episodes only tries the pipeline out, and loses little to a bad reward model.
TRIAL_EPISODES = 256


def check_reward_models(recipe: Recipe, step: Step) -> None:
    """Stop the run, or else warn, before a stage optimises a weak reward model that trueup has trained."""
    if not SPECS[step.stage].on_policy:
        return
    for folder in filter(None, (local_model(term.path) for term in step.scorer)):
        if manifest := _reward_manifest(folder):
            _check(recipe, step.stage, manifest)


def _reward_manifest(folder: Path) -> Manifest | None:
    with suppress(UserError):  # Another program's model may have a file of that name.
        manifest = read_manifest(folder)
        if manifest and manifest.get("stage") == "reward":
            return manifest
    return None


def _check(recipe: Recipe, stage: str, manifest: Manifest) -> None:
    faults = reward_model_faults(manifest)
    if not faults:
        return
    metrics = manifest["metrics"]
    descriptions = "; ".join(fault.description for fault in faults)
    evidence = (
        f"The reward model gets {metrics['accuracy']:.1%} ± {metrics['accuracy_margin']:.1%} of "
        f"{metrics['held_out_pairs']:,} held-out pairs right, and {descriptions}."
    )
    config = recipe.config_of(stage)
    is_trial = config.iterations * config.batch_size <= TRIAL_EPISODES
    if is_trial or config.allow_weak_reward_model or not config.guard:
        say(f"\n{evidence} Expect little good from {stage}.")
        return
    remedies = dict.fromkeys(remedy for fault in faults for remedy in fault.remedies)
    advice = "".join(f"\n  - {remedy}" for remedy in remedies)
    raise UserError(
        f"{evidence} So {stage} was not started. What would help:{advice}\n"
        f"To go on all the same, set {stage}.allow_weak_reward_model=true."
    )
