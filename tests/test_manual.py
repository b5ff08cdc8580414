"""The manual's commands work, its keys exist, and its links lead somewhere.

A code block that opens with `file=NAME` after its language is a file that the reader is told to save.
"""

import io
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import typer

from trueup.configs.recipe import build_recipe, find_recipe, parse_overrides, read_settings
from trueup.configs.schema import describe_keys
from trueup.pipeline.cli.main import app

DOCS = tiny.ROOT / "docs"
PAGES = [*sorted(tiny.ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
# The changelog also describes earlier releases, whose commands and keys need not exist any more.
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]

CODE_BLOCK = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These are added to the manual's `trueup run` commands, to make each stage take a moment.
SHORT_PRETRAINING = "pretrain.size=2 pretrain.steps=2"
SHORT_REWARD = "reward.steps=2 reward.calibration_prompts=0"
SHORT_PPO = "ppo.steps=1 ppo.batch_size=4 ppo.test_prompts=4 ppo.max_new_tokens=8"
SHORT_GRPO = "grpo.steps=1 grpo.batch_size=4 grpo.test_prompts=4"


@dataclass(frozen=True)
class CodeBlock:
    language: str
    file_name: str
    text: str


def code_blocks(page):
    return [CodeBlock(*parts) for parts in CODE_BLOCK.findall(page.read_text(encoding="utf-8"))]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def inline_code(page):
    return re.findall(r"`([^`]+)`", prose(page))


def shell_commands(block):
    """Split a block into commands and each command into words. A launcher of trueup counts as `trueup`."""
    if block.language != "sh":
        return []
    text = block.text.replace("\\\n", " ")
    text = re.sub(r"(?m)^.* -m trueup\.pipeline", "trueup", text)
    text = re.sub(r" < \S+", "", text)
    commands = [shlex.split(line, comments=True) for line in text.splitlines()]
    return [words for words in commands if words]


def commands_in(page):
    return [words for block in code_blocks(page) for words in shell_commands(block)]


def find_subcommand(arguments):
    """Return the CLI's command that the first arguments name, and the remaining arguments."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        name = "sft" if arguments[0] == "STAGE" else arguments[0]
        assert name in command.commands, f"trueup has no command {name}"
        command = command.commands[name]
        arguments = arguments[1:]
    return command, arguments


def check_settings(command, arguments):
    settings = [word for word in arguments if re.match(r"[a-z_.]+=", word) and word != "key=value"]
    if command.name == "check":  # `data check` takes a stage's keys without the name of the stage.
        settings = [f"sft.{setting}" for setting in settings]
    return parse_overrides(settings)


def follow(page, short_run_settings):
    """Do what a walk-through says in the current folder: save its files and run its commands, in order."""
    for block in code_blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
        for words in shell_commands(block):
            run_command(words, short_run_settings)


def run_command(words, short_run_settings):
    program, *arguments = words
    if program == "python":
        runpy.run_path(arguments[0], run_name="__main__")
        return
    assert program == "trueup", f"This test cannot run {shlex.join(words)}"
    if arguments[0] == "run":
        arguments += short_run_settings.split()
    assert tiny.trueup(*arguments) == 0, shlex.join(words)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Work in an empty folder, where a tiny model stands under the name of the manual's hub model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())  # An interactive chat ends at once.
    tiny.save(tmp_path / HUB_MODEL, "llama")
    return tmp_path


def test_the_walk_through_from_scratch_and_every_command_on_its_run_folder(empty_folder, files):
    for name in ("text.txt", "chats.jsonl", "pairs.jsonl"):  # These stand for the reader's own data.
        shutil.copy(files / name, empty_folder)
    # The demo's data is replaced by small files too. After two steps its model ends no answer, which
    # leaves the label stage nothing to rank, so the pairs come from a file.
    demo_settings = "label.scorer=null label.data=null reward.data=pairs.jsonl"
    small_data = "pretrain.data=text.txt sft.data=chats.jsonl ppo.data=chats.jsonl"
    settings = f"{SHORT_PRETRAINING} sft.steps=2 {SHORT_REWARD} {SHORT_PPO} {demo_settings} {small_data}"
    walk_through = DOCS / "from-scratch.md"
    follow(walk_through, settings)
    assert (empty_folder / "runs" / "kl-0.2" / "ppo").is_dir()
    assert (empty_folder / "runs" / "mine" / "ppo").is_dir()

    already_run = commands_in(walk_through)
    for page in MANUAL:
        for words in commands_in(page):
            uses_demo = words[0] == "trueup" and any(word.startswith("runs/demo") for word in words)
            if uses_demo and words[1] != "serve" and words not in already_run:
                run_command(words, settings)
                already_run.append(words)
    for block in code_blocks(DOCS / "run-folder.md"):
        if block.language == "python":
            exec(block.text, {})


def test_the_walk_through_from_a_hub_model(empty_folder):
    follow(DOCS / "hub-model.md", f"sft.steps=2 {SHORT_REWARD} {SHORT_PPO}")
    assert tiny.manifest(empty_folder / "runs" / "bakery" / "ppo")["metrics"]["test_prompts"] == 4


def test_the_walk_through_with_a_reward_function(empty_folder, capsys):
    page = DOCS / "reward-function.md"
    follow(page, SHORT_GRPO)
    assert tiny.manifest(empty_folder / "runs" / "sums" / "grpo")["metrics"]["test_prompts"] == 4
    # The first output on the page is that of `trueup score`, which does not depend on any model.
    quoted_scores = next(block.text for block in code_blocks(page) if block.language == "text")
    assert capsys.readouterr().out.startswith(quoted_scores)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
class TestEveryPage:
    def test_shell_commands_have_valid_arguments(self, page):
        saved_files = {block.file_name for block in code_blocks(page)}
        for program, *arguments in commands_in(page):
            if program == "trueup":
                command, arguments = find_subcommand(arguments)
                command.make_context(command.name, list(arguments))  # It parses, but runs nothing.
                build_recipe(check_settings(command, arguments))
                if command.name == "run" and arguments and re.fullmatch(r"\w[\w-]*", arguments[0]):
                    find_recipe(arguments[0])
            elif program.endswith("python") and arguments[0].endswith(".py"):
                assert arguments[0] in saved_files or (tiny.ROOT / arguments[0]).is_file()

    def test_synopses_and_sentences_name_real_commands_and_options(self, page):
        texts = [block.text for block in code_blocks(page) if block.language == "text"]
        lines = [line for text in texts for line in text.splitlines()]
        for mention in [*lines, *inline_code(page)]:
            if not mention.startswith("trueup "):
                continue
            command, arguments = find_subcommand(re.sub(r"[\[\]]", " ", mention).split()[1:])
            options = {"--help", *(option for parameter in command.params for option in parameter.opts)}
            assert {word for word in arguments if word.startswith("--")} <= options, mention
            check_settings(command, arguments)

    def test_recipes_are_valid(self, page, tmp_path):
        recipe = tmp_path / "recipe.yaml"
        for block in code_blocks(page):
            if block.language == "yaml":
                recipe.write_text(block.text, encoding="utf-8")
                build_recipe(read_settings(recipe))


# On the architecture page, a name such as `ppo.run` is a function and not a key.
@pytest.mark.parametrize("page", sorted({*MANUAL} - {DOCS / "architecture.md"}), ids=lambda page: page.name)
def test_sentences_name_real_keys(page):
    keys = describe_keys()
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    for code in inline_code(page):
        for key in re.findall(rf"(?<![\w./])(?:{sections})\.(?!py\b)[a-z_]+", code):
            assert key in keys


def anchors_in(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def local_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


@pytest.mark.parametrize("readme", ["README.md", "README.ko.md"])
def test_the_readme_links_to_every_page(readme):
    linked = {link.partition("#")[0] for link in local_links(tiny.ROOT / readme)}
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= linked
