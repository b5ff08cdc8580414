import importlib
import operator

import pytest

from trueup.configs.recipe import build_recipe
from trueup.configs.stage_configs import AlignmentConfig, OnPolicyConfig
from trueup.configs.stage_specs import SPECS, STAGES


@pytest.mark.parametrize("stage", STAGES)
def test_a_row_agrees_with_its_module_and_its_config(stage):
    spec = SPECS[stage]
    recipe = build_recipe({})
    config = getattr(recipe, stage)
    assert callable(importlib.import_module(f"trueup.stages.{stage}").run)
    assert type(config) is spec.config_class()
    assert isinstance(config, AlignmentConfig) == spec.aligning
    assert isinstance(config, OnPolicyConfig) == spec.on_policy
    assert spec.makes_policy or not spec.aligning
    assert all(operator.attrgetter(key)(recipe) is None for key in spec.enabled_by)
    earlier_stages = STAGES[: STAGES.index(stage)]
    assert {*spec.borrows_data_from, *spec.starts_from} <= set(earlier_stages)


@pytest.mark.parametrize(
    ("settings", "enabled"),
    [
        ({}, []),
        ({"sft.data": "a", "label.scorer": "b"}, ["sft", "label", "reward", "ppo"]),
        ({"reward.data": "a", "align": "dpo,grpo"}, ["reward", "dpo", "grpo"]),
        ({"dpo.data": "a"}, ["dpo"]),
        ({"ppo.reward": "a", "grpo.data": "b"}, ["ppo", "grpo"]),
        ({"ppo.reward": "a", "align": "dpo"}, []),
    ],
)
def test_a_stage_runs_when_it_has_its_input_and_is_wanted(settings, enabled):
    recipe = build_recipe(settings)
    assert [stage for stage in STAGES if recipe.enables(stage)] == enabled
