"""The baselines at a purge's budget. Each is tuned on one request, and reported on another."""

from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
from calibration_models import Setting, augment_images
from harness import print_row
from purge_trial import Trial, to_channels_last
from torch import Tensor, nn

from otk.unlearn.methods import CT, MSG, SCRUB, Finetune, Method, NegGradPlus, SalUn

EPOCHS, BUDGETS = 4, (1, 2, 4, 8)
CANDIDATES = [
    [Finetune(lr=lr) for lr in (0.005, 0.02, 0.05, 0.1)],
    [
        SCRUB(lr=lr, forget_epochs=count, milestones=(3,), batch_size=64)
        for lr in (0.005, 0.02, 0.06)
        for count in (1, 2)
    ],
    [SalUn(lr=lr, share=share, batch_size=64) for lr in (0.005, 0.02, 0.06) for share in (0.5, 0.8)],
    [NegGradPlus(beta, lr=lr, batch_size=64) for lr in (0.03, 0.2) for beta in (0.8, 0.9, 0.97)],
    [MSG(fraction, lr=lr) for lr in (0.02, 0.1, 0.25) for fraction in (0.3, 0.6)],
    [CT(lr=lr) for lr in (0.005, 0.02, 0.05, 0.15)],
]
"""All get the same number of passes over the retained data. Their passes over the forget set are not counted."""


class Augmentation(nn.Module):
    """Gives a method the crops and flips that the purge has."""

    def forward(self, images: Tensor) -> Tensor:
        return augment_images(images) if self.training else images


def run_method(trial: Trial, method: Method, epochs: int) -> dict[str, float]:
    method = replace(
        method, epochs=epochs, **{"milestones": (max(1, epochs * 3 // 4),)} if isinstance(method, SCRUB) else {}
    )

    def compute_result() -> dict[str, float]:
        network = nn.Sequential(Augmentation(), to_channels_last(trial.setting.load_model())).eval()
        try:
            return trial.measure_network(method(network, trial.train_data, samples=trial.forget_mask).model)
        except ValueError:  # it diverged
            return {"accuracy": 0.0, "auc": 0.5}

    return trial.load_or_compute(repr(method).replace(" ", ""), compute_result)


def run_retraining(trial: Trial, epochs: int) -> dict[str, float]:
    def compute_result() -> dict[str, float]:
        network = trial.setting.build_network()
        trial.setting.train_network(network, ~trial.forget_mask, replace(trial.setting.recipe, epochs=epochs), seed=0)
        return trial.measure_network(network)

    return trial.load_or_compute(f"retraining-{epochs}", compute_result)


def tune_methods(setting: Setting) -> list[Method]:
    """Choose the least advantage within a point of the purge's accuracy, or else the best accuracy."""
    trial = Trial(replace(setting, name="cnn-small", stride=12, width=16), "mixed9")
    min_accuracy = trial.run_purge(EPOCHS, 0)["accuracy"] - 0.01

    def rank_method(method: Method) -> tuple[float, float]:
        result = run_method(trial, method, EPOCHS)
        return max(0, min_accuracy - result["accuracy"]), abs(trial.compute_advantage_left(result["auc"]))

    return [min(methods, key=rank_method) for methods in CANDIDATES]


def compare_baselines(setting: Setting) -> None:
    trial = Trial(setting, "mixed2")
    results = {
        repr(replace(method, epochs=EPOCHS)): run_method(trial, method, EPOCHS) for method in tune_methods(setting)
    }
    results |= {"retraining for the budget": run_retraining(trial, EPOCHS)}
    results |= {f"purge, seed {seed}": trial.run_purge(EPOCHS, seed) for seed in range(3)}
    print_row("Method", "Accuracy", "Advantage left")
    for name, result in ({"original": trial.original, "retrained": trial.retrained} | results).items():
        print_row(name, result["accuracy"], trial.compute_advantage_left(result["auc"]))


def plot_budgets(setting: Setting) -> None:
    trial = Trial(setting, "mixed2")
    curves = {"purge": [trial.run_purge(epochs, 0) for epochs in BUDGETS]}
    curves |= {type(m).__name__: [run_method(trial, m, epochs) for epochs in BUDGETS] for m in tune_methods(setting)}
    curves["retraining for the budget"] = [run_retraining(trial, epochs) for epochs in BUDGETS]
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    budgets = [100 * epochs / setting.recipe.epochs for epochs in BUDGETS]
    for name, results in curves.items():
        style = {"color": "black", "linewidth": 2.5} if name == "purge" else {"linewidth": 1.2}
        left.plot(budgets, [100 * trial.compute_advantage_left(r["auc"]) for r in results], ".-", label=name, **style)
        right.plot(budgets, [100 * result["accuracy"] for result in results], ".-", **style)
    for axes, label, level in (
        (left, "Attack's advantage left, %", 0),
        (right, "Test accuracy, %", trial.retrained["accuracy"]),
    ):
        axes.axhline(100 * level, color="gray", linestyle="--", label="full retraining" if axes is left else None)
        axes.set(xscale="log", xlabel="Budget, % of the training", ylabel=label)
        axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(Path(setting.work_directory, "budgets.png"), dpi=100)
