"""Every shell line in the docs is run here or listed in NOT_RUN, and every command that they name is parsed."""

import asyncio
import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse, takewhile

import click
import pytest

from mcp_audit_proxy.cli import cli
from tests.support.authorization_server import AuthorizationServer
from tests.support.home import Home, stdio_entry, stdio_table
from tests.support.manual import PAGES, Terminal, code_spans, shell_lines
from tests.support.predecessors import run_inspeximus, szl_recall
from tests.support.tools import ROOT, program

RUN = re.compile(r"mcp-audit-proxy |export \w+=|cd deploy/|test -e \.env ")
# How a line begins: why it is not run here, and the test that comes closest.
NOT_RUN = {
    "make (demo|test|lint|tools|benchmark)": ("installs packages", "test_an_installed_copy_audits_and_proves_a_call"),
    "pip install ": ("installs packages", "test_an_installed_copy_audits_and_proves_a_call"),
    "make binary|dist/mcp-audit-proxy demo": ("takes minutes", "test_the_binary_serves_wraps_verifies"),
    "docker (build|run|exec) ": ("needs Docker", "test_the_dockerfiles_install_steps_give_a_proxy"),
    "docker compose up ": ("needs Docker", "test_the_postgres_compose_file_makes_its_keys"),
    "sudo (install|useradd|systemctl|systemd-run) ": ("needs root", "test_the_unit_and_the_release_workflow_pass"),
    "helm (install|test|upgrade) |kubectl (get|exec) ": ("needs a cluster", "test_a_sidecar_keeps_its_keys_tokens"),
    "kubectl create secret ": ("needs a cluster", "test_a_gateway_on_postgres_runs_several_upstreams"),
}
# Where success alone would say too little: how a command begins, and a part of what it prints.
PRINTS = {
    "call list_allowed_directories": "Allowed directories",
    "log --contains": "echo",
    "timeline": "Rue Haute",
    "report subject": "Rue Haute",
    "hold list": "case 17",
    "events": "incident",
    "memory replay": "tester",
    "install": "notes",
    "import recall.db": "1 audit rows are intact",
    "import store.json": "1 memories",
}
FIRST_USE = ("README.md", "docs/postgres.md")
CLIENT_FILES = (
    ".config/Claude/claude_desktop_config.json",
    ".claude.json",
    ".cursor/mcp.json",
    ".config/Code/User/mcp.json",
)


async def fill(home):
    """Return a call about Maria Lopez. Upstream `crm` is left with a tool that waits for approval."""
    proxy = await home.serve_toml(stdio_table("crm", "primary = true\npin = true"))
    shop, alice = await proxy.client("shop", "/mcp?session=order-7"), await proxy.client()
    await shop.tools()
    await shop.data("store_memory", text="Maria Lopez lives at 12 Rue Haute")
    answer = await shop.call("echo", text="Ship to Maria Lopez, 12 Rue Haute")
    await alice.data("remember_fact", subject="alice", predicate="role", value="tester")
    await shop.call("add_tool", name="refund")
    await shop.tools()
    await proxy.stop()
    await home.close()
    return answer.call_id


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("used") / "home")
    with ThreadPoolExecutor() as threads:
        return home.path, threads.submit(asyncio.run, fill(home)).result()


@pytest.fixture
async def guarded(upstream):
    async with AuthorizationServer(upstream) as server:
        yield server


