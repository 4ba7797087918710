"""The commands and the console on a small and a large log, on both databases."""

import tempfile
from contextlib import ExitStack

import orjson

from benchmarks import console, subjects
from benchmarks.filling import fill
from benchmarks.report import table
from tests.support.predecessors import run_inspeximus

SIZES = (10_000, 1_000_000)
COMMANDS = ("log --outcome error", "log --tool read_file", "show ID", "receipt ID", "status")
COMMANDS += ("log --contains absent", "export", "verify")
PEER = """
import time
m = Inspeximus("store.json", receipts=True, receipt_key="11" * 32)
for n in range(500):
    m.remember(f"memory number {n}")
began = time.perf_counter()
assert m.verify_writes()[0]
print(500 / (time.perf_counter() - began))
"""


async def stores(seconds: float) -> None:
    commands, pages = {}, {}
    for database in ("SQLite", "PostgreSQL"):
        for size in SIZES:
            with ExitStack() as stack:
                environment = stack.enter_context(subjects.data_folder())
                environment |= {} if database == "SQLite" else stack.enter_context(subjects.postgres_store())
                await fill(environment, size)
                newest = subjects.cli(environment, "log", "--namespace", "support", "--limit", "1", "--json")
                name, call_id = f"{database}, {size:,}", orjson.loads(newest)["call_id"]
                lines = [line.replace("ID", call_id).split() for line in COMMANDS]
                commands[name] = [subjects.measured(environment, *line) for line in lines]
                pages[name] = await console.measure(environment, call_id, seconds)
    rows = zip(COMMANDS, *commands.values(), strict=True)
    cells = [[line, *(f"{took:.2f} s, {resident:.0f} MB" for took, resident in row)] for line, *row in rows]
    table("Commands", ["", *commands], cells)
    table("The console, median ms", ["", *pages], list(zip(console.ROWS, *pages.values(), strict=True)))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as keys:
        theirs = float(run_inspeximus(folder, PEER, INSPEXIMUS_KEY_HOME=keys))
    ours = 2 * SIZES[-1] / commands[f"SQLite, {SIZES[-1]:,}"][-1][0]
    table("Records verified a second", ["mcp-audit-proxy", "inspeximus", "ratio"], [[ours, theirs, ours / theirs]])
