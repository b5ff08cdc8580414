"""Renders the report from `page.html` and writes it. The file needs no network to open."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from trueup.configs.atomic import write_atomically
from trueup.configs.errors import UserError
from trueup.configs.recipe import PATH_KEYS
from trueup.configs.schema import describe_keys
from trueup.configs.stage_specs import SPECS
from trueup.pipeline.inspect.diff import differences
from trueup.pipeline.inspect.token_view import visible_token
from trueup.pipeline.report.figures import reward_model_figures, training_figures
from trueup.pipeline.report.run_view import RunView, view_run
from trueup.pipeline.run import guard_text, headline, summary, win_rates
from trueup.pipeline.run.fingerprints import detailed_key
from trueup.pipeline.run.formatting import duration, format_value
from trueup.pipeline.run.human_feedback import feedback_count_lines
from trueup.pipeline.run.run_folder import REPORT, is_report, is_run
from trueup.stages.engine.runtime.console import printable

TEMPLATE_FOLDER = Path(__file__).parent


def write_report(runs: list[Path], target: Path | None = None) -> Path:
    """Write the report of one run or the comparison of several, and return its path."""
    for run in runs:
        if not is_run(run):
            raise UserError(f"{run} is not a run folder. Give the --out of a run.")
    runs = list(dict.fromkeys(run.resolve() for run in runs))
    if target is None:
        target = runs[0] / REPORT if len(runs) == 1 else Path(REPORT)
    try:
        if target.exists() and not is_report(target):
            raise UserError(
                f"{target} is not a trueup report, so it is left as it is. Use 'trueup report --to FILE'."
            )
        write_atomically(target, _render(runs))
    except OSError as error:
        raise UserError(f"Cannot write {target} ({error.strerror}). Use 'trueup report --to FILE'.") from None
    return target


def _render(folders: list[Path]) -> str:
    runs = [
        view_run(folder, name, with_trace=len(folders) == 1)
        for folder, name in zip(folders, _short_names(folders), strict=True)
    ]
    script = (TEMPLATE_FOLDER / "page.js").read_text(encoding="utf-8")
    # The page's Content-Security-Policy allows only the script with this hash to run.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _template_environment().get_template("page.html")
    return template.render(
        runs=runs,
        training_figures=training_figures(runs),
        differing_settings=_differing_settings(runs),
        script=script,
        script_hash=script_hash,
    )


def _template_environment() -> Environment:
    loader = FileSystemLoader(TEMPLATE_FOLDER)
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "printable": printable,
        "sentence": _as_sentence,
        "format_value": format_value,
        "visible_token": visible_token,
        "duration": duration,
    }
    environment.globals |= {
        "guard_text": guard_text,
        "headline": headline,
        "summary": summary,
        "win_rates": win_rates,
        "specs": SPECS,
        "feedback_count_lines": feedback_count_lines,
        "reward_model_figures": reward_model_figures,
    }
    return environment


def _as_sentence(line: str) -> str:
    """Give a line of the terminal summary a capital letter and a full stop."""
    return printable(f"{line[:1].upper()}{line[1:]}.")


def _short_names(folders: list[Path]) -> list[str]:
    """Name each folder by the last parts of its path, using as few as tell the folders apart."""
    paths = [folder.parts[1:] for folder in folders]
    length = 1
    while len({parts[-length:] for parts in paths}) < len(set(paths)):
        length += 1
    return ["/".join(parts[-length:]) for parts in paths]


def _differing_settings(runs: list[RunView]) -> dict[str, list[Any]]:
    """Return each run's value of every recipe key that differs.

    A key that names files is shown by their hash, because their path may reveal someone's home folder.
    """
    recipe_keys = describe_keys()
    rows = {}
    for name, values in differences([run.manifests for run in runs], ("config", "inputs")).items():
        # The name is like "ppo config.steps" or "ppo inputs.ppo.data", or is only "ppo" if a run lacks it.
        stage, _, dotted_name = name.partition(" ")
        section, _, key = dotted_name.partition(".")
        if key not in recipe_keys and not detailed_key(key):
            key = f"{stage}.{key or section}".rstrip(".")
        if section != "config" or key not in PATH_KEYS:
            rows[key] = values
    return rows
