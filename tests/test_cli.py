"""The commands, run as a user runs them."""

import asyncio
import json
import os
import pty
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from mcp_audit_proxy import settings as all_settings
from mcp_audit_proxy.cli import cli
from mcp_audit_proxy.evidence.masking import mask
from mcp_audit_proxy.times import iso_time
from tests.support.home import eventually
from tests.support.tools import ROOT, program


async def test_the_demo_catches_its_edit_and_leaves_nothing_behind(home):
    out = (await home.run("demo")).out
    assert re.search(r"refund_order +ok.*intact: .*tampered: record \d+", out, re.DOTALL)
    assert not home.path.exists()


@pytest.mark.databases("sqlite", "postgres")
async def test_a_new_user_audits_the_real_filesystem_server(home, tmp_path):
    (files := tmp_path / "my files").mkdir()
    proxy = await home.serve("--", program("mcp-server-filesystem"), files)
    env = {"MCP_AUDIT_TOKEN": await home.token("alice", "--name", "laptop"), "MCP_AUDIT_URL": proxy.url}
    assert {"write_file", "store_memory"} <= {
        tool["name"] for tool in (await home.run("tools", "--json", env=env)).objects()
    }
    await home.run("call", "write_file", f"path={files / 'a.txt'}", "content=007", env=env)
    assert (
        await home.run("call", "read_text_file", json.dumps({"path": str(files / "a.txt")}), env=env)
    ).out == "007\n"
    await home.run("call", "read_text_file", f"path={tmp_path}", env=env, status=1)
    await home.run("call", "inspect_memories", "limit=3", env=env)
    calls = await home.calls("--principal", "laptop")
    assert [(call["upstream"], call["tool"], call["outcome"]) for call in calls] == [
        ("main", "write_file", "ok"),
        ("main", "read_text_file", "ok"),
        ("main", "read_text_file", "tool_error"),
        ("memory", "inspect_memories", "ok"),
    ]
    assert '"content": "007"' in (await home.run("show", calls[0]["call_id"][:20])).out
    [status] = (await home.run("status", "--json")).objects()
    assert (status["calls"], status["proxies"][0]["url"]) == ({"ok": 3, "tool_error": 1}, proxy.url)
    assert "revoked" in (await home.run("tools", env=env | {"MCP_AUDIT_TOKEN": "wrong"}, status=1)).err
    await proxy.stop()
    assert "cannot reach" in (await home.run("tools", env=env, status=1)).err
    assert "none is running" in (await home.run("status")).out


@pytest.mark.databases("sqlite", "postgres")
async def test_log_filters_and_limits(filled):
    calls = await filled.calls()
    middle = calls[150]["time"]
    for options, keep in [
        (("--namespace", "bob"), lambda call: call["namespace"] == "bob"),
        (("--namespace", "nobody", "--tool", "echo"), lambda call: False),
        (
            ("--principal", "alice", "--upstream", "main"),
            lambda call: (call["principal"], call["upstream"]) == ("alice", "main"),
        ),
        (("--tool", "echo"), lambda call: call["tool"] == "echo"),
        (("--outcome", "DENIED"), lambda call: call["outcome"] == "denied"),
        (("--session", calls[-1]["session"]), lambda call: call["session"] == calls[-1]["session"]),
        (("--since", middle), lambda call: call["time"] >= middle),
        (("--until", middle), lambda call: call["time"] < middle),
        (("--since", "2 hours", "--until", calls[-1]["time"][:10]), lambda call: True),
    ]:
        assert await filled.calls(*options) == list(filter(keep, calls)), options
    assert len(calls) == 310
    assert (await filled.run("log", "--json", "--limit", "3")).objects() == calls[-3:]
    assert len((await filled.run("log")).out.splitlines()) == 51
    assert "2027-01-31" in (await filled.run("log", "--since", "01/02/2027", status=2)).err


@pytest.mark.databases("sqlite", "postgres")
async def test_log_follows_calls_as_they_end(home):
    client = await (await home.serve_stdio()).client()
    await client.call("echo")
    follower = await home.spawn("log", "--follow", "--json")
    await follower.stdout.readline()
    answer = await client.call("echo", seconds=0.6)
    call = json.loads(await follower.stdout.readline())
    assert (call["call_id"], call["outcome"], call["duration_ms"] > 600) == (answer.call_id, "ok", True)
    follower.send_signal(signal.SIGINT)
    assert await follower.wait() == 0


