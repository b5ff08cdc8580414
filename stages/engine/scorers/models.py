from trueup.stages.engine.scorers.loading import load_scorer
from trueup.stages.engine.scorers.reward_model import RewardModel, head_scores

__all__ = ["RewardModel", "head_scores", "load_scorer"]
