"""`install` and `uninstall`, on clients' files as people keep them."""

import asyncio
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit_proxy.config import wrapping
from mcp_audit_proxy.config.jsonc import Document
from tests.support.home import STDIO_SERVER, stdio_entry
from tests.support.pipe import Pipe

WRITTEN = """\ufeff// Ada's servers
{
\t"servers": {
\t\t"remote": {
\t\t\t"type": "http", // the hosted one
\t\t\t"url": "https://example.com/mcp",
\t\t\t"headers": { "Authorization": "Bearer ${input:key}" },
\t\t},
\t\t"files": {
\t\t\t"command": "npx",
\t\t\t"args": [ // what it may read
\t\t\t\t"-y", "server", /* é */ "--", "${workspaceFolder}",
\t\t\t],
\t\t\t"env": { "API_KEY": "hunter2hunter2" }
\t\t},
\t\t"bare": { "command": "./run" },
\t\t"empty": {
\t\t\t"command": "uvx",
\t\t\t"args": []
\t\t},
\t\t"signs-in": { "url": "https://example.com/mcp", "oauth": { "clientId": "x" } },
\t\t"socket": { "type": "ws", "url": "wss://example.com" },
\t},
}
""".replace("\n", "\r\n")


@pytest.fixture
def user(home, tmp_path):
    """An empty user's folder, for the commands to look in."""
    (folder := tmp_path / "user").mkdir()
    for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "COPILOT_HOME"):
        home.environment.pop(name, None)
    home.environment["HOME"] = str(folder)
    return folder


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


async def test_install_keeps_all_else_is_safe_twice_and_is_undone_to_the_byte(home, tmp_path):
    (real := tmp_path / "dotfiles.json").write_bytes(WRITTEN.encode())
    real.chmod(0o640)
    (path := tmp_path / "mcp.json").symlink_to(real)
    preview = (await home.run("install", path, "--dry-run")).out
    assert ('"command": "npx",' in preview, '"wrap"' in preview, "hunter2" in preview) == (True, True, False)
    assert (real.read_bytes(), list(tmp_path.glob("*.bak"))) == (WRITTEN.encode(), [])

    out = (await home.run("install", path)).out
    assert [line.split(":")[0].strip() for line in out.splitlines() if "NOT AUDITED" in line] == ["signs-in", "socket"]
    installed = real.read_bytes().decode()
    servers = Document(installed).value["servers"]
    assert all(os.path.isabs(servers[name]["command"]) for name in ("remote", "files", "bare", "empty"))  # noqa: PTH117
    assert (installed.count('"--memory"'), "--memory" in servers["files"]["args"]) == (1, True)
    assert servers["files"]["args"][-6:] == ["--", "npx", "-y", "server", "--", "${workspaceFolder}"]
    assert "${input:key}" not in json.dumps(servers["remote"]["args"])
    assert all(comment in installed for comment in ("Ada's", "the hosted one", "what it may read", "/* é */"))

    assert (await home.run("install", path)).out.count("already audited") == 4
    [backup] = tmp_path.glob("*.bak")
    assert (real.read_bytes().decode(), backup.read_bytes()) == (installed, WRITTEN.encode())
    for _ in range(2):
        await home.run("uninstall", path)
    assert (real.read_bytes(), path.is_symlink(), real.stat().st_mode & 0o777) == (WRITTEN.encode(), True, 0o640)


async def test_uninstall_keeps_edits_made_since_even_if_the_client_rewrote_the_file(home, tmp_path):
    servers = {
        "a": {"command": "x", "args": ["1"]},
        "web": {"type": "sse", "url": "https://a", "headers": {"X-Key": "k"}},
    }
    path = write(tmp_path / "mcp.json", {"mcpServers": servers})
    await home.run("install", path)
    edited = json.loads(path.read_text())
    edited["mcpServers"]["a"]["args"].append("2")
    edited["mcpServers"]["web"]["env"] = {"ADDED": "secret", "MCP_HEADER_X_KEY": "new"}
    edited["mcpServers"]["later"] = {"command": "y"}
    write(path, edited | {"theme": "dark"})
    await home.run("uninstall", path)
    servers["a"]["args"].append("2")
    servers["web"]["headers"]["X-Key"] = "new"
    assert json.loads(path.read_text()) == {"mcpServers": servers | {"later": {"command": "y"}}, "theme": "dark"}