@pytest.fixture
def terminal(home):
    terminal = Terminal(home)
    shutil.copytree(ROOT / "deploy/compose", terminal.folder / "deploy/compose", ignore=shutil.ignore_patterns(".env"))
    for file in (terminal.user / name for name in CLIENT_FILES):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"servers" if "Code" in file.parts else "mcpServers": {"notes": stdio_entry()}}))
    return terminal


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(RUN.match, shell_lines(page)))])
async def test_a_page_works_from_top_to_bottom(page, terminal, home, used, upstream, guarded, issuer, claude, request):
    folder, (store, call_id), lines = terminal.folder, used, shell_lines(page)
    if page not in FIRST_USE:
        shutil.copytree(store, home.path)
    stand_ins = {
        r"\bCALL_ID\b": call_id,
        r"\bSESSION\b": "order-7",
        r"\bDIR\b": str(folder),
        r"(?<=login )NAME\b": "work",
        r"(?<=[ '])/(?=backups/|data/)": f"{folder}/",
        r"https://example\.com/mcp|http://127\.0\.0\.1:3000/v1/mcp": upstream.url,
        r"(?<=port )\d+": "0",
    }
    for line in filter(RUN.match, lines):
        # What the page asks its reader to have, or to do, before this line.
        if "npx " in line:
            program("mcp-server-filesystem")
        elif "postgresql://" in line:
            stand_ins[r"postgresql://[^\s\x27]+"] = request.getfixturevalue("postgres").url
            terminal.variables["MCP_AUDIT_DATABASE_SCHEMA"] = home.schema
        elif line == "mcp-audit-proxy move":
            await terminal.stop()
            moved = {"MCP_AUDIT_HOME": str(shutil.copytree(store, folder / "old"))}
            terminal.variables |= moved | {"MCP_AUDIT_DATABASE_SCHEMA": f"{home.schema}_moved"}
            del terminal.variables["MCP_AUDIT_KEYS_DIR"]
        elif " login " in line:
            (folder / "audit.toml").write_text(f'[upstreams.work]\nurl = "{guarded.url}"')
        elif "--forward-token" in line:
            (folder / "audit.toml").write_text(issuer.toml())
        elif " import recall.db" in line:
            async with szl_recall(folder / "recall.db", claude, "alice") as old:
                await old.call("get_memory_stats")
        elif " import store.json" in line:
            run_inspeximus(folder, 'm = Inspeximus("store.json"); m.remember("Invoices go out monthly"); m.flush()')

        line = re.sub(r"\s+# .*", "", line)
        for placeholder, value in stand_ins.items():
            line = re.sub(placeholder, value, line)
        command = line.removeprefix("mcp-audit-proxy ")
        if command.startswith("serve "):
            await terminal.serve(line)
            tool = "list_allowed_directories" if "npx " in line else "echo"
            await terminal.run(
                f'token=$(mcp-audit-proxy token create reader); mcp-audit-proxy call {tool} --token "$token"'
            )
            continue
        printed = await terminal.run(line)
        assert all(part in printed for start, part in PRINTS.items() if command.startswith(start)), (line, printed)
        if command.startswith("hold place"):
            stand_ins[r"(?<=release )ID\b"] = printed.strip()

    await terminal.stop()
    assert "intact" in await terminal.run("mcp-audit-proxy verify")
    for secrets in folder.rglob(".env"):
        required = re.findall(r"\$\{(\w+):?\?", secrets.with_name("compose.yaml").read_text())
        assert set(required) == set(re.findall(r"(?m)^(\w+)=\w{64}$", secrets.read_text()))


def test_every_line_is_run_or_listed_with_a_reason_and_a_test():
    others = [line for page in PAGES for line in shell_lines(page) if not RUN.match(line)]
    assert [line for line in others if not any(re.match(start, line) for start in NOT_RUN)] == []
    assert [start for start in NOT_RUN if not any(re.match(start, line) for line in others)] == []
    tests = "".join(file.read_text() for file in ROOT.glob("tests/test_*.py"))
    assert [test for _, test in NOT_RUN.values() if f"def {test}" not in tests] == []


def test_every_make_target_exists():
    texts = [text for page in PAGES for text in shell_lines(page) + code_spans(page)]
    named = {found[1] for text in texts if (found := re.match(r"make (\w+)", text))}
    assert named <= set(re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text()))


def mistake_in(text, *, whole):
    """What click has against these arguments. Nothing is run. Unless they are `whole`, values may be left out."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words, command = list(takewhile(lambda word: word not in ("|", ">", ")", "..."), lexer)), cli
    try:
        while isinstance(command, click.Group) and words and (whole or not words[0].isupper()):
            _, command, words = command.resolve_command(click.Context(command), words)
        if not isinstance(command, click.Group):
            command.make_context(command.name, words)
    except (click.BadParameter, click.BadOptionUsage) as error:
        return error.format_message() if whole else None
    except click.UsageError as error:
        return error.format_message()
    return None


@pytest.mark.parametrize("page", PAGES)
def test_every_command_that_is_named_parses(page):
    lines, spans = shell_lines(page), code_spans(page)
    ours = re.compile(r'(?:^|^dist/|[ (])mcp-audit-proxy(?::\S+)? (?!chain verdict)([a-z].*?)(?:\)")?$')
    whole = [found[1] for text in [*filterfalse(RUN.match, lines), *spans] if (found := ours.search(text))]
    # In prose the program's name is mostly left out, as in `key rotate --prepare`.
    names = "|".join(cli.list_commands(click.Context(cli)))
    short = [text for text in spans if re.fullmatch(rf"({names}) [^=\[]+", text)]
    short += re.findall(r"#.* or: (.*)", "\n".join(lines))
    mistakes = {text: mistake_in(text, whole=text in whole) for text in whole + short}
    assert {text: mistake for text, mistake in mistakes.items() if mistake} == {}


@pytest.mark.parametrize("text", ["logs", "key spin", "log --nope", "status extra", "token create", "log --limit x"])
def test_a_wrong_command_would_be_noticed(text):
    assert mistake_in(text, whole=True)
