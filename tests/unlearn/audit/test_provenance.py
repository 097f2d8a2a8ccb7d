"""The hashes and receipts that a report names."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

from audit_cases import DATA, get_features, get_report
from blobs import GROUP, create_proxied_model, get_network, select_samples

import otk
from otk.unlearn.audit.provenance import collect_provenance

FIXTURES = Path(__file__).parents[2] / "fixtures/format_1"


def test_hashes_depend_on_content_only():
    (features := get_features(get_network())).save("features.npz")
    (edited := copy.deepcopy(get_network()))[-1].bias.data[0] += 1
    models = {
        "network": get_network(),
        "pair": (get_network()[:-1], get_network()[-1]),
        "proxied": create_proxied_model(),
        "edited": edited,
    }
    models |= {"features": features, "file": "features.npz", "shifted": replace(features, logits=features.logits + 1)}
    hashes = {name: model.hash for name, model in collect_provenance(models).models.items()}
    assert hashes["network"] == hashes["pair"] == hashes["proxied"] != hashes["edited"]
    assert hashes["features"] == hashes["file"] != hashes["shifted"]


def test_requests_match_the_receipts_and_exclude_additions():
    model = create_proxied_model(mode="exact")
    receipt = otk.forget(model, samples=select_samples(GROUP == 4), reference="ticket 7")
    otk.add(model, DATA["test_data"])
    record = collect_provenance({"model": model}).models["model"]
    (request,) = record.requests
    assert (request.request_id, request.time, request.reference) == (receipt.request_id, receipt.time, "ticket 7")
    assert (request.status, request.scope, request.removed) == ("erased", "exact", int((GROUP == 4).sum()))
    assert request.ok and record.last_receipt_hash == model.proxy.history[-1]["hash"] != request.receipt_hash


def test_format_1_receipts_are_identified_by_their_hash():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    model = otk.load("knockout.otk")
    request, entry = collect_provenance({"model": model}).models["model"].requests[0], model.proxy.history[0]
    assert (request.request_id, request.time) == (entry["hash"], entry["time"])
    assert request.reference is None and request.scope is None


def test_json_and_html_name_the_version_hashes_and_requests():
    html = get_report().save("out").read_text()
    provenance = json.loads(Path("out/audit.json").read_text())["provenance"]
    models = provenance["models"]
    expected = [provenance["time"][:10], f"OTK {otk.__version__}", *(model["hash"] for model in models.values())]
    expected += [models["proxy"]["last_receipt_hash"], models["proxy"]["requests"][0]["request_id"]]
    assert len(models) == 7 and all(text in html for text in expected)
