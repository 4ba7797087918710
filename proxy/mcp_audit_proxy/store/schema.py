"""The tables. A released migration is never edited: a change is a new entry at the end."""

import re
from collections.abc import Iterable, Mapping

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.plugin import Migrations, Plugin, Reader
from mcp_audit_proxy.store.database import Statement

CORE: Migrations = (
    (
        "CREATE TABLE migrations (part TEXT PRIMARY KEY, version BIGINT NOT NULL)",
        # The log. `mac` lets the key's holder tell which record of a forged log is the forged one.
        "CREATE TABLE records (idx {row_key}, leaf {blob} NOT NULL, mac {blob} NOT NULL, sealed {blob})",
        "CREATE TABLE head (checkpoint {blob} NOT NULL, settled BIGINT NOT NULL, chains_mac {blob} NOT NULL)",
        # What a writer needs to take up the head without reading the whole log.
        """CREATE TABLE nodes (
            level BIGINT, position BIGINT, hash {blob} NOT NULL, PRIMARY KEY (level, position)
        ) {clustered}""",
        "CREATE TABLE chains (ns TEXT PRIMARY KEY, last {blob} NOT NULL) {clustered}",
        "CREATE TABLE namespaces (id TEXT PRIMARY KEY, lookup TEXT NOT NULL UNIQUE, sealed {blob} NOT NULL)",
        """CREATE TABLE tokens (
            id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, ns TEXT NOT NULL, scopes TEXT NOT NULL,
            created BIGINT NOT NULL, expires BIGINT, revoked BIGINT, terms TEXT NOT NULL, sealed {blob} NOT NULL
        )""",
        "CREATE INDEX tokens_revoked ON tokens (revoked, id) WHERE revoked IS NOT NULL",
        "CREATE TABLE approvals (upstream TEXT, digest TEXT, PRIMARY KEY (upstream, digest)) {clustered}",
        # What changes too often to be recorded, and vouches for itself: heartbeats, and upstreams' OAuth tokens.
        "CREATE TABLE writers (id TEXT PRIMARY KEY, sealed {blob} NOT NULL)",
        "CREATE TABLE credentials (id TEXT PRIMARY KEY, sealed {blob} NOT NULL)",
    ),
    (
        "CREATE TABLE fences (idx {row_key})",
        "CREATE TABLE holds (id TEXT PRIMARY KEY, ns TEXT NOT NULL, idx BIGINT NOT NULL)",
        "CREATE TABLE leases (id TEXT PRIMARY KEY, sealed {blob} NOT NULL)",
        # Money is in billionths of a dollar. `held` is the most that a call could cost, until its cost is known.
        """CREATE TABLE model_calls (
            idx {row_key}, ns TEXT NOT NULL, session TEXT, at BIGINT NOT NULL,
            tokens_in BIGINT NOT NULL, tokens_out BIGINT NOT NULL, cost BIGINT NOT NULL, held BIGINT NOT NULL
        )""",
        "CREATE INDEX model_calls_at ON model_calls (ns, at, cost, held)",
    ),
    # Payloads may also be compressed from here on, which earlier programs would take for tampering.
    ("CREATE INDEX model_calls_day ON model_calls (at, cost, held)",),
)


def parts_of(plugins: Iterable[Plugin]) -> dict[str, Migrations]:
    return {"core": CORE} | {plugin.name: plugin.migrations for plugin in plugins}


def tables_of(migrations: Migrations) -> list[str]:
    """The tables that exist once these migrations have run."""
    tables: list[str] = []
    for verb, name in re.findall(r"(CREATE|DROP) TABLE (\w+)", " ".join(sql for step in migrations for sql in step)):
        (tables.append if verb == "CREATE" else tables.remove)(name)
    return tables


async def versions(reader: Reader) -> dict[str, int]:
    return dict(await reader.fetch("SELECT part, version FROM migrations"))


def require_known(found: Mapping[str, int], parts: Mapping[str, Migrations]) -> None:
    for part, migrations in parts.items():
        version = found.get(part, 0)
        if not isinstance(version, int) or version > len(migrations):
            raise StoreError(
                f'the store has version {version} of "{part}", and this program knows {len(migrations)}',
                "upgrade mcp-audit-proxy",
            )


def upgrade(part: str, migrations: Migrations, version: int) -> list[Statement]:
    """The statements that take one part's tables from `version` to the newest."""
    steps: list[Statement] = [(sql, ()) for migration in migrations[version:] for sql in migration]
    mark = "INSERT INTO migrations VALUES (?, ?) ON CONFLICT (part) DO UPDATE SET version = excluded.version"
    return [*steps, (mark, (part, len(migrations)))]
