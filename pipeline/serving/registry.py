"""The models on offer. A run is looked at anew each time, since it may be training."""

from dataclasses import dataclass
from pathlib import Path

from trueup.pipeline.run.models import Model, models_of
from trueup.pipeline.run.run_folder import read_manifest


@dataclass(frozen=True)
class ModelRegistry:
    run: Path | None
    alone: Model | None = None  # a model that is in no run

    def models(self) -> dict[str, Model]:
        """By name, the newest last."""
        return {self.alone.name: self.alone} if self.alone else models_of(self.run) if self.run else {}

    def reward(self) -> Model | None:
        manifest = self.run and read_manifest(self.run / "reward")
        return (
            Model("reward", str(self.run / "reward"), manifest["fingerprint"])
            if self.run and manifest
            else None
        )
