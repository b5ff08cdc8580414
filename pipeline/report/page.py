"""`trueup report`: one HTML file about a run, or about several. It needs no network to open."""

import base64
import gc
import hashlib
import json
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from trueup.configs.errors import UserError
from trueup.configs.recipe import PATH_KEYS, SAVED_NAME, SCORER_KEYS, build_recipe, read_settings, settings_of
from trueup.configs.schema import ALIGNING, STANDALONE, describe_keys
from trueup.configs.scorers import split_chat
from trueup.pipeline.inspect.curves import curve, curve_names
from trueup.pipeline.inspect.diff import differences
from trueup.pipeline.inspect.status import IN_DOUBT, Item, survey
from trueup.pipeline.inspect.token_view import take_look, visible
from trueup.pipeline.report import charts
from trueup.pipeline.run import summary
from trueup.pipeline.run.fingerprints import detailed_key
from trueup.pipeline.run.formatting import shown
from trueup.pipeline.run.human_feedback import people, people_lines
from trueup.pipeline.run.privacy import path_from, public_name, public_text
from trueup.pipeline.run.run_folder import REPORT, finished_stages, is_report, is_run, last_policy
from trueup.stages.engine.runtime.console import printable

HERE = Path(__file__).parent
LOOK = ".look.json"
POINTS, ANSWERS_ON_THE_WAY = 150, 6
TITLES = {
    "loss": "Loss",
    "accuracy": "Training accuracy",
    "reward": "Reward",
    "kl": "KL, nats",
    "length": "Answer length, tokens",
}


def write_report(runs: list[Path], target: Path | None = None) -> Path:
    for run in runs:
        if not is_run(run):
            raise UserError(f"{run} is not a run folder. Give the --out of a run.")
    runs = list(dict.fromkeys(run.resolve() for run in runs))
    target = target or (runs[0] / REPORT if len(runs) == 1 else Path(REPORT))
    draft = target.with_name(f".{target.name}.new")
    try:
        if target.exists() and not is_report(target):
            raise UserError(f"{target} is not trueup's, and is left as it is. Use 'trueup report --to FILE'.")
        draft.write_text(_page(runs), encoding="utf-8", errors="replace")
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UserError(f"Cannot write {target} ({error.strerror}). Use 'trueup report --to FILE'.") from None
    return target