@pytest.mark.databases("sqlite", "postgres")
async def test_show_masks_credentials_and_revealing_them_is_recorded(home):
    client = await (await home.serve_stdio()).client()
    secrets = {
        "password": "hunter2",
        "text": 'curl -H "Authorization: Bearer abc.def" postgres://me:s3cret@db\nghp_' + "a" * 36,
    }
    answer = await client.call("raw", **secrets, price=1.5)
    for options in ((), ("--json",)):
        out = (await home.run("show", answer.call_id, *options)).out
        assert "1.5" in out
        assert not any(secret in out for secret in ("hunter2", "abc.def", "s3cret", "ghp_"))
    assert home.leaves("reveal") == []
    assert "hunter2" in (await home.run("show", answer.call_id, "--reveal")).out
    assert [leaf["of"] for leaf in home.leaves("reveal")] == [answer.call_id]


fragments = st.sampled_from(
    ["password", "token=", ": ", '"', "\\", "Bearer ", "://a:", "@", "sk-" + "a" * 20, "\n", "pm_" + "a" * 20, "é"]
)
hostile = st.lists(fragments, max_size=6).map("".join)


@given(
    st.recursive(
        hostile | st.integers(), lambda inner: st.dictionaries(hostile, inner) | inner.map(json.dumps), max_leaves=5
    )
)
def test_masked_json_is_still_json(value):
    assert type(json.loads(mask(json.dumps({"a": value})))) is dict


@given(
    st.permutations(["subject", "predicate", "value", "current"]), st.text('"\\{}[]:, \n', max_size=6), st.booleans()
)
def test_a_facts_value_is_masked_in_any_order_and_inside_a_string(order, odd, number):
    secret = 97531 if number else f"{odd}97531{odd}"
    members = {"subject": odd, "predicate": "wifi password", "value": secret, "current": [1.5, secret]}
    both = [{name: members[name] for name in order}, {"predicate": "city", "value": "Bern"}]
    shown = json.loads(mask(json.dumps({"note": odd, "text": json.dumps(both), "data": both})))
    hidden = both[0] | {"value": "[masked]", "current": "[masked]"}
    assert shown["data"] == json.loads(shown["text"]) == [hidden, both[1]]


@pytest.mark.databases("sqlite", "postgres")
async def test_a_callers_text_cannot_act_on_the_terminal(home):
    client = await (await home.serve_stdio()).client("a\x1b[2Jb")
    answer = await client.call("[red]\x1b]0;x\x07\nfake row", text="\u202e\x9b")
    for command in (("log",), ("show", answer.call_id), ("token", "list")):
        out = (await home.run(*command)).out
        assert "\\x1b" in out
        assert all(line.isprintable() for line in out.split("\n"))
    assert len((await home.run("log")).out.splitlines()) == 2


async def test_long_work_shows_progress_on_a_terminal_and_keeps_it_out_of_the_result(filled):
    screen, terminal = pty.openpty()
    process = await filled.spawn("export", stderr=terminal, env={"TERM": "xterm"})
    out, _ = await process.communicate()
    assert b"exporting" in await asyncio.to_thread(os.read, screen, 65_536)
    assert all(json.loads(line) for line in out.splitlines())
    os.close(screen)
    os.close(terminal)


async def test_token_create_prints_the_token_alone_and_records_who_made_it(home):
    assert re.fullmatch(r"mcpa_[\w-]{43}\n", (await home.run("token", "create", "a", "--scope", "Audit, call")).out)
    [made] = (await home.run("token", "create", "a", "--expires", "2099-01-31", "--json")).objects()
    first, second = home.leaves("token")
    assert (first["scopes"], second["scopes"]) == (["call", "audit"], ["call", "memory"])
    assert (made["id"], iso_time(second["expires"])) == (second["token"], "2099-01-31T00:00:00.000000Z")


