"""The Audit callback."""

from pathlib import Path

from blobs import TEST_X, TEST_Y, X, Y, create_dataset, create_proxied_model, train_network
from lightning.pytorch.loggers import CSVLogger
from lightning_fixtures import TEST_LOADER, create_trainer

from otk.callbacks import Audit, Erasure


def test_audit_reports_after_erasure():
    audit = Audit(
        create_dataset(X, Y),
        create_dataset(TEST_X, TEST_Y),
        out="report",
        reference=train_network(X[Y != 2], Y[Y != 2]),
    )
    run = CSVLogger("logs")
    create_trainer(audit, Erasure(classes=[2]), logger=run).test(create_proxied_model(), TEST_LOADER, verbose=False)
    assert audit.report["original"].verdict == "not forgotten"
    assert audit.report["unlearned"].figures["forget_accuracy"].value == 0
    assert "audit/cka_forget" in Path(run.log_dir, "metrics.csv").read_text() and Path("report/audit.html").exists()