def _page(folders: list[Path]) -> str:
    names = _short_names(folders)
    runs = [_run(folder, name, len(folders) == 1) for folder, name in zip(folders, names, strict=True)]
    script = (HERE / "page.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text": printable,
        "shown": shown,
        "visible": visible,
        "duration": summary.duration,
    }
    environment.globals |= {"summary": summary, "people_lines": people_lines, "colours": charts.COLOURS}
    return environment.get_template("page.html").render(
        runs=runs,
        curves=_curves(runs),
        settings=_settings(runs),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _short_names(folders: list[Path]) -> list[str]:
    """The last parts of each folder's path, as few as tell them apart."""
    length = 1
    while len({folder.parts[1:][-length:] for folder in folders}) < len({own.parts[1:] for own in folders}):
        length += 1
    return ["/".join(folder.parts[1:][-length:]) for folder in folders]


def _public(item: Item) -> Item:
    """A stage without the error messages and judges' URLs that may be in its status and its inputs."""
    why = public_text(item.why)
    if why.startswith(IN_DOUBT):
        why = f"{IN_DOUBT}, and 'trueup inspect' says why"
    inputs = dict(item.manifest.get("inputs", {}))
    for key, value in inputs.items():
        if isinstance(value, str) and split_chat(value):
            inputs[key] = f"{public_name(value)}@{hashlib.sha256(value.encode()).hexdigest()}"
    return replace(item, why=why, manifest=item.manifest | {"inputs": inputs})


def _run(folder: Path, name: str, alone: bool) -> dict[str, Any]:
    items = [_public(item) for item in survey(folder)]
    done = {item.name: item for item in items if item.finished}
    reward = done["reward"].manifest["metrics"] if "reward" in done else {}
    figures = {}
    if reward.get("scores"):
        figures["scores"] = charts.histograms(list(zip(*reward["scores"], strict=True)), "score")
        points = [[own[key] for own in reward["calibration"]] for key in ("confidence", "accuracy")]
        figures["calibration"] = charts.lines(
            [(charts.COLOURS[0], points[0], points[1])], "confidence", diagonal=True
        )
    rows = {item.name: row for row, item in reversed(list(enumerate(items)))}
    return {
        "name": name,
        "stages": items,
        "manifests": {stage: item.manifest for stage, item in done.items()},
        "aligned": [done[stage] for stage in ALIGNING if stage in done],
        "aside": [done[stage] for stage in STANDALONE if stage in done],
        "edges": [
            (rows[p], row)
            for row, item in enumerate(items)
            for p in item.manifest.get("parents", ())
            if p in rows
        ],
        "longest": max((item.manifest["metrics"]["seconds"] for item in done.values()), default=0) or 1,
        "on_the_way": {
            item.name: way for item in items if item.name in ALIGNING and (way := _on_the_way(item))
        },
        "people": people(folder, {stage: item.manifest for stage, item in done.items()}),
        "reward": reward,
        "figures": figures,
        "look": _look(folder) if alone else None,
        "command": _command(folder),
    }


def _settings(runs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """What differs, by key. An input shows as its hash, since its path may name someone's home folder."""
    rows = {}
    for name, values in differences([run["manifests"] for run in runs], ("config", "inputs")).items():
        stage, _, place = name.partition(" ")
        part, _, key = place.partition(".")
        if key not in describe_keys() and not detailed_key(key):
            key = f"{stage}.{key or part}".rstrip(".")
        if part != "config" or key not in PATH_KEYS:
            rows[key] = values
    return rows


def _curves(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A chart for each stage's loss, and one for each measure of all the stages that sample."""
    found: dict[tuple[str, str], list[tuple[str, Any]]] = {}
    methods = {item.name for run in runs for item in run["stages"] if item.name in ALIGNING}
    for run in runs:
        for item in run["stages"]:
            words = [run["name"]] if len(runs) > 1 else []
            words += [item.name] if item.name in methods and len(methods) + (len(runs) == 1) > 1 else []
            label = " ".join(words + [f"({item.status})"] * (not item.finished))
            names = curve_names(item.log)
            for name in names:
                title = TITLES[name] if "kl" in names else f"{item.name}: {TITLES[name].lower()}"
                found.setdefault((title, "step"), []).append((label, curve(item.log, "step", name, POINTS)))
            # DPO samples only when the guard looks.
            log = item.log if "kl" in names else item.manifest.get("metrics", {}).get("checks", [])
            if (points := curve(log, "kl", "reward", POINTS))[0]:
                found.setdefault(("Reward against KL", "KL, nats"), []).append((label, points))
    labels = list(dict.fromkeys(label for own in reversed(found.values()) for label, _ in own if label))
    colours = {label: charts.COLOURS[index % len(charts.COLOURS)] for index, label in enumerate(labels)}
    return [
        {
            "title": title,
            "legend": [(label, colours[label]) for label, _ in own if label],
            "svg": charts.lines(
                [(colours.get(label, "#475569"), xs, ys) for label, (xs, ys) in own], x, dots=x != "step"
            ),
        }
        for (title, x), own in found.items()
    ]


def _on_the_way(item: Item) -> list[dict[str, Any]]:
    """The guard's answers to one prompt, or else some of the training answers."""
    lines = item.manifest.get("metrics", {}).get("checks") or [line for line in item.log if "sample" in line]
    last = len(lines) - 1
    places = {last * index // (ANSWERS_ON_THE_WAY - 1) for index in range(ANSWERS_ON_THE_WAY)}
    return [lines[place] for place in sorted(places)] if lines else []


def _look(run: Path) -> dict[str, Any] | None:
    """A look into the run's last model. It is kept, since loading a model takes the longest by far."""
    if not (policy := last_policy(run)):
        return None
    manifest = finished_stages(run)[policy.name]
    with suppress(OSError, ValueError, KeyError):
        if (kept := json.loads((run / LOOK).read_bytes()))["fingerprint"] == manifest["fingerprint"]:
            return dict(kept)
    samples = manifest["metrics"].get("samples")
    prompt = (
        samples[0]["prompt"][-200:]
        if samples
        else "Once upon a time"
        if policy.name == "pretrain"
        else "Hello!"
    )
    gc.collect()  # the stage's own models
    try:
        look = take_look(policy, prompt) | {"stage": policy.name, "fingerprint": manifest["fingerprint"]}
    except (UserError, RuntimeError) as error:  # such as too little memory; the rest is still worth having
        return {"failure": public_text(str(error).replace(str(run), run.name))}
    with suppress(OSError):
        (run / LOOK).write_text(json.dumps(look), encoding="utf-8")
    return look


def _command(run: Path) -> list[str]:
    """The settings that are not defaults, with paths from the run folder, so that no home folder shows."""
    try:
        settings = settings_of(
            build_recipe(read_settings(run / SAVED_NAME)), lambda path: path_from(run, path)
        )
    except UserError:
        return [SAVED_NAME]
    settings |= {key: _without_urls(settings[key]) for key in SCORER_KEYS}
    defaults = describe_keys()
    return [
        shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
        for key, value in settings.items()
        if value != defaults[key][0] and key != "about"
    ]


def _without_urls(scoring: Any) -> Any:
    """The value of a scorer key, with a placeholder for each judge's URL."""
    if isinstance(scoring, list):
        return [_without_urls(term) for term in scoring]
    if isinstance(scoring, dict):
        return scoring | {"path": _without_urls(scoring["path"])}
    _, url = split_chat(scoring or "") or (None, None)
    return f"{public_name(scoring)}@URL" if url else scoring
