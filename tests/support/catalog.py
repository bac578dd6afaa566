"""Describes the schema dtpg as PostgreSQL's catalogs have it, to compare two databases."""

import difflib

from dtpg.store.connect import connect

# A name and a description for each thing in the schema, whoever owns it.
_THINGS = """
with relations as (
    select * from pg_class
    where relnamespace = 'dtpg'::regnamespace and relname not like 'migration_version%'),
routines as (select * from pg_proc where pronamespace = 'dtpg'::regnamespace),
types as (select * from pg_type where typnamespace = 'dtpg'::regnamespace and typtype in ('e', 'd'))
select pg_describe_object('pg_class'::regclass, oid, 0), concat_ws(e'\\n', relpersistence,
    relreplident,
    array(select unnest(reloptions) order by 1),
    (select array(select unnest(t.reloptions) order by 1)
     from pg_class t where t.oid = r.reltoastrelid and t.reloptions is not null),
    obj_description(oid, 'pg_class'), pg_get_indexdef(oid), pg_get_viewdef(oid),
    (select (seqtypid::regtype, seqstart, seqincrement, seqmin, seqmax, seqcache, seqcycle)::text
     from pg_sequence where seqrelid = r.oid))
from relations r
union all
select format('column %s of dtpg.%s', attname, relname), concat_ws(e'\\n',
    'position ' || rank() over (partition by attrelid order by attnum),
    format_type(atttypid, atttypmod), case when attnotnull then 'not null' end,
    'default ' || pg_get_expr(adbin, adrelid), 'collate ' || attcollation::regcollation,
    format('identity %L generated %L', attidentity, attgenerated),
    format('storage %L compression %L', attstorage, attcompression),
    'statistics ' || attstattarget, attoptions, col_description(attrelid, attnum))
from relations join pg_attribute on attrelid = relations.oid and attnum > 0 and not attisdropped
left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
union all
select pg_describe_object(tableoid, oid, 0), pg_get_constraintdef(oid)
from pg_constraint
where conrelid in (select oid from relations) or contypid in (select oid from types)
union all
select pg_describe_object(tableoid, oid, 0), pg_get_triggerdef(oid)
from pg_trigger where tgrelid in (select oid from relations) and not tgisinternal
union all
select pg_describe_object('pg_proc'::regclass, oid, 0),
    concat_ws(e'\\n', pg_get_functiondef(oid), obj_description(oid, 'pg_proc'))
from routines
union all
select 'type dtpg.' || typname, concat_ws(e'\\n', obj_description(oid, 'pg_type'),
    format_type(nullif(typbasetype, 0), typtypmod), typdefault,
    array(select enumlabel from pg_enum where enumtypid = types.oid order by enumsortorder))
from types
union all
select format('%s on %s for %s', privilege_type, name, grantee::regrole),
    'grantable ' || is_grantable
from (select 'dtpg.' || relname, relowner, relacl from relations
      union all
      select 'dtpg.' || proname, proowner, coalesce(proacl, acldefault('f', proowner)) from routines
      union all
      select 'dtpg.' || typname, typowner, coalesce(typacl, acldefault('T', typowner)) from types
      union all
      select 'the schema', nspowner, nspacl from pg_namespace where nspname = 'dtpg'
     ) things (name, owner, acl), aclexplode(acl)
where grantee <> owner
"""


def describe(url):
    with connect(url) as connection:
        connection.execute("set search_path = pg_catalog")
        return dict(connection.execute(_THINGS).fetchall())


def differences(migrated_url, source_url):
    """Say, a thing at a time, how a migrated database differs from one that was made from sql/."""
    migrated, source = describe(migrated_url), describe(source_url)
    found = [f"{name} is only in sql/" for name in source.keys() - migrated.keys()]
    found += [f"{name} is only in the migrations" for name in migrated.keys() - source.keys()]
    for name in source.keys() & migrated.keys():
        if migrated[name] != source[name]:
            lines = (migrated[name].splitlines(), source[name].splitlines())
            diff = difflib.unified_diff(*lines, "the migrations", "sql/", n=0, lineterm="")
            found.append("\n    ".join([f"{name} differs:", *diff]))
    return sorted(found)


def assert_same_schema(migrated_url, source_url):
    if found := differences(migrated_url, source_url):
        raise AssertionError(
            "The migrations do not arrive at sql/. Write each change to a table or a type in "
            "migrations/changes/, and run `make migration`.\n" + "\n".join(found)
        )
