"""Start-up, help and imports, in fresh processes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import otk
from otk.cli import COMMANDS, main


def test_demo_ignores_user_modules_with_same_names():
    for name in ("metrics", "callbacks", "configs", "unlearn"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong module')")
    process = subprocess.run([sys.executable, "-m", "otk", "demo"], capture_output=True, text=True, check=True)
    rows = {
        name: list(map(float, values.split()))
        for name, values in re.findall(r"\n (\w+)((?: +[01]\.\d\d){3})", process.stdout)
    }
    assert rows["blocked"][2] > 0.7 and rows["purged"][2] < 0.6 and rows["purged"][0] > rows["reference"][0] - 0.04
    assert Path("otk-demo/audit.html").exists()
    assert otk.load("otk-demo/model.otk").erased_classes == [7]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_commands_import_no_unused_library(image_directory, checkpoint):
    code = (
        "import sys; from otk.cli import main\n"
        f"main(['attach', '--model.weights', {str(checkpoint)!r}, '--data', {str(image_directory)!r}])\n"
        "main(['unlearn', '--classes', 'red']); main(['inspect'])\n"
        "sys.exit(' '.join({'timm', 'transformers', 'matplotlib', 'torchvision', 'fastapi'} & set(sys.modules)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_help_imports_no_torch_and_exists_for_every_command(capsys):
    code = "import sys; from otk.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    assert "unlearn" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert "--json" in capsys.readouterr().out


def test_data_and_methods_resolve_by_name_in_fresh_process():
    arguments = ["unlearn", "--data", "Profiles", "--method", "SSD", "--print_config"]
    process = subprocess.run([sys.executable, "-m", "otk", *arguments], capture_output=True, text=True, check=True)
    config = yaml.safe_load(process.stdout)
    assert [config[key]["class_path"].rpartition(".")[2] for key in ("data", "method")] == ["Profiles", "SSD"]
