"""Encryption in the middle of a rotation, and a payload store that comes and goes."""

import json
import os
import time
from contextlib import closing
from functools import partial

from psycopg.types.json import set_json_loads

import dtpg
from dtpg.model.envelopes import SEALED
from dtpg.sealing.keys import new_key
from dtpg.sealing.sealer import Sealer
from dtpg.settings import load_settings

KEYS = "DTPG_ENCRYPTION_KEYS"
PAGE = "a page in plain text " * 13_000
SHELF = dtpg.EntityInstanceId("shelf", "one")
WRONG_DOCUMENT = "a stored payload did not arrive as it was sent"


def settings(folder):
    """The variables of the run's clients and veterans. The store is reached through a link."""
    (folder / "objects").mkdir(exist_ok=True)
    _point_store_at(folder, "objects")
    return {KEYS: f"{new_key()},{new_key()}", "DTPG_PAYLOAD_STORE": (folder / "store").as_uri()}


def rotated():
    """Those of the workers that come later, which encrypt with the other key."""
    return {KEYS: ",".join(reversed(os.environ[KEYS].split(",")))} if is_on() else {}


def is_on():
    return KEYS in os.environ


def interrupt_store(folder, seconds):
    _point_store_at(folder, "nowhere")
    time.sleep(seconds)
    _point_store_at(folder, "objects")


def _point_store_at(folder, name):
    (link := folder / "next store").symlink_to(name)
    link.replace(folder / "store")


def sign(ctx, document):
    return f"{document}, signed"


def shelf(ctx, document):
    ctx.set_state(document)
    return document


async def archive(ctx, document):
    if not document.endswith("signed"):
        return ctx.continue_as_new(await ctx.call_activity("sign", input=document))
    return await ctx.call_entity(SHELF, "keep", document)


def references_query(db):
    """The name of the object of each reference in the hub."""
    tables = db.execute(
        "select table_name, dtpg.references_of(table_name, 't') from dtpg.payload_columns()"
    )
    parts = " union all ".join(
        f"select unnest({found}) from dtpg.{table} t" for table, found in tables
    )
    return f"select dtpg.part_of_reference(r, 1) from ({parts}) u (r) where r is not null"


def open_payloads(db, url):
    """Have the checker's connection give the views' payloads as plain values."""
    sealer = Sealer(load_settings(url))
    set_json_loads(partial(_opened, sealer), db)
    return closing(sealer)


def _opened(sealer, data):
    text = bytes(data).decode()
    return json.loads((sealer.open(text) or "null") if text.startswith(SEALED) else text)


def broken_promises(db, client, folder):
    """Once all is quiet, no writer is left whose lease could still be needed."""
    db.execute("delete from dtpg.payload_leases")
    client.purge_orchestration("nothing")  # which ends with a collection
    referred_to = {name for (name,) in db.execute(references_query(db))}
    objects = {found.name: found for found in (folder / "objects").rglob("*") if found.is_file()}
    plain = f"""
        select instance_id from dtpg._instances, unnest(array[input, output, failure]) payload
        where not starts_with(payload, '{SEALED}')"""
    found = {
        "a reference to an object that is gone": sorted(referred_to - objects.keys()),
        "an object that nothing refers to": sorted(objects.keys() - referred_to),
        "an object in plain text": [
            n for n, file in objects.items() if b"plain" in file.read_bytes()
        ],
        "a payload in plain text": db.execute(plain).fetchall(),
    }
    return [f"{promise} ({len(rows)}): {rows[:5]}" for promise, rows in found.items() if rows]
