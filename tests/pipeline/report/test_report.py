import json
import shlex
import shutil
import sys
from dataclasses import replace

import pytest
import tiny
import yaml

from trueup.configs.stage_specs import SPECS
from trueup.pipeline.export.model_card import model_card

HOSTILE = '</script></pre><img src="x" onerror="document.title=1"><b>굵게</b>{{ 7 * 7 }}\x1b[2J'


@pytest.fixture
def opened(browser):
    """Open a report, and fail if it logs anything, asks for anything, or is wider than the screen."""
    problems = []

    def open_report(path, width=1100):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_report
    assert not problems


@pytest.mark.parametrize("width", [1100, 360])
def test_a_run_ends_with_a_report_that_leads_with_the_verdict(chain, opened, width):
    page, metrics = opened(chain / "report.html", width), tiny.manifest(chain / "ppo")["metrics"]
    first = page.locator("main > section").first.inner_text()
    assert (
        first.startswith("PPO") and "The judge was" in first and f"{metrics['judge_win_rate']:.0%} (" in first
    )
    sections = ["Stages", "Curves", "The reward model", "Answers", "Inside one answer", "To reproduce it"]
    sections.insert(2, "Where PPO got worse")
    assert page.locator("h2").all_inner_texts() == sections and page.locator("figure svg").count() == 10
    assert metrics["samples"][0]["prompt"] in page.inner_text("main")

    def weights():
        return [token.get_attribute("title") for token in page.locator("#attention button").all()]

    mean = weights()
    page.select_option("#layer", "1")
    assert weights() != mean
    page.locator("#attention button").first.click()
    assert weights()[:2] == ["100%", "0%"]  # the first token sees only itself


def test_model_output_stays_text(run, opened):
    for stage in ("reward", "ppo"):
        manifest = tiny.manifest(run / stage)
        sample = dict.fromkeys(("prompt", "sft", "ppo", "chosen", "rejected", "sample"), HOSTILE)
        listed = [sample | {"scores": [0, 1], "step": 1, "kl": 0}]
        manifest["metrics"] |= {"samples": listed, "mistakes": listed, "checks": listed, "stopped": HOSTILE}
        manifest["metrics"] |= {
            "regressions": [
                {"prompt": HOSTILE, "decoding": "greedy", "answers": [HOSTILE] * 2, "scores": [1, 0]}
            ],
            "slices": [
                {"slice": HOSTILE, "decoding": "greedy", "prompts": 9, "scores": [1, 0], "worse": True}
                | {"win_rate": 0.1, "win_interval": [0, 0.4]}
            ],
        }
        (run / stage / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    trace = json.loads((run / ".look.json").read_bytes())
    trace |= {
        "prompt": HOSTILE,
        "tokens": [HOSTILE] * len(trace["ids"]),
        "next": [[[HOSTILE, 1]]] * len(trace["next"]),
    }
    (run / ".look.json").write_text(json.dumps(trace), encoding="utf-8")
    run = run.rename(run.with_name("<img src=x>"))
    assert tiny.trueup("report", run) == 0
    page = opened(run / "report.html", 360)
    assert page.locator("img").count() == 0 and page.title() == "<img src=x> · trueup"
    assert page.inner_text("main").count(HOSTILE.replace("\x1b", "\\x1b")) == 17


def test_the_command_in_it_makes_the_same_stages_and_names_no_home_folder(run, opened, monkeypatch, capsys):
    assert tiny.trueup("report", run) == 0
    _, *arguments = shlex.split(opened(run / "report.html").inner_text("#command").replace("\\\n", ""))
    assert str(run.parent.parent) not in (run / "report.html").read_text(encoding="utf-8")
    monkeypatch.chdir(run)
    capsys.readouterr()
    assert tiny.trueup(*arguments, "--dry-run", "--out", ".") == 0
    assert capsys.readouterr().err.count("skip: up to date") == 5


def test_partial_and_interrupted_runs(chain, files, tmp_path, opened):
    run = tiny.without(chain, tmp_path / "run", "ppo")
    assert tiny.stopped(6, "run", "--out", run) == 143 and tiny.trueup("report", run) == 0
    text = opened(run / "report.html").inner_text("main")
    assert "No verdict yet" in text and "ppo is interrupted: at step 6" in text and "As PPO went on" in text

    begun = tmp_path / "begun"
    assert (
        tiny.stopped(1, "run", files / "tiny.yaml", "--out", begun) == 143
        and tiny.trueup("report", begun) == 0
    )
    assert opened(begun / "report.html", 360).inner_text("main").count("not started") == 4


def test_several_runs_are_compared(chain, tmp_path, opened):
    other, target = tmp_path / "sweep" / "run", tmp_path / "both.html"
    assert tiny.trueup("run", "ppo.steps=2", "align=ppo,dpo", "--from", chain, "--out", other) == 0
    old = shutil.copytree(tiny.OLD_RUNS / "format-1", tmp_path / "old")
    assert tiny.trueup("report", chain, other, old, "--to", target) == 0
    page = opened(target, 360)
    assert page.locator("table").first.locator("tr").count() == 5
    assert "ppo.steps\t16\t2\t1" in page.locator("table").nth(1).inner_text()
    assert page.locator("figure", has_text="KL, nats").first.locator("figcaption span").count() == 3
    assert tiny.trueup("report", old) == 0 and "no gain shown" in opened(old / "report.html").inner_text("h3")


def test_a_new_aligning_method_is_described_from_its_row_and_its_manifest(run, opened, monkeypatch):
    for name, module in list(sys.modules.items()):
        for constant in ("ALIGNING", "STAGES", "POLICY_STAGES"):
            if name.startswith("trueup.pipeline.") and isinstance(vars(module).get(constant), tuple):
                monkeypatch.setattr(module, constant, (*vars(module)[constant], "novel"))
    monkeypatch.setitem(SPECS, "novel", replace(SPECS["ppo"], name="novel", title="NOVEL"))
    # The recipe has no keys for it.
    monkeypatch.setattr("trueup.configs.schema.Recipe.enables", lambda recipe, stage: False)
    folder = (run / "ppo").rename(run / "novel")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text(encoding="utf-8").replace('"ppo', '"novel'), encoding="utf-8")

    assert tiny.trueup("report", run) == 0
    page = opened(run / "report.html")
    assert page.inner_text("h3").startswith("NOVEL") and page.locator("figure svg").count() == 10
    assert "By its own training reward" in page.inner_text("main")
    assert "SFT -> NOVEL" in model_card(folder, "title")


