import numpy as np
import pytest
import torch

from trueup.stages.engine.alignment.critic import BagOfTokensBaseline


def test_the_value_rises_just_after_the_token_that_earns_and_only_by_earlier_batches():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    baseline = BagOfTokensBaseline(torch.randn(20, 32))
    for batch in range(20):
        answers = [rng.integers(20, size=rng.integers(50, 100), dtype=np.int32) for _ in range(32)]
        token_vectors = baseline.embed(answers)
        values = baseline.predict(token_vectors)
        baseline.update(token_vectors, torch.tensor([float((answer == 7).sum()) for answer in answers]))
        assert batch or not values.any()
    earning = torch.as_tensor(answers[0][:-1] == 7)
    steps = values[0, : len(answers[0])].diff()
    assert values[0, 0] == 0 and steps[earning].mean() == pytest.approx(0.9, abs=0.15)
    assert steps[~earning].abs().max() < 0.2
