"""Queries as sources: on SQLite, and on a PostgreSQL server that the tests start."""

import os
import secrets
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

import tensorprep as tp
from tests.helpers import (
    background,
    command,
    counts,
    eventually,
    loaded,
    page_rows,
    planned,
    refused,
)
from tests.sources import ppm

PASSWORD = f"p@ss/{secrets.token_hex(8)}"
ORDERS = "create table orders (order_id integer, price real, country text, returned text)"
QUERY = {"query": "select * from orders order by 1", "id": "order_id", "label": "returned"}


@pytest.fixture(scope="module")
def postgres():
    """The address of a server that asks for a password."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not (initdb := next(filter(None, found), None)):
        pytest.skip("PostgreSQL's initdb is not installed")
    user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # it refuses root
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        free.close()
        Path(folder, "password").write_text(PASSWORD)
        for path in (folder, f"{folder}/password") if user else ():
            shutil.chown(path, "nobody")
        options = "-U", "shop", "-A", "scram-sha-256", f"--pwfile={folder}/password", "-E", "UTF8"
        subprocess.run([initdb, "-N", "-D", f"{folder}/db", *options], check=True, **user)
        server = Path(initdb).with_name("postgres"), "-D", f"{folder}/db", "-h", "127.0.0.1"
        with background([*server, "-p", port, "-k", ""], **user):

            def answers():
                with suppress(psycopg.OperationalError):
                    return not psycopg.connect(url, password=PASSWORD).close()

            url = f"postgresql://shop@127.0.0.1:{port}/postgres"
            eventually(answers)
            yield url


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def shop(request, monkeypatch):
    """The URL of a database of 30 orders, and a connection that may change it."""
    if request.param == "sqlite":
        url, writer = "sqlite:///shop.db", sqlite3.connect("shop.db", isolation_level=None)
        writer.execute("pragma journal_mode = wal")  # the file itself then hardly changes
    else:
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        writer = psycopg.connect(url := request.getfixturevalue("postgres"), autocommit=True)
    with closing(writer):
        writer.execute("drop table if exists orders")
        writer.execute(ORDERS)
        values = (f"({n}, {n}.5, '{['FR', 'DE'][n % 2]}', '{'ny'[n % 3 == 0]}')" for n in range(30))
        writer.execute(f"insert into orders values {', '.join(values)}")
        yield url, writer


def test_only_changed_rows_are_computed(run, shop):
    url, writer = shop
    first = run(pipeline := tp.Pipeline(source={"path": url} | QUERY, steps={"load": {}}))
    assert (first["load"][3, 0], first.classes, counts(first)) == (3.5, ["n", "y"], {"load": 30})
    assert counts(run(pipeline)) == {}
    writer.execute("update orders set price = 99 where order_id = 3")
    writer.execute("update orders set returned = 'y' where order_id = 4")
    writer.execute("delete from orders where order_id = 0")
    writer.execute("insert into orders values (30, 0.25, 'FR', 'n')")
    data = run(pipeline)
    assert (counts(data), data.row("3")["load"][0], data.row("4")["label"]) == ({"load": 2}, 99, 1)
    assert data.splits[:-1] == first.splits[1:]


def test_it_equals_a_file_with_the_same_rows_whatever_its_blocks(shop):
    url, writer = shop
    values = ", ".join(f"({n}, {'null' if n < 120 else n}, 'FR', 'n')" for n in range(30, 200))
    writer.execute(f"insert into orders values {values}")
    rows = writer.execute(QUERY["query"]).fetchall()
    lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    Path("t.csv").write_text("\n".join(["order_id,price,country,returned", *lines]))
    with page_rows(2):
        data = loaded({"path": url} | QUERY)
    assert data.version == loaded(QUERY | {"path": "t.csv", "query": None}).version


@pytest.mark.parametrize(
    "query",
    [
        "delete from orders returning *",
        "with gone as (delete from orders returning *) select * from gone",
        "select 1; delete from orders",
        "drop table orders",
        "vacuum into 'copy.db'",
        "attach 'copy.db' as other",
        "select * from nowhere",
    ],
)
def test_a_query_changes_nothing(shop, query):
    url, writer = shop
    with refused("Cannot read the query from"):
        planned({"path": url, "query": query})
    assert writer.execute("select count(*) from orders").fetchone() == (30,)
    assert not Path("copy.db").exists()


def test_a_join_without_a_path_asks_the_same_database(shop):
    query = "select country, count(*) as orders from orders where country like '%R' group by 1;"
    data = loaded({"path": shop[0], "join": {"query": query, "key": "country"}} | QUERY)
    assert data.meta["orders"].to_pylist()[:2] == [15, None]


def test_photos_in_sqlite(run):
    with closing(sqlite3.connect("photos.db", isolation_level=None)) as writer:
        writer.execute("create table photos (photo, label)")
        writer.executemany("insert into photos values (?, ?)", [(ppm(n), n % 2) for n in range(4)])
    with refused("looks like a database"):
        planned("photos.db")
    with refused("no such table: pictures. It has photos"):
        planned({"path": "photos.db", "query": "select * from pictures"})
    source = {"path": "photos.db", "query": "select * from photos"}
    for setting in ({}, {"image": "photo"}, {"fields": {"photo": {"as": "image"}}}):
        data = run(tp.Pipeline(source=source | setting, steps={"load": {"size": 8}}))
        assert (data["load"].shape, data.labels.tolist()) == ((4, 3, 8, 8), [0, 1, 0, 1])
    with refused("'junk' holds bytes"):
        planned(source | {"query": "select x'00ff' as junk, label from photos"})


@pytest.mark.slow
def test_postgresqls_own_types_and_functions_that_write(postgres):
    query = """select 'Hi' as text, 1.50::numeric as price, 7::numeric as count, array['a'] as tags,
        '2024-01-31 12:00+02'::timestamptz as taken, '{"a": {"b": 1}}'::jsonb as doc,
        '00000000-0000-0000-0000-00000000000a'::uuid as token, interval '1 min' as wait"""
    source = {"path": postgres, "password": PASSWORD, "query": query, "text": "text"}
    (row,) = loaded(source).where("doc.a.b = 1 AND hour(taken) = 10").meta.to_pylist()
    assert [row[name] for name in ("price", "count", "tags", "wait")] == [1.5, 7, ["a"], 60]
    assert row["token"].endswith("00a")
    with psycopg.connect(postgres, password=PASSWORD) as writer:
        writer.execute("create sequence if not exists numbers")
    with refused("read-only transaction"):
        planned(source | {"query": "select nextval('numbers')"})


@pytest.mark.slow
@pytest.mark.parametrize("how", ["secret", "in the URL", "as an option"])
def test_a_password_is_never_stored(run, postgres, monkeypatch, how):
    monkeypatch.setenv("SHOP", PASSWORD)
    place = {
        "secret": {"path": postgres, "password": tp.secret("SHOP")},
        "in the URL": {"path": postgres.replace("shop@", f"shop:{quote(PASSWORD, safe='')}@")},
        "as an option": {"path": f"{postgres}?password={quote(PASSWORD, safe='')}"},
    }[how]
    source = place | {"query": "select 'a' as text, 1 as id", "text": "text"}
    source["join"] = place | {"query": "select 1 as id, 2 as n", "key": "id"}
    data = run(pipeline := tp.Pipeline(source=source, steps={"load": {}}))
    stored = b"".join(
        path.read_bytes() for path in Path(".tensorprep").rglob("*") if path.is_file()
    )
    shown = repr([pipeline, data.summary, command("show", "postgres")])
    assert (postgres in shown, data["n"][0]) == (True, 2)
    assert PASSWORD[5:] not in shown + stored.decode("latin-1")


@pytest.mark.slow
def test_a_wrong_password_gets_the_remedy(postgres):
    with pytest.raises(tp.TensorprepError, match="Set PGPASSWORD") as failure:
        planned({"path": postgres.replace("shop@", "shop:not-this-one@"), "query": "select 1"})
    assert "not-this-one" not in str(failure.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("postgresql://host/shop", "needs a `query`"),
        ({"path": "mysql://me:hidden-word@host/shop", "query": "select 1"}, "a database is sqlite"),
        ({"path": "host=h password=hidden-word", "query": "select 1"}, "as a URL.*shop$"),
        ({"path": "sqlite:///nowhere.db", "query": "select 1"}, "There is no SQLite file"),
    ],
)
def test_mistakes(source, message):
    with refused(message):
        planned(source)
    assert not Path("nowhere.db").exists()
