"""Retraining, the reference for all other methods."""

from dataclasses import dataclass

from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job
from otk.unlearn.retraining import retrain_model


@dataclass(frozen=True)
class Retrain(Method):
    """Runs the original's recipe on the retained data, from the original's initial weights."""

    epochs: float | None = None
    """Compress the recipe's schedule into this budget, as a control for a method that costs as much."""

    access = ("recipe", "retained data", "labels")

    def edit(self, job: Job) -> None:
        indices = job.retain_indices.tolist()
        model = retrain_model(job.original_net, job.train_data, indices, None, self.epochs, **job.trainer_options)
        job.net.load_state_dict(model.state_dict())