@pytest.mark.parametrize(
    ("arguments", "env", "status", "says"),
    [
        (("serve",), {"MCP_AUDIT_PROT": "1"}, 1, 'did you mean "MCP_AUDIT_PORT"'),
        (("serve",), {"MCP_AUDIT_MAX_CALLS": "many"}, 1, "MCP_AUDIT_MAX_CALLS"),
        (("serve",), {"MCP_AUDIT_HOME": "/dev/null/x"}, 1, "cannot use the data folder"),
        (("serve", "--env", "NOT_SET_ANYWHERE", "--", "true"), {}, 1, "NOT_SET_ANYWHERE"),
        (("serve", "--", "no-such-program"), {}, 1, '"no-such-program" was not found'),
        (("serve", "http://"), {}, 1, "not a valid URL"),
        (("token", "create", ""), {}, 1, "1 to 200"),
        (("token", "create", "x" * 201), {}, 1, "1 to 200"),
        (("token", "create", "a", "--scope", "root"), {}, 1, 'unknown scope "root"'),
        (("token", "create", "a", "--expires", "2001-01-01"), {}, 2, "has passed"),
        (("log",), {}, 1, "there is no log"),
        (("tools",), {}, 1, "no token"),
        (("tools", "--token", "mcpa_…"), {}, 1, "cut short"),
        (("tools", "--token", "t", "--url", "http://127.0.0.1:PORT/mcp"), {}, 1, "not a valid URL"),
        (("serve", "--cwd", "/no/such", "--", "true"), {}, 1, "no folder /no/such"),
        (("serve", "--header", "Bad Name: x", "http://127.0.0.1"), {}, 1, "not a valid header"),
    ],
)
async def test_a_mistake_is_named(home, arguments, env, status, says):
    assert says in (await home.run(*arguments, env=env, status=status)).err


async def test_a_taken_port_is_named_and_kubernetes_service_variables_are_not_mistakes(home):
    links = {
        "MCP_AUDIT_PROXY_SERVICE_HOST": "x",
        "MCP_AUDIT_PORT": "tcp://x:80",
        "MCP_AUDIT_PROXY_PORT_80_TCP_ADDR": "x",
    }
    proxy = await home.serve(env=links)
    assert "cannot listen" in (await home.run("serve", "--port", proxy.base.rpartition(":")[2], status=1)).err
    await eventually(lambda: home.leaves("stop"))


def test_every_setting_command_and_option_is_in_the_docs():
    docs = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))

    def words(command):
        yield from (f"`{param.opts[0]}" for param in command.params if param.opts[0].startswith("--"))
        for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
            yield name
            yield from words(command.get_command(None, name))

    shapes = [shape for shape in vars(all_settings).values() if hasattr(shape, "__struct_fields__")]
    assert [word for word in words(cli) if word not in docs] == []
    # One page has all of a table's keys, so that a common name is not taken as documented by another table's.
    pages = [page.read_text() for page in (ROOT / "docs").rglob("*.md")]
    for shape in shapes:
        lacking = ([name for name in shape.__struct_fields__ if f"`{name}`" not in page] for page in pages)
        assert min(lacking, key=len) == [], shape


@pytest.mark.parametrize(
    ("page", "shape"),
    [
        ("configuration", all_settings.Settings),
        ("identity", all_settings.OidcSettings),
        ("memory", all_settings.MemorySettings),
        ("model", all_settings.ModelSettings),
        ("anchors", all_settings.AnchorSettings),
    ],
)
def test_each_default_that_is_a_number_or_a_switch_is_as_documented(page, shape):
    table = re.search(r"\| Default \|.*?\n\n", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[0]
    said = {
        name.strip(" `"): re.findall(r"[\w.]+", row.split("|")[2])
        for row in table.splitlines()[2:-1]
        for name in row.split("|")[1].split(",")
    }
    defaults = {one.name: one.default for one in structs.fields(shape) if isinstance(one.default, int | float)}
    assert defaults
    assert {name: value for name, value in defaults.items() if json.dumps(value) not in said[name]} == {}


def test_the_docs_links_lead_somewhere_and_their_json_is_valid():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = page.read_text()
        for example in re.findall(r"```json\n(.*?)```", text, re.DOTALL):
            assert json.loads(example), page
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path if path else page).read_text(errors="replace"))
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page
