"""Noticing that an input was edited while a run is under way.

A stage reads its data, tokenizers and scorers' sources before its loop starts, so a later edit of those does
it no harm. Weights are different: they stay mapped from their files, and merging adapters reads them again.
"""

from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.configs.scorers import parse_scorer
from trueup.configs.stage_specs import SPECS
from trueup.data.io.sources import file_version, files_of
from trueup.pipeline.run.fingerprints import Step, change_of, data_inputs, local_model
from trueup.pipeline.run.plan import data_keys, hash_outside_inputs, scorer_keys
from trueup.stages.engine.runtime.hub import model_files
from trueup.stages.engine.scorers.imports import read_code

# The final evaluation reads these stages' data again, to leave out the test prompts that they trained on.
READ_BY_FINAL_EVAL = ("pretrain", "sft", "label", "reward")


class InputWatcher:
    """Watches one stage's inputs, from just before it starts. Each check returns a message or None."""

    def __init__(self, recipe: Recipe, step: Step, planned: list[Step]) -> None:
        self._recipe = recipe
        self._step = step
        reread = READ_BY_FINAL_EVAL if SPECS[step.stage].aligning else ()
        self._reread_steps = [other for other in planned if other.stage in reread]
        self._inputs_were_read = False
        # The versions are taken before the contents are compared, so that no edit can fall between the two.
        self._versions = self._current_versions()

    def edit_since_plan(self) -> str | None:
        """Compare contents with the plan, so that a file that was only touched or restored stops nothing."""
        recipe = self._recipe
        step = self._step
        try:
            comparisons = [(step, hash_outside_inputs(recipe, step.stage))]
            for other in self._reread_steps:
                for key, sources in data_keys(recipe, other.stage).items():
                    comparisons.append((other, data_inputs(key, sources)))
        except UserError as error:
            return self._message(f"an input became unreadable ({str(error).rstrip('.')})")
        for planned, current in comparisons:
            expected = planned.inputs | planned.omitted
            for key, value in current.items():
                if value != expected.get(key):
                    return self._message(change_of(key, expected.get(key), value))
        return None

    def edit_since_start(self) -> str | None:
        """Compare the files' versions too, since the stage may have read an edit that was then undone."""
        if self._inputs_were_read:
            weights = [path for path in self._versions if path.suffix == ".safetensors"]
            edited = [path for path in weights if _version(path) != self._versions[path]]
            return self._message(f"{edited[0]} changed") if edited else None
        current = self._current_versions()
        edited = [path for path in self._versions | current if self._versions.get(path) != current.get(path)]
        return self._message(f"{edited[0]} changed") if edited else self.edit_since_plan()

    def check_and_mark_read(self) -> str | None:
        """Check as the loop starts and at each checkpoint. After the first time, only weights are watched."""
        if message := self.edit_since_start():
            return message
        self._inputs_were_read = True
        return None

    def _current_versions(self) -> dict[Path, object]:
        recipe = self._recipe
        step = self._step
        files: list[Path] = []
        names = [term.path for _, terms in scorer_keys(recipe, step.stage).values() for term in terms]
        if recipe.model and "model" in step.inputs:
            names.append(recipe.model)
        try:
            for reader in (*self._reread_steps, step):
                for sources in data_keys(recipe, reader.stage).values():
                    files += [path for path, _ in files_of(sources)]
            for name in names:
                scorer = parse_scorer(name)
                if scorer.kind == "function":
                    files += read_code(Path(scorer.source)).sources
                elif folder := local_model(name):
                    files += model_files(folder)
        except UserError:
            pass  # a file is gone, and so it is missing from the versions
        return {path: _version(path) for path in files}

    def _message(self, change: str) -> str:
        return (
            f"While the run was under way, {change}, so {self._step.stage} was stopped. Finished stages and "
            "checkpoints are kept. Run the same command again: it goes on if you have undone the edit, "
            "and otherwise reruns the stages that the edit affects."
        )


def _version(path: Path) -> object:
    try:
        return file_version(path)
    except OSError:
        return None
