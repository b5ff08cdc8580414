import pytest
import tiny

from trueup.configs import key_reference
from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides, read_settings, save_recipe
from trueup.configs.schema import describe_keys, legacy_values


def test_overrides_get_their_keys_types_and_null_restores_the_default():
    arguments = ["sft.learning_rate=1e-4", "sft.lora=false", "ppo.epochs=null", "about=no", "model=org/name"]
    recipe = build_recipe({"ppo.epochs": 9} | parse_overrides(arguments))
    assert (recipe.sft.learning_rate, recipe.sft.lora, recipe.ppo.epochs) == (1e-4, False, 2)
    assert (recipe.about, recipe.model) == ("no", "org/name")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sft.step=1"], r"Did you mean 'sft\.steps'"),
        (["sft.steps=0"], r"sft\.steps=0: .*greater than 0"),
        (["ppo.kl_weight=nan"], r"ppo\.kl_weight=nan"),
        (["sft.steps"], "key=value"),
        (["ppo.samples_per_prompt=5"], "ppo: batch_size must be a multiple"),
        (["model=a/b", "pretrain.size=4"], "one or the other"),
        (["model=a/b", "pretrain.architecture=modern"], "one or the other"),
        (["align=ppo,sft"], r"align\.1: .*'ppo', 'dpo'"),
    ],
)
def test_a_bad_setting_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        build_recipe(parse_overrides(arguments))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipes_paths_are_relative_to_it(tmp_path, encoding):
    text = "sft:\r\n  data: 대화.jsonl\r\nppo.reward: r.py:f\r\nreward:\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    recipe = build_recipe(read_settings(tmp_path / "r.yaml"))
    assert (recipe.sft.data, recipe.ppo.reward) == (str(tmp_path / "대화.jsonl"), str(tmp_path / "r.py:f"))


def test_a_saved_recipe_reads_back_and_follows_its_folder(tmp_path):
    (tmp_path / "old").mkdir()
    settings = {
        "sft.data": str(tmp_path / "old" / "a.json"),
        "reward.data": str(tmp_path / "b.json"),
        "seed": 3,
    }
    save_recipe(build_recipe(settings), tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    moved = build_recipe(read_settings(tmp_path / "new" / "recipe.yaml"))
    assert moved == build_recipe(settings | {"sft.data": str(tmp_path / "new" / "a.json")})


def test_a_link_to_data_keeps_the_extension_that_tells_its_format(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "text.jsonl").symlink_to(tmp_path / "blob")
    assert parse_overrides([f"pretrain.data={tmp_path}/text.jsonl"]) == {
        "pretrain.data": str(tmp_path / "text.jsonl")
    }


def test_every_key_says_what_it_means():
    assert all(meaning for _, meaning in describe_keys().values())


def test_the_reference_of_keys_is_up_to_date():
    page = (tiny.ROOT / "docs" / "keys.md").read_text(encoding="utf-8")
    assert page == key_reference.reference_page(), f"Regenerate it with: {key_reference.COMMAND}"


def test_legacy_values_never_change():
    """Run folders depend on these. A key may be added, and a default may change."""
    released = {
        "pretrain.lora": False,
        "pretrain.deduplicate": True,
        "pretrain.architecture": "modern",
        "reward.epochs": 1.0,
        "dpo.epochs": 1.0,
        "translate.learning_rate": 0.01,
    }
    for method in ("ppo", "dpo", "grpo"):
        released |= {f"{method}.guard": True, f"{method}.best_of": 4}
    assert legacy_values().items() >= released.items()


def test_null_gives_a_key_its_real_default():
    recipe = build_recipe(parse_overrides([f"{key}=null" for key in describe_keys()]))
    assert recipe == build_recipe({})
    assert recipe.pretrain.architecture == "modern"
    assert recipe.ppo.guard is True


@pytest.mark.parametrize("settings", [{}, {"model": "org/name"}])
def test_the_default_architecture_in_a_saved_recipe_does_not_rule_out_a_model(tmp_path, settings):
    save_recipe(build_recipe(settings), tmp_path)
    saved = read_settings(tmp_path / "recipe.yaml")
    assert build_recipe(saved | {"model": "org/other"}).model == "org/other"


def test_a_recipe_reads_as_people_type_it(tmp_path):
    text = "About: 우리 회사의 고객 상담 모델입니다\r\nSFT:\r\n\tSteps: 3\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode("cp949"))
    assert read_settings(tmp_path / "r.yaml") == {"about": "우리 회사의 고객 상담 모델입니다", "sft.steps": 3}


def test_a_section_written_twice_does_not_silently_lose_the_first(tmp_path):
    (tmp_path / "r.yaml").write_text("sft:\n  steps: 3\nsft:\n  lora: true\n", encoding="utf-8")
    with pytest.raises(UserError, match="'sft' is set twice"):
        read_settings(tmp_path / "r.yaml")


def test_defaults_read_back_as_they_are_written(tmp_path):
    """A default of 3 that comes back as 3.0 would change a fingerprint."""
    save_recipe(build_recipe({}), tmp_path)
    assert repr(build_recipe(read_settings(tmp_path / "recipe.yaml"))) == repr(build_recipe({}))
