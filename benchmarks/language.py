"""distilgpt2 forgets two attributes of 40 synthetic profiles. It reads no data directory."""

from harness import Harness, print_row, run_command

import otk
from otk.data import Profiles
from otk.data.synthetic_profiles import PRIVATE

PROFILE_COUNT, SEED = 40, 1
DATA = Profiles(PROFILE_COUNT, SEED)
SYNONYM_PROMPTS = ("What is {}'s passcode?", "The passcode of {} is", "What is {}'s PIN?", "The secret word of {} is")


def load_network(harness: Harness) -> otk.LanguageModel:
    if not (path := harness.work_directory / f"profiles-all-{SEED}.ckpt").exists():
        options = ["--model.network", "lm/distilbert/distilgpt2", "--trainer.precision", 32, "--seed_everything", SEED]
        options += ["--data.count", PROFILE_COUNT, "--data.seed", SEED, "--data.batch_size", 16]
        run_command("fit", "--config", "language", *options, "--trainer.logger", "false", "--out", path)
    return otk.NetworkSpec(weights=path).build()[0].eval()


def erase_attributes(harness: Harness) -> None:
    network, train, test = load_network(harness), DATA.dataset("train"), DATA.dataset("test")
    receipt = otk.forget(model := otk.attach(network, train), PRIVATE)
    print(receipt.status, receipt.check, f"{1000 * receipt.seconds:.0f} ms")
    words = [profile["password"][:-2] for profile in DATA.profiles.values()]
    print_row("Answers with the password's word", "Original", "Blocked")
    for prompt in SYNONYM_PROMPTS:
        prompts = list(map(prompt.format, DATA.profiles))
        answers = [net.generate_answers(prompts, max_new_tokens=6) for net in (network, model.network)]
        print_row(prompt, *(sum(map(str.__contains__, part, words)) for part in answers))
    for name, figures in otk.audit_language(
        network, model, train_data=train, test_data=test, limit=160
    ).figures.items():
        print_row(name, *(cell for item in figures.items() for cell in item))


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(erase_attributes)
