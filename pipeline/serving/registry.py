"""The models that the server offers."""

from dataclasses import dataclass
from pathlib import Path

from trueup.pipeline.run.models import Model, models_of
from trueup.pipeline.run.run_folder import read_manifest


@dataclass(frozen=True)
class ModelRegistry:
    """The models of a run, or a single model that is in no run.

    A run's manifests are read again on each call, because it may finish or replace a stage at any time.
    """

    run: Path | None = None
    single_model: Model | None = None

    def policies(self) -> dict[str, Model]:
        """Return the models that write text by name, the newest last."""
        if self.single_model:
            return {self.single_model.name: self.single_model}
        return models_of(self.run) if self.run else {}

    def reward_model(self) -> Model | None:
        if not self.run:
            return None
        folder = self.run / "reward"
        manifest = read_manifest(folder)
        return Model("reward", str(folder), manifest["fingerprint"]) if manifest else None
