"""From raw text to an aligned chat model. `trueup.run` and `trueup.score` do what the commands do."""

# Every command imports this file, so these must be lazy for `--help` to be instant.
lazy from trueup.configs.errors import UserError
lazy from trueup.pipeline.api import run, score

__all__ = ["UserError", "run", "score"]
