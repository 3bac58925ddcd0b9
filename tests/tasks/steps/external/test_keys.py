"""A new key or password recomputes nothing, and any other value still counts."""

import os
import traceback
import urllib.parse
from pathlib import Path

import httpx
import openai
import pytest
import requests

import tensorprep as tp
from tensorprep.flows.plan.graph import build_graph
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tests.helpers import counts, refused, write_lines
from tests.tasks.steps.external.test_answers import quietly, texts

KEYS = "sk-first1234567890", "sk-second123456789"


def key_of(step, **settings):
    return build_graph(Job.of(texts(2, mine={"use": step} | settings), Options())).nodes[1].key


def leaks(folder, *secrets):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if any(s.encode() in path.read_bytes() for s in secrets)]


@pytest.mark.parametrize(
    ("name", "values", "matters"),
    [
        ("api_key", "ab", False),
        ("password", "ab", False),
        ("client_secret", "ab", False),
        ("key", KEYS, False),
        ("token", ["0123456789abcdef", "0123456789abcdee"], False),
        ("headers", [{"Authorization": v} for v in "ab"], False),
        ("url", [f"postgresql://me:{v}@host/db" for v in "ab"], False),
        ("url", [f"https://host/?api_key={v}" for v in "ab"], False),
        ("url", [f"https://host/?key={v}" for v in "ab"], True),
        ("key", ["image", "caption"], True),
        ("model_key", ["efficientnetb0", "efficientnetb3"], True),
        ("key", ["prompts/20260101120000.txt", "prompts/20260707120000.txt"], True),
        ("token", ["[SEP]", "[CLS]"], True),
        ("max_tokens", [1, 2], True),
        ("password_pattern", ["a+", "b+"], True),
        ("replacements", [{"password": v} for v in "ab"], True),
    ],
)
def test_arguments_and_variables(name, values, matters):
    def step(batch, **settings):
        return batch

    assert (len({key_of(step, **{name: value}) for value in values}) == 2) == matters
    places = {
        "variable": ["{name} = {value}", "def step(batch): return batch if {name} else 0"],
        "default": ["def step(batch, {name}={value}): return batch"],
        "literal": ["def step(batch): return dict(x=batch, {name}={value})['x']"],
        "other": ["import other2", "def step(batch): return batch if other2.{name} else 0"],
    }
    for place, lines in places.items():
        found = set()
        for value in values:
            write_lines("other2.py", [f"{name} = {value!r}"])
            write_lines(
                f"{place}.py", [line.format(name=name, value=repr(value)) for line in lines]
            )
            found.add(key_of(f"{place}:step"))
        assert (len(found) == 2) == matters, place


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("LABELLER_KEY", False),
        ("HF_TOKEN", False),
        ("SORT_KEY", True),
        ("PROMPT_KEY", True),
        ("MODEL", True),
    ],
)
def test_environment_variables(monkeypatch, name, matters):
    found = set()
    for value in "ab":
        monkeypatch.setenv(name, value)
        found.add(key_of(lambda batch: [os.environ[name]] * len(batch)))
    assert (len(found) == 2) == matters


@pytest.mark.parametrize("start", ["sk-proj-", "hf_", "ghp_xy"])
def test_an_issued_key_is_known_under_any_name(run, start):
    for letter, computed in (("a", {"load": 2, "mine": 2}), ("b", {})):
        key = start + letter * 34
        lines = [f"POOL = [{key!r}]", f"def step(texts, sign): return texts if POOL else {key!r}"]
        write_lines("pool.py", lines)
        assert counts(run(texts(2, mine={"use": "pool:step", "sign": f"Bearer {key}"}))) == computed
        assert leaks(".tensorprep", key) == []


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI, httpx.Client])
def test_a_client_counts_by_its_class_and_address(kind):
    def of(url, key):
        login = {"headers": {"X-Key": key}} if kind is httpx.Client else {"api_key": key}
        client = kind(base_url=url, **login)
        return key_of(lambda batch: client and batch)

    first = of("http://127.0.0.1:1", "a")
    assert first == of("http://127.0.0.1:1", "b") != of("http://127.0.0.1:2", "a")


@pytest.mark.parametrize(
    "make",
    [
        lambda value: httpx.Client(params={"language": value}),
        lambda value: httpx.Client(params={"key": value}),
        lambda value: httpx.Client(headers={"X-Model": value}),
        lambda value: openai.OpenAI(api_key="k", default_query={"api-version": value}),
    ],
)
def test_what_a_client_adds_to_each_request_counts(make):
    def of(client):
        return key_of(lambda batch: client and batch)

    assert of(make("a")) == of(make("a")) != of(make("b"))


