"""Which parameters set the fastest trials apart from the rest, by Optuna's PED-ANOVA."""

from collections.abc import Sequence

from warptune._format import format_value
from warptune.records import Scalar, Trial

FEWEST_TRIALS = 8


def varied_parameters(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """Those that took several values, with the values in order."""
    seen: dict[str, dict[str, Scalar]] = {}
    for trial in trials:
        for name, value in trial.config.items():
            seen.setdefault(name, {})[format_value(value)] = value
    return {
        name: sorted(values, key=lambda text: _place(values[text])) for name, values in seen.items() if len(values) > 1
    }


def importances(trials: Sequence[Trial]) -> dict[str, float]:
    """Shares that sum to 1, the largest first. Empty while too few trials have passed."""
    passed = [trial for trial in trials if trial.time_us]
    if len(passed) < FEWEST_TRIALS or not (varied := varied_parameters(passed)):
        return {}
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    choices = {name: optuna.distributions.CategoricalDistribution(values) for name, values in varied.items()}
    study = optuna.create_study()
    for trial in passed:
        values = {name: format_value(value) for name, value in trial.config.items() if name in varied}
        own = {name: choices[name] for name in values}
        study.add_trial(optuna.trial.create_trial(params=values, distributions={**own}, value=trial.time_us))
    return optuna.importance.get_param_importances(study, evaluator=optuna.importance.PedAnovaImportanceEvaluator())


def _place(value: Scalar) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
