"""What a store reveals, and to whom."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.hiding import is_secret_name
from tensorprep.storage.backend.access import widest_mode
from tensorprep.tasks.code.hidden_text import without_secrets
from tests.helpers import assert_same, cli, command, counts, refused, verify, write_lines

MODULES = {
    "settings.py": 'DB_HOST = "sesame-host"\nGAIN = 2\nTABLE = {}\nfor n in range(3):\n'
    '    TABLE[n] = n * GAIN\nSERVICE_TOKEN = "sesame-token"\n',
    "unused.py": 'WHO = "sesame-unused"\n',
    "mine.py": '''
"""The sesame-docstring."""
import torch, unused
import settings
from settings import SERVICE_TOKEN, DB_HOST

torch.manual_seed(0)
net = torch.nn.Linear(3, 3)
torch.nn.init.zeros_(net.bias)

def halve(layer):
    layer.weight.data /= 2

halve(net)
SCALES = {
    "up": lambda batch: batch * settings.TABLE[2],
    "down": lambda batch: batch / 2,
}
batch = "sesame-shadowed"

def score(batch, api_key, options):
    return net(SCALES["up"](batch)).detach() + len(api_key + SERVICE_TOKEN) + options["plus"]

def upload():
    return DB_HOST, unused.WHO

if __name__ == "__main__":
    print("sesame-main")
''',
}


def pipeline(api_key="sesame-first", plus=1):
    options = {"plus": plus, "headers": {"Authorization": "sesame-header"}}
    step = {"use": "mine:score", "api_key": api_key, "options": options}
    return tp.Pipeline(source="rows.npy", steps={"load": {}, "score": step}, report=True)


@pytest.fixture
def project():
    for name, text in MODULES.items():
        Path(name).write_text(text)
    np.save("rows.npy", np.random.default_rng(0).random((12, 3), "float32"))


def leaks(*stores):
    files = (file for store in stores for file in Path(store).rglob("*") if file.is_file())
    return [file for file in files if b"sesame" in file.read_bytes()]


def serves_as_it_stored(monkeypatch, store):
    """From the saved code, once its secrets are given again."""
    shutil.rmtree("served", ignore_errors=True)
    command("show", "rows", "--save", "served", "--store", store)
    with refused("argument 'api_key' is not stored; set API_KEY"):
        tp.open("rows", store=store, code="served").transform(np.ones((1, 3), "float32"))
    monkeypatch.setenv("API_KEY", "sesame-other")
    monkeypatch.setenv("AUTHORIZATION", "sesame-header")
    saved = Path("served/settings.py")
    saved.write_text(saved.read_text().replace("<hidden>", "sesame-token"))
    data = tp.open("rows", store=store, code="served")
    torch.testing.assert_close(data.transform(np.load("rows.npy")), data["score"][:])
    return not Path("served/unused.py").exists()


def test_a_store_holds_no_secret_and_no_code_that_is_not_reached(run, project, monkeypatch):
    run(pipeline(plus=2))
    assert counts(run(pipeline())) == {"score": 12}
    assert counts(run(pipeline("sesame-other"))) == {}
    command("copy", "rows", "copy")
    assert leaks(".tensorprep", "copy") == []
    assert "sesame" not in json.dumps([command("show", "rows"), command("diff", "rows")])
    assert serves_as_it_stored(monkeypatch, "copy")
    with refused("!hidden"):
        run("served/rows.yaml")


@pytest.mark.slow
def test_scrub_cleans_what_an_earlier_release_stored(run, project, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("tensorprep.hiding.is_secret_name", lambda *_, **__: False)
        earlier.setattr("tensorprep.flows.execute.provenance.excerpts", lambda whole: whole.texts)
        run(pipeline())
        data = run(pipeline("sesame-other"))
    assert {file.suffix for file in leaks(".tensorprep")} == {".pt", ".json", ".html"}
    assert "sesame" not in json.dumps([command("show", "rows"), command("diff", "rows")])
    command("copy", "rows", "copy")
    assert command("scrub")["files"]
    assert (leaks(".tensorprep", "copy"), command("scrub")["files"]) == ([], [])
    assert verify()["ok"]
    assert_same(tp.open("rows"), data)
    assert serves_as_it_stored(monkeypatch, ".tensorprep")
    # Its key covered the secrets, and so cannot be the one that is the same for all of them.
    assert [counts(run(pipeline())) for _ in range(2)] == [{"score": 12}, {}]


@pytest.mark.slow
def test_a_script_keeps_its_steps_alone():
    Path("train.py").write_text(
        "import torch, tensorprep as tp\nGAIN = 3\nclass Net(torch.nn.Module):\n"
        "    def forward(self, batch):\n        return batch * GAIN\n"
        "def main():\n    login = 'sesame'\n    def shift(batch):\n        return batch + 1\n"
        "    steps = {'load': {}, 'a': shift, 'b': Net(), 'c': lambda batch: batch - 5}\n"
        "    tp.run(tp.Pipeline(source=torch.eye(3), steps=steps))\nmain()\n"
    )
    assert os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "train.py"]) == 0
    assert leaks(".tensorprep") == []
    assert "Wrote saved/train.py" in cli("show", "data", "--save", "saved").stdout
    exec(text := Path("saved/train.py").read_text(), saved := {})
    assert (saved["shift"](1), saved["Net"]()(2), "batch - 5" in text) == (2, 6, True)


def test_an_error_and_a_reason_do_not_quote_a_secret(run):
    def ask(batch, api_key, fails):
        if fails:
            raise OSError(f"401 for the key {api_key}")
        if (batch == 1).any():
            raise tp.Reject(f"{api_key} may not see it")
        return batch

    def asking(fails):
        step = {"use": ask, "api_key": "sesa" + "me-key", "fails": fails}
        return tp.Pipeline(source=torch.arange(9.0)[:, None], steps={"load": {}, "ask": step})

    assert run(asking(False), foreseen=False).summary["rejected"]
    with pytest.raises(tp.TensorprepError, match="401 for the key <hidden>"):
        run(asking(True))
    assert leaks(".tensorprep") == []


def test_a_link_into_a_private_folder(public):
    (public / "private").mkdir(0o700)
    (public / "links").mkdir()
    (public / "links/a.txt").symlink_to(write_lines(public / "private/a.txt", ["a"]))
    assert widest_mode([public / "links"], os.getgid()) == 0o700


def test_which_names_are_secret():
    secret = "api_key apiKey OPENAI_API_KEY key token hf_token SECRET db_pass pwd X-Api-Key"
    secret += " client_secret_v2 password1 credentials Authorization apikey"
    plain = (
        "max_tokens pad_token eos_token tokenizer keys keypoints sort_key monkey key_file bypass"
        " low_pass target_key eot_token"
    )
    assert [name for name in secret.split() if not is_secret_name(name)] == []
    assert [name for name in plain.split() if is_secret_name(name)] == []


@pytest.mark.parametrize(
    "line",
    [
        "API_KEY: str = 'ses' + 'ame'",
        "user, password = 'é', 'sesame'",
        "self.token = os.getenv('TOKEN', 'sesame')",
        "x = os.environ.get('DB_PASSWORD', 'sesame')",
        "os.environ['HF_TOKEN'] = ('ses'\n  'ame')",
        "def f(a, secret=b'sesame', *, key='sesame'): pass",
        "Client(url='x', api_key=found or SecretStr('sesame'))",
        "HEADERS = {'Authorization': 'Bearer sesame'}",
        "URL = 'postgresql://me:s@me/sesame@host/shop'",
        "URL = 'https://sesame-sesame-sesame@host/?api_key=sesame&page=2'",
        "connect('host=h password=sesame')",
        "API_KEYS = {'sesame', f'sesame-sesame{n}'}  # or 'sesame'",
        "api_key: str = field(default='sesame')",
        "get(url, auth=HTTPBasicAuth('me', 'sesame'))",
        "parser.add_argument('--api-key', default='sesame')",
        "HF_TOKEN_READ = 'Bearer {}'.format('sesame')",
    ],
)
def test_secrets_that_are_written_out_in_code(line):
    assert "ses" not in (text := without_secrets(line))
    assert (without_secrets(text), "<hidden>" in text) == (text, True)


def test_code_that_only_looks_a_secret_up_stays():
    source = "KEY = os.environ['KEY']\ntoken = open('token.txt').read()\nsorted(x, key=len)\n"
    source += "key = f'{name}_weights'\nurl = 'http://host:80/a@b'\n"
    assert without_secrets(source) == source


@pytest.fixture
def public(tmp_path):
    """A folder that everyone can reach, unlike pytest's own."""
    (folder := Path("/tmp", f"tensorprep-public-{os.getpid()}")).mkdir()
    folder.chmod(0o755)
    usual = os.umask(0o022)
    yield folder
    os.umask(usual)
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("file", "folder", "store"),
    [(0o644, 0o755, 0o755), (0o640, 0o755, 0o750), (0o600, 0o755, 0o700), (0o644, 0o700, 0o700)],
)
def test_a_new_store_is_no_more_open_than_its_source(run, public, file, folder, store):
    for n in range(4):
        write_lines(path := public / f"texts/inner/{n}.txt", [f"text {n}"])
    path.chmod(file)
    (public / "texts").chmod(folder)
    run(tp.Pipeline(source=public / "texts/inner", steps={"load": {}}), store=public / "store")
    command("copy", "inner", public / "copy", "--store", public / "store")
    assert [(public / name).stat().st_mode & 0o777 for name in ("store", "copy")] == [store] * 2


def test_data_without_permissions_and_a_folder_with_other_files(run, public):
    (public / "notes.txt").touch()
    run(tp.Pipeline(source=np.eye(3), steps={"load": {}}), store=public)
    modes = {path.name: path.stat().st_mode & 0o077 for path in (public, *public.iterdir())}
    assert {name for name, mode in modes.items() if mode} == {
        *(public.name, "notes.txt", ".lock", "leases", "tensorprep-store.json")
    }
    (public / "notes.txt").chmod(0o640)
    assert widest_mode([public / "notes.txt"], group=os.getgid() + 1) == 0o700