async def test_one_command_audits_all_four_clients_with_memory_once_each(home, user, upstream):
    local, remote = stdio_entry(), {"type": "http", "url": upstream.url, "headers": {"Authorization": "Bearer k"}}
    files = [
        write(user / ".config/Claude/claude_desktop_config.json", {"mcpServers": {"a": local, "b": local}}),
        write(
            user / ".claude.json", {"projects": {"/work": {"mcpServers": {"c": local}}}, "mcpServers": {"d": remote}}
        ),
        write(user / ".cursor/mcp.json", {"mcpServers": {"off": local | {"disabled": True}, "e": local}}),
        write(user / ".config/Code/User/mcp.json", {"servers": {"f": local}}),
    ]
    second = write(user / ".config/Code/User/settings.json", {"editor.fontSize": 14, "mcp": {"servers": {"g": local}}})
    shared = write(user / "project/.mcp.json", {"mcpServers": {"team": local}})
    before = [path.read_text() for path in (*files, second, shared)]
    assert "NOT AUDITED: team in .mcp.json" in (await home.run("install", cwd=shared.parent)).out
    assert [path.read_text().count("--memory") for path in (*files, second)] == [1, 1, 1, 1, 0]

    names = []
    for path in (*files, second):
        document = Document(path.read_text())
        for place in wrapping.servers(document):
            entry, pipe = document.get(place), asyncio.subprocess.PIPE
            # As a desktop client starts it: none of the shell's variables, and hardly a PATH.
            environment = {"PATH": "/usr/bin:/bin", **entry.get("env", {})}
            process = await asyncio.create_subprocess_exec(
                entry["command"], *entry["args"], env=environment, stdin=pipe, stdout=pipe
            )
            client = Pipe(process)
            await client.initialize()
            assert ("store_memory" in json.dumps(await client.request("tools/list"))) == ("--memory" in entry["args"])
            await client.text("echo")
            assert await client.end() == 0
            names.append(place[-1])
    assert [(call["upstream"], call["outcome"]) for call in await home.calls()] == [(name, "ok") for name in names]
    assert (len(names), upstream.received()[0].headers["Authorization"]) == (8, "Bearer k")
    await home.run("uninstall")
    assert [path.read_text() for path in (*files, second, shared)] == before


async def test_a_broken_file_is_left_alone_and_the_others_are_still_done(home, user):
    assert "no client's settings were found" in (await home.run("install", status=1)).err
    assert 'did you mean "cursor"' in (await home.run("install", "curser", status=1)).err
    good = write(user / ".cursor/mcp.json", {"mcpServers": {"a": {"command": STDIO_SERVER[0]}}})
    (broken := user / ".claude.json").write_text('{"mcpServers": {\n"a": }')
    assert ".claude.json: line 2" in (await home.run("install", status=1)).err
    assert ("wrap" in good.read_text(), broken.read_text()) == (True, '{"mcpServers": {\n"a": }')


async def test_install_mends_the_path_after_the_program_has_moved(home, tmp_path):
    moved = {"command": "/gone/mcp-audit-proxy", "args": ["wrap", "--timeout", "5", "--", "x"]}
    path = write(tmp_path / "mcp.json", {"mcpServers": {"a": moved}})
    await home.run("install", path)
    entry = json.loads(path.read_text())["mcpServers"]["a"]
    assert (os.access(entry["command"], os.X_OK), entry["args"]) == (True, moved["args"])


words = st.text('a/*"\\,]} é-', max_size=4)
local_entries = st.fixed_dictionaries(
    {"command": words.filter(bool)}, optional={"args": st.lists(words, min_size=1), "env": st.just({})}
)
remote_entries = st.fixed_dictionaries(
    {"url": st.just("https://a//b")},
    optional={
        "type": st.sampled_from(["sse", "http"]),
        "headers": st.dictionaries(st.sampled_from(["A-b", "c"]), words),
    },
)
entries = (local_entries | remote_entries).flatmap(lambda entry: st.permutations(list(entry.items())).map(dict))


@given(st.dictionaries(words, entries, max_size=3), st.sampled_from([None, 2]), st.sampled_from([None, (",", ":")]))
def test_unwrapping_undoes_wrapping_to_the_byte(servers, indent, separators):
    document = Document(
        text := json.dumps({"mcpServers": servers}, indent=indent, separators=separators, ensure_ascii=False)
    )
    for place in wrapping.servers(document):
        wrapping.wrap(document, place, ["/bin/mcp-audit-proxy"], ["--home", "/data"])
        assert wrapping.our_arguments(document.get(place))
    assert all(wrapping.unwrap(document, place) for place in wrapping.servers(document))
    assert document.text == text


async def test_uninstall_names_and_leaves_what_was_wrapped_by_hand(home, tmp_path):
    written = [
        ["--config", "${userHome}/audit.toml"],
        ["--header", "Authorization: Bearer abc", "https://a"],
        ["--env", "K=v", "--", "node", "s.js"],
        ["npx", "mcp-remote", "https://a"],
        ["https://a", "--timeout", "30"],
    ]
    servers = {f"s{n}": {"command": "mcp-audit-proxy", "args": ["wrap", *args]} for n, args in enumerate(written)}
    path = write(tmp_path / "mcp.json", {"mcpServers": servers})
    assert (await home.run("uninstall", path)).out.count("left as it is") == len(written)
    assert json.loads(path.read_text()) == {"mcpServers": servers}


async def test_an_editors_settings_may_repeat_other_keys_and_spell_ours_with_a_dot(home, tmp_path):
    servers = '{"a": {"command": "x"}, "b": {"command": "x --with arguments"}}'
    (path := tmp_path / "settings.json").write_text(f'{{"font": 1, "font": 2, "mcp.servers": {servers}}}')
    out = (await home.run("install", path)).out
    assert ("a: audited" in out, "b: NOT AUDITED" in out) == (True, True)
