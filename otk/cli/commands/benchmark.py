"""`otk benchmark`."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning import Trainer

from otk.cli.formatting import Report, create_table
from otk.cli.resolvers import complete_spec, configure_data, create_test_loader
from otk.data import LabelledData
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.tasks.training import Training
from otk.unlearn.benchmark import runner, summary
from otk.unlearn.benchmark.scenario import Scenario
from otk.unlearn.methods import Method
from otk.utilities.trainer import launch_processes

_select_printed_columns = itemgetter(0, 1, 2, 3, -3)


def run_benchmark(
    trainer: Trainer,
    trainer_options: Mapping[str, Any],
    model: NetworkSpec,
    data: LabelledData,
    training: Training,
    scenarios: list[dict[str, Any]] | None = None,
    methods: list[str | dict[str, Any]] | None = None,
    modes: Sequence[str] = ("knockout",),
    seeds: Sequence[int] = (0,),
    out: Path = Path("benchmark"),
) -> Report:
    """Compare methods over requests and seeds. Run it again to resume.

    Args:
        scenarios: The forget sets. Each has classes or subjects (with tune_on), draw or share, and may be sequential.
        methods: Methods that edit weights, each a name, or a class_path with init_args.
        modes: The proxy modes to compare with them.
        seeds: One original is trained per seed.
        out: The directory for the tables, and for the models and results that a later run reuses. All ranks must
            share it.
    """
    spec = complete_spec(model, data).build()[1]
    configure_data(data, spec)
    create_test_loader(data)  # fails before training if there are no test samples
    if spec.task not in runner.BENCHMARKS:
        raise OTKError(f"A benchmark supports classifiers and language models, and not {spec.network}.")
    entries = [*modes, *(parse_item(Method, item) for item in methods or [])]
    with launch_processes(trainer) as context:
        trial_type, device = runner.BENCHMARKS[spec.task][0], trainer.strategy.root_device
        trials = [
            trial_type(spec, training, data, trainer_options, seed, out / "models", device, context) for seed in seeds
        ]
        results = runner.run_benchmark(trials, entries, [parse_item(Scenario, item) for item in scenarios or []], out)
        summary_path = context.run_on_rank_zero(lambda: summary.write_summary(results, out))
    view: list[Any] = []
    for title, (header, *rows) in summary.create_tables(results).items():
        view += [title, create_table(_select_printed_columns(header), map(_select_printed_columns, rows))]
    return Report(results, [*view, f"The full tables are in {summary_path}"])


def parse_item(item_type: type, item: Any) -> Any:
    """Parse a list item separately: within a list, jsonargparse would merge it with an earlier config's item."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--item", type=item_type)
    try:
        # With its defaults filled in, a method would treat every setting as explicit, and none would be tuned.
        return parser.instantiate_classes(parser.parse_object({"item": item}, defaults=item_type is not Method)).item
    except ArgumentError as error:
        raise OTKError(f"Bad {item_type.__name__.lower()} {item}: {error}") from error
