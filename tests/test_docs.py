"""The manual's commands and snippets run, page by page and in order, on tiny data and without downloads."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import purge_cases
import pytest
import servers
import timm
import torch
import transformers
from language_fixtures import PROFILES, language_checkpoint  # noqa: F401
from torch.utils.data import DataLoader, Subset

import otk
from otk.cli import main
from otk.data import ImageFolder
from otk.proxy import base, detectors, exact, images, routing
from otk.unlearn import selection
from otk.unlearn.purge import optimizer, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRA_ARGUMENTS = {
    "otk fit --model my.": [],
    "otk fit": ["--model.pretrained", "false", "--trainer.max_steps", "1"],
    "otk attach --config exact": [
        "--model.network",
        "small_cnn",
        "--model.weights",
        "public.pt",
        "--trained_on_other_data",
    ],
    "otk benchmark": [
        "--seeds",
        "[0]",
        "--modes",
        '["knockout"]',
        "--methods",
        '["POURP"]',
        "--trainer.max_epochs",
        "1",
    ],
}


NOT_ERASED_COMMANDS = {
    # They await a purge.
    "otk unlearn --model my.Module --subjects user-42",
    "otk unlearn --subjects alice",
    "otk unlearn --ids train/red/17.png",
    # Knockout cannot erase scattered samples.
    "otk unlearn --samples pictures/train/cat/17.jpg some_folder/ deleted.csv",
    "otk unlearn --subjects alice bob --manifest people.csv",
}


def find_code_blocks(page):
    return re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def namespace(image_directory, checkpoint):
    """Create the files that the manual names, and return the variables that it assumes."""
    for split in ("train", "test"):
        for label, name in enumerate(["cat", "truck", *(f"x{n}" for n in range(8))]):
            Path("pictures", split, name).mkdir(parents=True)
            for index, file in enumerate(sorted(image_directory.glob(f"{split}/*/*"))[label::10]):
                shutil.copy(file, f"pictures/{split}/{name}/{index + 17}.jpg")
    for directory, source in (("new", "test/cat"), ("some_folder", "train/x0"), ("new_pictures/cat", "test/cat")):
        shutil.copytree(f"pictures/{source}", directory)
    shutil.copy("new/17.jpg", "new/a.png")
    Path("deleted.csv").write_text("file\npictures/train/x1/17.jpg\n")
    Path("people.csv").write_text("file,subject\npictures/train/x2/17.jpg,alice\npictures/train/x3/17.jpg,bob\n")
    data = ImageFolder("pictures")
    spec = otk.NetworkSpec("small_cnn", options={"width": 4}, classes=data.classes, image_size=8)
    net = otk.Classifier(spec).eval()
    data.preprocessing = net.spec.preprocessing
    torch.save(timm.create_model("resnet18", num_classes=10).state_dict(), "net.pt")
    torch.save(otk.NetworkSpec("small_cnn", classes=data.classes).build()[0].state_dict(), "public.pt")
    train, test = data.dataset("train"), data.dataset("test")
    return {
        "otk": otk,
        "image_directory": image_directory,
        "checkpoint": checkpoint,
        "net": net,
        "reference": net,
        "your_module": otk.Classifier(spec),
        "model": otk.attach(net, train),
        "train_data": train,
        "test_data": test,
        "some_data": Subset(train, [0]),
        "train_loader": DataLoader(train, 60),
        "test_loader": DataLoader(test, 60),
    }


def prepare_trained_files():
    options = ["--model.network", "small_cnn", "--model.image_size", "8", "--trainer.max_epochs", "2"]
    main(["fit", *options, "--data", "pictures/", "--out", "original.ckpt"])
    main(["attach", "--model.weights", "original.ckpt", "--data", "pictures/"])
    for path in ("a.pt", "b.pt", "reference.ckpt"):
        shutil.copy("original.ckpt", path)


def prepare_purge(namespace):
    """The page's purges must pass their checks, so its model must have something to lose."""
    shutil.copytree(namespace["image_directory"], "photos")
    Path("people.csv").write_text("file,subject\nphotos/train/red/03.png,alice\n")
    shutil.copy(namespace["checkpoint"], "original.ckpt")
    cases = purge_cases
    namespace |= {"net": cases.get_network(), "train_data": cases.TRAIN, "validation_data": cases.VALIDATION}
    namespace |= {"ids": cases.IDS, "subjects": cases.SUBJECTS, "train_loader": DataLoader(cases.TRAIN, 200)}
    namespace["your_module"] = otk.Classifier(cases.Network())


