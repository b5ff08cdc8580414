"""Words what the guard did in an aligning stage, from the stage's metrics."""

from trueup.pipeline.run.win_rates import Metrics


def guard_lines(metrics: Metrics) -> list[str]:
    """Say when the guard went back or stopped and why, and then which model it kept and why."""
    lines = [
        f"went back at step {recovery['step']:,} to {_model_of(recovery['back_to'])}: {recovery['reason']}"
        for recovery in metrics.get("recoveries", ())
    ]
    if metrics["stopped"]:
        lines.append(f"stopped at step {metrics['steps']:,}: {metrics['stopped']}")
    last_step: int = metrics["steps"]
    kept_step = metrics.get("kept_step", last_step)
    if kept_step == last_step:
        return [*lines, "kept the last step"] if lines else []
    kept = f"kept {_model_of(kept_step)}"
    last_check = _last_check(metrics)
    if reason := last_check.get("fault") or last_check.get("doubt"):
        kept += f", because no later check passed; at step {last_check['step']:,}, {reason}"
    elif last_check.get("step") == kept_step:
        kept += ", the last that was checked"
    return [*lines, kept]


def guard_cause(metrics: Metrics) -> str | None:
    """The fault that made the guard step in first, or else the reason why it kept the SFT model."""
    if recoveries := metrics.get("recoveries"):
        return str(recoveries[0]["reason"])
    if metrics["stopped"]:
        return str(metrics["stopped"])
    last_check = _last_check(metrics)
    return last_check.get("fault") or (last_check.get("doubt") if metrics.get("kept_step") == 0 else None)


def _model_of(step: int) -> str:
    return f"step {step:,}" if step else "the SFT model"


def _last_check(metrics: Metrics) -> Metrics:
    return dict(metrics["checks"][-1]) if metrics.get("checks") else {}
