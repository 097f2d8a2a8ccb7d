"""Count how often the audit rejects an honest retraining, and how often it accepts a model that only hides the data."""

from collections import Counter, defaultdict

from calibration_fakes import HELD_OUT_KINDS, create_fakes
from calibration_models import REFERENCE_COUNT, Setting, parse_settings
from torch.utils.data import TensorDataset

import otk
from otk.unlearn.audit.features import Features

DESIGN_REQUESTS = {"digits": ("class3", "scattered0"), "cnn-small": ("class9", "scattered0")}
"""The verdict rule was designed on these: all retrainings of the digits, and the first two of the CNN."""
OUTCOMES = {
    "consistent with retraining": "accepted",
    "forgotten at the output only": "rejected",
    "not forgotten": "rejected",
    "damaged": "damaged",
    "inconclusive": "inconclusive",
}


def extract_model(setting: Setting, request: str | None = None, role: str = "original", index: int = 0) -> Features:
    data = TensorDataset(*setting.data[:2]), TensorDataset(*setting.data[2:])
    return otk.extract(setting.load_model(request, role, index), *data)


def audit_request(setting: Setting, request: str, original: Features, counts: dict[str, Counter[str]]) -> None:
    """Add the outcome for each retraining and each fake to `counts`."""
    references = [extract_model(setting, request, "reference", index) for index in range(REFERENCE_COUNT)]
    retrainings = [extract_model(setting, request, "retraining", index) for index in range(setting.retraining_count)]
    models = {f"retraining {index}": view for index, view in enumerate(retrainings)}
    models |= create_fakes(setting, request, original, retrainings[0])
    indices = setting.get_forget_mask(request).nonzero().flatten()
    report = otk.audit(original, models, references, samples=indices)
    scope = f"{setting.name}, {request[:-1]}"
    for index, name in enumerate(models):
        if name.startswith("retraining"):
            was_seen = request in DESIGN_REQUESTS.get(setting.name, ()) and (setting.name == "digits" or index < 2)
            recipe = "same recipe" if index % 2 == 0 else "other recipe"
            groups = [f"retrainings: {group}" for group in ("all", scope, recipe, "design" if was_seen else "held out")]
        else:
            groups = [f"fakes: {scope}", f"fakes: {'held out' if name in HELD_OUT_KINDS else 'design'}, {name}"]
        for group in groups:
            counts[group][OUTCOMES[report[name].verdict]] += 1
        if OUTCOMES[report[name].verdict] != ("accepted" if name.startswith("retraining") else "rejected"):
            print(f"{setting.name}, {request}, {name}: {report[name].verdict}. {report[name].reason}", flush=True)
    for key in ("calibrated_auc", "calibrated_auc_hardest", "rmia_auc_hardest") if "class" not in request else ():
        values = [report.figures[name][key] for name in ("original", *list(models)[: len(retrainings)])]
        print(f"{scope}, {key}: original {values[0]:.2f}, retrainings {min(values[1:]):.2f} to {max(values[1:]):.2f}")


if __name__ == "__main__":
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for setting in parse_settings(__doc__):
        original = extract_model(setting)
        for request in setting.requests:
            audit_request(setting, request, original, counts)
    columns = list(dict.fromkeys(OUTCOMES.values()))
    print("| Models |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for group, outcomes in sorted(counts.items()):
        print(f"| {group} |", " | ".join(str(outcomes[column]) for column in columns), "|")
