"""`otk serve` in its own processes."""

import shutil
from pathlib import Path

import pytest
import servers
from servers import create_client
from serving_fixtures import (
    create_uploads,
)


def test_remote_operator_matches_local_erasure(cli, image_directory, checkpoint, monkeypatch):
    shutil.copy(checkpoint, "weights.ckpt")
    cli("attach", "--model.weights", "weights.ckpt", "--data", image_directory)
    Path("operator").mkdir()
    shutil.copy("model.otk", "operator/model.otk")  # it now names weights that are not there
    group, test_paths = (
        sorted((image_directory / "train/green").iterdir())[:25],
        sorted(image_directory.glob("test/*/*")),
    )
    local = [cli("unlearn", "--classes", "red"), cli("unlearn", "--samples", *group, code=3)]
    expected = cli("predict", "--proxy", "model.otk", "--inputs", *test_paths)
    with (
        servers.serve_in_subprocess("--role", "provider", "--model.weights", "weights.ckpt") as provider_url,
        servers.serve_in_subprocess("--provider", provider_url, cwd="operator") as url,
    ):
        responses = [
            create_client(url, "erase").post("/requests/classes", json={"classes": ["red"]}).json(),
            create_client(url, "erase").post("/requests/pictures", files=create_uploads(*group)).json(),
        ]
        served = create_client(url, "see").post("/predictions/pictures", files=create_uploads(*test_paths)).json()
        monkeypatch.chdir("operator")
        monkeypatch.setenv("OTK_PROVIDER_TOKEN", "lend")
        from_cli = cli("predict", "--provider", provider_url, "--inputs", *test_paths)
        assert cli("unlearn", "--provider", provider_url, "--classes", "green")["removed"] == 15
        assert len(create_client(url, "erase").get("/receipts").json()) == 3
    assert [(a["receipt"]["status"], a["receipt"]["removed"]) for a in responses] == [
        (r["status"], r["removed"]) for r in local
    ]
    assert local[1]["retired_tokens"] and "red" not in {row["class"] for row in served}
    for outputs in (served, from_cli):
        assert [row["class"] for row in outputs] == [row["class"] for row in expected]
        assert [row["probability"] for row in outputs] == pytest.approx([r["probability"] for r in expected], abs=1e-4)
    assert {path.name for path in Path().iterdir()} == {"model.otk", "model.otk.lock"}


def test_every_worker_keeps_an_erasure_that_one_of_them_acknowledged(cli, image_directory, checkpoint):
    cli("attach", "--model.weights", checkpoint, "--data", image_directory)
    original = Path("model.otk").read_bytes()
    uploads = [("pictures", (image_directory / "test/red/00.png").read_bytes())]
    with servers.serve_in_subprocess("--workers", 2) as url:
        servers.create_client(url, "erase").post("/requests/classes", json={"classes": ["red"]}).raise_for_status()
        Path("model.otk").write_bytes(original)
        for _ in range(40):  # each connection goes to either worker
            with servers.create_client(url, "see") as http_client:
                assert http_client.post("/predictions/pictures", files=uploads).json()[0]["class"] != "red"
                assert http_client.get("/health").json()["status"] == "conflict"
