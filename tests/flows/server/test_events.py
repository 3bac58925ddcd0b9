"""Each version is announced as a Prefect asset."""

from pathlib import Path

import numpy as np
import pytest
from prefect import flow
from prefect.assets import Asset, materialize
from prefect.settings import temporary_settings

import tensorprep as tp
from tensorprep.flows.server.events import asset_key
from tests.helpers import cli_json, eventually

MADE, READ = "prefect.asset.materialization.succeeded", "prefect.asset.referenced"


def events(server, kind, key, count):
    about = {"event": {"name": [kind]}, "resource": {"id": [key]}, "order": "ASC"}

    def arrived():
        found = server.post("/events/filter", filter=about)["events"]
        return len(found) >= count and found

    return eventually(arrived)


def shape(event):
    related = [r for r in event["related"] if r["prefect.resource.role"].startswith("asset")]
    return event["resource"], related, event["payload"]


@pytest.mark.slow
def test_both_ways_send_what_prefects_own_decorator_would(server, photos):
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: 8}}")
    by_prefect = tp.run("p.yaml", quiet=True).summary
    tp.run("p.yaml", quiet=True)  # no new version
    (photos / "cat").rename(photos / "lion")
    by_rest = cli_json("run", "p.yaml")
    key, source = f"file://{by_prefect['store']}/refs/p", f"file://{photos}"
    payloads = [
        {part: summary[part] for part in ("name", "store", "version", "rows")}
        for summary in (by_prefect, by_rest)
    ]
    dataset = Asset(key=key, properties={"name": "p"})

    @materialize(dataset, asset_deps=[source], by="tensorprep")
    def oracle(payload):
        dataset.add_metadata(payload)

    with temporary_settings({"api.url": server.url, "api.auth_string": server.password}):
        flow(lambda: [oracle(payload) for payload in payloads], name="oracle")()
    made, read = events(server, MADE, key, 4), events(server, READ, source, 4)
    assert [*map(shape, made[:2] + read[:2])] == [*map(shape, made[2:] + read[2:])]
    for event, summary in zip(made[:2], (by_prefect, by_rest), strict=True):
        assert f"prefect.flow-run.{summary['flow_run_id']}" in str(event["related"])


@pytest.mark.slow
def test_data_in_memory_and_previews_are_no_assets(server):
    pipeline = tp.Pipeline(source=np.eye(12), steps={"load": {}})
    tp.preview(pipeline, 3, quiet=True)
    summary = tp.run(pipeline, quiet=True).summary
    (event,) = events(server, MADE, f"file://{summary['store']}/refs/data", 1)
    assert [r["prefect.resource.id"] for r in shape(event)[1]] == ["tensorprep"]
    assert event["payload"]["rows"] == 12


@pytest.mark.parametrize("odd", [" ", "%20", "[1]", "\\", "\n", "\udcff", "a" * 600])
def test_any_path_gives_a_valid_key_of_its_own(odd):
    keys = {asset_key(f"/data/{odd}{end}") for end in ("", " ", "_")}
    assert len({Asset(key=key) for key in keys}) == 3
    assert asset_key("s3://bucket/photos") == "s3://bucket/photos"