SCHEMA = """
import aiolimiter, openai, pydantic, typing
LIMITER = aiolimiter.AsyncLimiter(5)
class Part(typing.TypedDict):
    size: typing.Literal["small"]
class Review(pydantic.BaseModel):
    "Rate its manners."
    score: int = pydantic.Field(description="From 1 to 5")
def tool():
    "Looks a word up."
class Ask:
    "For people."
    async def __call__(self, text):
        return [LIMITER, openai.OpenAI, Review, Part, tool]
step = Ask
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("to 5", "to 100", True),
        ("manners", "style", True),
        ("small", "large", True),
        ("a word", "a name", True),
        ("For people", "For us", False),
        ("Ask", "Topic", False),
        ("Limiter(5)", "Limiter(6)", False),
    ],
)
def test_what_a_service_may_be_sent_counts(old, new, matters):
    Path("schema.py").write_text(SCHEMA)
    before = key_of("schema:step")
    Path("schema.py").write_text(SCHEMA.replace(old, new))
    assert (key_of("schema:step") != before) == matters


def test_the_address_that_a_client_takes_from_the_environment_counts(monkeypatch):
    Path("schema.py").write_text(SCHEMA)
    before = key_of("schema:step")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1")
    assert key_of("schema:step") != before


def test_a_docstring_counts_where_the_code_reads_it():
    def of(text):
        write_lines("told.py", ["def step(batch):", f"    {text!r}", "    return step.__doc__"])
        return key_of("told:step")

    assert of("a") != of("bb")


@pytest.mark.parametrize(
    ("file", "contents", "matters"),
    [
        ("api_key.txt", ["a\n", "bb\n"], False),
        ("service.key", KEYS, False),
        ("answers.key", ["a", "bb"], True),
        (".env", ["MY_TOKEN=a\nMODEL=m", "MY_TOKEN=bb\nMODEL=m"], False),
        (".env", ["MY_TOKEN=a\nMODEL=m", "MY_TOKEN=a\nMODEL=nn"], True),
    ],
)
def test_files_count_apart_from_their_keys(file, contents, matters):
    async def ask(text):
        return Path(file).read_text()[:0] + text

    for content in contents:
        Path(file).write_text(content)
        calls = quietly(texts(2, ask=ask), yes=True).summary["steps"]["ask"]["calls"]
    assert calls == 2 * matters


@pytest.mark.parametrize("name", ["AZURE_OPENAI_KEY", "MINE"])
@pytest.mark.parametrize("spell", [str.strip, repr, urllib.parse.quote_plus])
def test_no_error_or_traceback_has_a_key(monkeypatch, name, spell):
    async def ask(text):
        raise OSError(spell(os.environ[name] if "KEY" in name else tp.secret(name)))

    monkeypatch.setenv(name, f"{name[::-1]}sesame==\r")
    with pytest.raises(tp.TensorprepError, match="<hidden>") as raised:
        quietly(texts(1, ask={"use": ask, "retries": 0}))
    assert "sesame" not in "".join(traceback.format_exception(raised.value))


def test_a_secret_under_any_name_is_in_no_key_and_no_file(run, service, monkeypatch):
    def pipeline():
        session, greeting = requests.Session(), f"Bearer {tp.secret('MINE')}"

        @tp.step(external=True)
        def ask(text, login):
            headers = {"Authorization": greeting, "Login": login}
            if not (response := session.post(os.environ["SERVICE_URL"], text, headers=headers)):
                raise requests.HTTPError(response.text, response=response)
            return response.text

        return texts(4, ask={"use": ask, "login": tp.secret("MINE")})

    monkeypatch.setenv("MINE", KEYS[0])
    quietly(texts(1))
    service.trouble = lambda text, call: 401 if (text, call) == ("text 1", 1) else None
    with pytest.raises(tp.TensorprepError, match="Wrong key: Bearer <hidden>"):
        quietly(pipeline())
    assert leaks(".tensorprep", *KEYS) == []
    monkeypatch.setenv("MINE", KEYS[1])
    assert run(pipeline()).summary["steps"]["ask"]["calls"] == 1
    monkeypatch.setenv("MINE", KEYS[0])
    assert (counts(run(pipeline())), leaks(".tensorprep", *KEYS)) == ({}, [])


def test_a_secret_block(server, service, monkeypatch):
    kind = server.get("/block_types/slug/secret")["id"]
    (schema, *_) = server.post(
        "/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind]}}
    )
    block = {"block_type_id": kind, "block_schema_id": schema["id"], "data": {"value": KEYS[0]}}
    server.post("/block_documents/", name="caption-key", **block)
    monkeypatch.setenv("OTHER_KEY", KEYS[1])

    async def ask(text):
        client = openai.AsyncOpenAI(
            base_url=os.environ["SERVICE_URL"], api_key=tp.secret("CAPTION_KEY")
        )
        message = {"role": "user", "content": text}
        await client.chat.completions.create(model=tp.secret("OTHER_KEY"), messages=[message])
        return client.api_key.startswith("sk-first")

    service.trouble = lambda text, call: 401 if (text, call) == ("text 1", 1) else None
    with pytest.raises(tp.TensorprepError, match="Wrong key: Bearer <hidden>"):
        quietly(texts(3, ask=ask))
    data = quietly(texts(3, ask=ask))
    assert data["ask"][:].all()
    (page,) = (a for a in server.of_run("artifacts", data.summary["flow_run_id"]) if a["key"])
    assert "ask made 1 call." in page["data"]
    assert leaks(".tensorprep", *KEYS) == leaks(os.environ["PREFECT_HOME"], *KEYS) == []
    with refused("Set that environment variable, or save a Prefect Secret block named 'no-such'"):
        tp.secret("NO_SUCH")