def prepare_language(checkpoint, namespace):
    net = otk.NetworkSpec(weights=checkpoint).build()[0]
    for part in (net.model, net.tokenizer):
        part.save_pretrained("my-model")
    Path("records").mkdir()
    for split in ("train", "test"):
        rows = "\n".join(map(json.dumps, PROFILES.generate_rows(split)))
        Path(f"records/{split}.jsonl").write_text(rows.replace(next(iter(PROFILES.profiles)), "Karl Garden"))
    namespace |= {
        "causal_model": transformers.AutoModelForCausalLM.from_pretrained("my-model"),
        "tokenizer": net.tokenizer,
    }


def run_otk(command):
    """Run a command of the manual, shortened if it is slow, and return its exit code."""
    extra_arguments = next((value for prefix, value in EXTRA_ARGUMENTS.items() if command.startswith(prefix)), [])
    try:
        main([*shlex.split(command, comments=True)[1:], *extra_arguments])
    except SystemExit as error:
        return error.code
    return 0


def run_shell_block(text):
    for line in text.replace("\\\n", "").splitlines():
        if line.startswith("curl"):
            output = subprocess.check_output(line.replace("curl", "curl --fail --noproxy '*'", 1), shell=True)
            assert "/requests/" not in line or json.loads(output)["ok"] == ("# recorded" not in line), output
        elif line.startswith(("rm ", "grep ")):
            subprocess.run(line, shell=True, check=True)
        elif line.startswith("otk "):
            assert run_otk(line.removesuffix(" &")) == (3 if line in NOT_ERASED_COMMANDS else 0), line
        else:
            assert not line or line.startswith(("#", "export ", "make ")), f"The test cannot run {line!r}."


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_commands_and_snippets_run(page, namespace, request, monkeypatch):
    if page.stem in ("audit", "baselines", "deployment"):
        prepare_trained_files()
    if page.stem == "purge":
        prepare_purge(namespace)
    if page.stem == "audit":
        with otk.editing("model.otk") as model:
            otk.forget(model, ["truck"])
    if page.stem == "generative":
        prepare_language(request.getfixturevalue("language_checkpoint"), namespace)
    monkeypatch.setenv("OTK_DELETE_TOKEN", "erase")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(base, "_PROXY_TYPES", base._PROXY_TYPES.copy())  # a snippet registers a mode
    ports = {"8000": servers.find_free_port(), "8001": servers.find_free_port()}
    with ExitStack() as stack:
        monkeypatch.setattr(
            "uvicorn.run", lambda app, port, **_: stack.enter_context(servers.serve_in_thread(app, port))
        )
        for language, text in find_code_blocks(page):
            if module_name := re.match(r"# (\w+)\.py\n", text):
                Path(f"{module_name[1]}.py").write_text(text)
                stack.callback(sys.modules.pop, module_name[1], None)
            elif language == "python":
                exec(text, namespace)
            else:
                run_shell_block(re.sub("800[01]", lambda port: str(ports[port[0]]), text))


def test_documented_constants_equal_the_source():
    pairs = re.findall(r"`([A-Z_]+)` [|(] ?([\d.e-]+)", (ROOT / "docs/architecture.md").read_text())
    documented = {name: float(value) for name, value in pairs}
    required = {name for module in (routing, selection) for name in vars(module) if name.isupper() and name != "F"}
    assert required <= documented.keys()
    constants = vars(routing) | vars(selection) | vars(exact) | vars(run) | vars(optimizer)
    constants |= vars(images) | vars(detectors)
    assert documented == {name: constants[name] for name in documented}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
