"""The query index: `entries` has a row for each record, and `calls` one for each call."""

from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store.database import Database, Statement
from mcp_audit_proxy.store.derived import Derived

_DEFINITIONS = (
    "CREATE TABLE entries (idx {row_key}, kind TEXT NOT NULL, ns TEXT NOT NULL, call TEXT, outcome TEXT, task TEXT)",
    "CREATE INDEX entries_task ON entries (task) WHERE task IS NOT NULL",
    "CREATE INDEX entries_ns ON entries (ns {in_order})",
    "CREATE INDEX entries_call ON entries (call) WHERE call IS NOT NULL",
    "CREATE INDEX entries_event ON entries (kind, ns {in_order}) WHERE call IS NULL",
    """CREATE TABLE calls (
        idx {row_key}, call TEXT NOT NULL, ns TEXT NOT NULL,
        principal TEXT, upstream TEXT, tool TEXT, session TEXT, outcome TEXT NOT NULL
    )""",
    *(
        f"CREATE INDEX calls_{column} ON calls ({column} {{in_order}})"
        for column in ("ns", "principal", "upstream", "tool", "session", "outcome")
    ),
)


_ENTRIES = """
    SELECT idx, fields ->> 'kind' AS kind, fields ->> 'ns' AS ns,
           fields ->> 'call' AS call, fields ->> 'outcome' AS outcome, fields ->> 'task' AS task
    FROM (SELECT idx, {leaf} AS fields FROM records WHERE idx >= ? AND idx < ? {once}) leaves
"""
# The newest known outcome stands: a late result replaces `unknown`, and `unknown` replaces nothing.
_OUTCOME = """
    COALESCE(
        (SELECT r.outcome FROM entries r WHERE r.call = e.call AND r.outcome IS NOT NULL
         ORDER BY r.outcome = 'unknown', r.idx DESC LIMIT 1),
        'pending')
"""
_CALLS = f"""
    SELECT idx, call, ns, fields ->> 'principal' AS principal, fields ->> 'upstream' AS upstream,
           fields ->> 'tool' AS tool, fields ->> 'session' AS session, {_OUTCOME} AS outcome
    FROM (
        SELECT idx, call, ns, {{leaf}} AS fields FROM entries JOIN records USING (idx)
        WHERE entries.idx >= ? AND entries.idx < ? AND kind IN ('request', 'refusal') {{once}}) e
"""
_CLOSE_EARLIER_CALLS = f"""
    UPDATE calls AS e SET outcome = {_OUTCOME}
    WHERE idx IN (
        SELECT opening.idx FROM entries closing JOIN entries opening ON opening.call = closing.call
        WHERE closing.idx >= ? AND closing.idx < ? AND closing.outcome IS NOT NULL AND opening.idx < ?)
"""
_COLUMNS = {
    "entries": (_ENTRIES, ("kind", "ns", "call", "outcome", "task")),
    "calls": (_CALLS, ("call", "ns", "principal", "upstream", "tool", "session", "outcome")),
}


def _step(start: int, end: int) -> list[Statement]:
    return [
        (f"INSERT INTO entries {_ENTRIES}", (start, end)),
        (f"INSERT INTO calls {_CALLS}", (start, end)),
        (_CLOSE_EARLIER_CALLS, (start, end, start)),
    ]


INDEX = Derived("indexed", ["entries", "calls"], _DEFINITIONS, _step)
extent = INDEX.extent


async def catch_up(database: Database) -> None:
    """Index every record that was committed before this call."""
    await INDEX.extend(database, *await extent(database))


async def first_mismatch(reader: Reader, size: int) -> tuple[str, int] | None:
    """Compare the index of the first `size` records with their leaves. Return a table and a record."""
    for table, (query, columns) in _COLUMNS.items():
        differs = " OR ".join(f"stored.{column} IS DISTINCT FROM due.{column}" for column in columns)
        [(wrong, count)] = await reader.fetch(
            f"""SELECT min(CASE WHEN {differs} THEN due.idx END), count(*)
                FROM ({query}) due LEFT JOIN {table} stored ON stored.idx = due.idx""",
            0,
            size,
        )
        [(rows,)] = await reader.fetch(f"SELECT count(*) FROM {table}")
        if wrong is None and rows != count:
            [(wrong,)] = await reader.fetch(
                f"SELECT min(idx) FROM (SELECT idx FROM {table} EXCEPT SELECT idx FROM ({query}) due) strays", 0, size
            )
        if wrong is not None:
            return table, wrong
    return None
