"""Write the input files of the data tests."""

from pathlib import Path

from PIL import Image


def write_images(*names):
    paths = [Path(name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4), (9, 99, 199)).save(path)
    return paths


def write_file(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_table(content, name="table.csv"):
    return write_file(name, content)
