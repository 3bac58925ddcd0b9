"""Downloads into an empty cache, from a Hub of our own that may serve no listings."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tensorprep as tp
from tests.helpers import RESNET18, cli_json, refused, small
from tests.tasks.models.tiny_models import (
    SQUARE,
    TEXTS,
    assert_near,
    embedding,
    saved,
    saved_timm,
    shaped_photos,
    text_encoder,
    timm_network,
    vit,
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lists = f"http://127.0.0.1:{self.server_port}", False
        self.commits, self.heads, self.faults = {}, {}, {}

    def publish(self, name, folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.heads[name] = commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        owner, model, action, revision, *name = path.removeprefix("/api/models").split("/")[1:]
        head, name = hub.heads.get(f"{owner}/{model}"), "/".join(name)
        commit = head if revision == "main" else revision
        files = hub.commits.get(commit, {})
        if action == "resolve" and name in files:
            self.answer(hub.faults.get(name, 200), files[name], commit)
        elif action == "tree" and files and hub.lists:
            listing = [{"type": "file", "path": n, "size": 1, "oid": commit} for n in files]
            self.answer(200, json.dumps(listing).encode(), commit)
        else:
            self.answer(404, b"", "")

    do_HEAD = do_GET

    def answer(self, status, content, commit):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        if status == 200:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """huggingface_hub reads its variables once, so this process is told through its constants."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        constants, cache = huggingface_hub.constants, str(tmp_path / "hub")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", cache)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        yield server
        server.shutdown()


@pytest.fixture
def default_run(run, photos):
    return run(small(photos)), Path(huggingface_hub.hf_hub_download(RESNET18, "config.json")).parent


@pytest.mark.slow
def test_the_default_model_keeps_its_key(default_run, hub):
    data, folder = default_run
    hub.publish(RESNET18, folder)
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}")
    for index in Path(".tensorprep").glob("index*"):
        index.unlink()
    assert cli_json("plan", "p.yaml")["version"] == data.version
    assert list(Path("hub").rglob("model.safetensors"))


def sharded_vit():
    vit().save_pretrained("model", max_shard_size="4KB")
    return shaped_photos(), saved(hf.ViTImageProcessor(size=SQUARE))


def pickled_timm():
    name = saved_timm(network := timm_network())
    Path(name, "model.safetensors").unlink()
    torch.save(network.state_dict(), f"{name}/pytorch_model.bin")
    return shaped_photos(), name


def routed_text():
    encoder = saved(*text_encoder(), folder="encoder")
    routes = ([modules.Transformer(encoder), modules.Pooling(16)] for _ in range(2))
    layers = [modules.Router.for_query_document(*routes), modules.Dense(16, 4)]
    SentenceTransformer(modules=layers).save("model")
    return TEXTS, "./model"


@pytest.mark.slow
@pytest.mark.parametrize("make", [routed_text, sharded_vit, pickled_timm])
def test_with_and_without_listings_a_name_is_its_folder(run, hub, make):
    source, folder = make()
    hub.publish("some/model", folder)
    version = run(source, model=folder).version
    for hub.lists in (False, True):
        shutil.rmtree("hub", ignore_errors=True)
        shutil.copytree(".tensorprep", store := f"lists-{hub.lists}")
        assert tp.plan(source, model="some/model", store=store)["version"] == version


def test_a_store_stays_with_its_commit_whatever_the_cache_gains(run, hub):
    first = SentenceTransformer(saved(*text_encoder(1)))
    Path("model/notes.txt").write_text("No library reads this.")
    hub.publish("some/model", "model")
    run(tp.Pipeline(source=TEXTS, steps={"load": {}}))  # a plan alone makes no store
    tp.plan(TEXTS, model="some/model")
    huggingface_hub.hf_hub_download("some/model", "notes.txt")
    hub.publish("some/model", saved(*text_encoder(2)))
    data = run(TEXTS, model="some/model")
    assert_near(data["embed"][:], first.encode(TEXTS, convert_to_tensor=True))


def test_only_a_wrong_name_is_blamed(hub):
    source, folder = sharded_vit()
    hub.publish("some/model", folder)
    with refused("There is no model 'some/modle'"):
        tp.plan(source, model="some/modle")
    with refused("no model 'some/model' at the revision 'v9'"):
        tp.plan(embedding(source, "some/model", revision="v9"))
    hub.faults = {"preprocessor_config.json": 418}  # neither "absent" nor worth a retry
    with pytest.raises(tp.TensorprepError, match="Cannot download some/model") as failure:
        tp.plan(source, model="some/model")
    assert failure.value.exit_code == 1
    hub.faults = {"model.safetensors.index.json": 403}
    with refused("files of some/model are not open to you"):
        tp.plan(source, model="some/model")
