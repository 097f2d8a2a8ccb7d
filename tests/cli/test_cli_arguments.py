"""The syntax of options and config files."""

from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml

from otk.cli import main


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_accepts_windows_encodings(cli, image_directory, checkpoint, encoding):
    text = f"# Données\r\nproxy: modèle.otk\r\nmodel:\r\n  weights: {checkpoint}\r\n"
    Path("attach.yaml").write_bytes(text.encode(encoding))
    assert cli("attach", "--config", "attach.yaml", "--data", image_directory)["file"] == "modèle.otk"


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        ("unlearn --classes a b --dry_run --classes c", "classes", ["a", "b", "c"]),
        ("unlearn --classes [a,b] --classes=c --classes [d]", "classes", ["a", "b", "c", "d"]),
        ('unlearn --config {"classes":["a"]} --classes b', "classes", ["b"]),
        ("unlearn --subjects 007 7 null", "subjects", ["007", "7", "null"]),
        ("unlearn --reference T-1", "reference", "T-1"),
        ("unlearn --dry_run --classes a", "dry_run", True),
        ("unlearn --dry_run false", "dry_run", False),
        ("audit --reference a.pt b.pt --reference c.pt", "reference", ["a.pt", "b.pt", "c.pt"]),
        ('audit --config {"reference":"a.pt"}', "reference", "a.pt"),
        ("fit --model.pretrained --model.mean 0.5 -0.25 1", "model.mean", [0.5, -0.25, 1]),
        ("fit --model.pretrained", "model.pretrained", True),
        ("fit --data.augment --data some/directory", "data.init_args.augment", True),
        ("fit --data.augment --data some/directory", "data.init_args.root", "some/directory"),
        ("fit --data Digits --data.exclude 1 2 --data.exclude 3", "data.init_args.exclude", ["1", "2", "3"]),
        ("attach -c exact", "mode", "exact"),
    ],
)
def test_shell_syntax_sets_option(arguments, key, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*arguments.split(), "--print_config"])
    assert reduce(getitem, key.split("."), yaml.safe_load(capsys.readouterr().out)) == expected