def test_a_long_log_gives_a_small_report(run):
    line = tiny.read_jsonl(run / "ppo" / "metrics.jsonl")[-1]
    tiny.write_jsonl(
        run / "ppo" / "metrics.jsonl", (line | {"step": n, "kl": n % 97} for n in range(100_000))
    )
    assert tiny.trueup("report", run) == 0 and (run / "report.html").stat().st_size < 500_000


def test_a_report_is_never_of_replaced_results_and_never_replaces_someones_file(run):
    before = (run / "report.html").read_bytes()
    assert (
        tiny.trueup("ppo", "ppo.steps=1", "--out", run) == 0 and (run / "report.html").read_bytes() != before
    )
    (run / "report.html").write_text("mine", encoding="utf-8")
    assert tiny.trueup("ppo", "ppo.steps=2", "--out", run) == 0 and tiny.trueup("report", run) == 2
    assert (run / "report.html").read_text(encoding="utf-8") == "mine"


@pytest.mark.parametrize(
    "settings",
    [
        {"judge": "chat:/srv/secret/model@http://secret.invalid/v1"},
        {"judge": [{"path": "chat:model@https://secret.invalid/v1", "weight": 2}], "data": "/secret/a.jsonl"},
        {"reward": "/srv/secret folder/model"},  # the status is then an error message
        {"data": {"path": "/srv/secret/a.jsonl", "weight": -1}},  # and here the recipe is not valid
    ],
)
def test_no_absolute_path_or_url_is_in_it(tmp_path, settings):
    runs = [shutil.copytree(tiny.OLD_RUNS / "format-1", tmp_path / name / "run") for name in "ab"]
    recipe = yaml.safe_load((runs[0] / "recipe.yaml").read_bytes())
    recipe["ppo"] |= settings
    (runs[0] / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")
    manifest = tiny.manifest(runs[0] / "ppo")
    manifest["inputs"]["ppo.judge"] = "chat:model@http://secret.invalid/" + "v1/" * 30
    (runs[0] / "ppo" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    assert tiny.trueup("report", *runs, "--to", tmp_path / "report.html") == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "a/run" in page
    assert "secret" not in page
    assert str(tmp_path) not in page
