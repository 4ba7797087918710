"""Files as people save them give the same settings as clean ones, or a message that names the place."""

import re
from pathlib import Path

import pytest

from mcp_audit_proxy.config.load import load_settings
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.settings import UpstreamSettings
from tests.support.home import STDIO_SERVER
from tests.support.tools import ROOT

ENVIRONMENT = {"TOKEN": "t0k", "EMPTY": ""}
EXPECTED = {
    "files": UpstreamSettings(command="npx", args=["-y", "/data/${namespace}", "8080"], env={"A": "fallback"}),
    "web": UpstreamSettings(url="https://example.com/a//b", headers={"Authorization": "Bearer t0k"}, transport="http"),
}
SAME = {
    "toml": """
        [upstreams.files]  # a comment
        command = "npx"
        args = ["-y", "/data/${namespace}", 8080,]
        env = { A = "${EMPTY:-fallback}" }
        [upstreams.web]
        URL = "https://example.com/a//b"
        transport = "HTTP"
        headers = { Authorization = "Bearer ${TOKEN}" }""",
    "claude": """{"globalShortcut": "", "mcpServers": {
        "files": {"command": "npx", "args": ["-y", "/data/${namespace}", "8080"], "env": {"A": "${UNSET:-fallback}"},
                  "autoApprove": ["read"], "timeout": 60},
        "off": {"disabled": true, "command": "${UNSET}"},
        "web": {"type": "streamable-http", "url": "https://example.com/a//b",
                "headers": {"Authorization": "Bearer ${TOKEN}"}}}}""",
    "vscode": """// my servers
        { "inputs": [], /* "x": 1, */ "servers": {
          "files": {"type": "stdio", "command": "npx", "args": ["-y", "/data/${namespace}", "8080", /* last */],
                    "env": {"A": "fallback",},},
          "web": {"type": "http", "url": "https://example.com/a//b", // the "web" one
                  "headers": {"Authorization": "Bearer ${env:TOKEN}"}},
        }, }""",
}


def load(tmp_path, content, environment=ENVIRONMENT, **flags):
    (path := tmp_path / "audit.conf").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(environment, flags, path)


@pytest.mark.parametrize("kind", SAME)
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_the_same_servers_however_they_are_written(tmp_path, kind, save):
    assert load(tmp_path, save(SAME[kind])).upstreams == EXPECTED


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ('[upstreams.files]\ncomand = "x"', 'unknown setting "upstreams.files.comand".*did you mean "command"'),
        ("prot = 1", 'unknown setting "prot".*did you mean "port"'),
        ('port = "eighty"', '"port": Expected `int`'),
        ('[upstreams.a]\ncommand = "x"\nargs = "-y"', '"upstreams.a.args": Expected `array`'),
        ('[upstreams.a]\ncommand = "x"\nisolation = "user"', '"upstreams.a.isolation" cannot be.*namespace, session'),
        ('[upstreams.a]\nurl = "example.com"', '"upstreams.a.url" is not a valid URL'),
        ('[upstreams.a]\nurl = "http://a"\ncwd = "x"', '"cwd" would have no effect'),
        ('[upstreams.a]\nurl = "http://a"\noauth = { grant = "client_credentials" }', 'needs "issuer"'),
        ("[upstreams.a]", 'needs either a "command" or a "url"'),
        ('[upstreams]\na = {command="x", primary=true}\nb = {command="x", primary=true}', "a and b"),
        ("[upstreams\n", "line 1"),
        ("port =\u00a01", "line 1.*non-breaking space"),
        ('```json\n{"servers": {}}\n```', "Markdown fence"),
        (" \n", "empty"),
        ('{"mcpServer": {}}', 'unknown setting "mcpServer".*did you mean "mcpServers"'),
        ('{"servers": {"a": {"command": "x", "agrs": []}}}', 'unknown setting "servers.a.agrs".*"args"'),
        (
            '{"servers": {"a": {"command": "x", "env": {"K": "${input:key}"}}}}',
            r'"servers.a.env.K": \$\{input:key} asks',
        ),
        ('{"servers": {"a": {"command": "x", "args": ["${NOPE}"]}}}', r'"servers.a.args\[0]": the variable NOPE'),
        ('{"servers": {"a": {"type": "ws", "url": "ws://a"}}}', '"servers.a.type" cannot be'),
        ('{"servers": {"a b": {"command": "x"}, "a/b": {"command": "x"}}}', 'two upstreams would be named "a-b"'),
        ('{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', '"a" is given twice'),
        ('{"servers": {\n"a": {"command": "C:\\Users"}}}', "line 2.*backslash"),
        ('{"servers": {"a": 5}}', '"servers.a" must be an object'),
        ("{" + '"a":{' * 100_000, "recursion"),
        ('{"servers": {}}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, says):
    with pytest.raises(ProxyError) as caught:
        load(tmp_path, content)
    assert re.search(rf"audit\.conf: .*{says}", f"{caught.value} {caught.value.hint}")


def test_flags_win_over_variables_and_those_over_the_file(tmp_path):
    text = 'port = 1\nhost = "file"\nmax-calls = 5\nhome = "data"'
    settings = load(tmp_path, text, {"MCP_AUDIT_PORT": "2", "MCP_AUDIT_HOST": "variable"}, port=3)
    assert (settings.port, settings.host, settings.max_calls, settings.home) == (3, "variable", 5, tmp_path / "data")


def test_what_editors_add_is_understood(tmp_path):
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".env").write_text('\ufeff# keys\r\nexport KEY="a b"\r\nBOTH=file\r\n')
    text = """{"mcp": {"servers": {"memory": {"command": "x", "args": ["${workspaceFolder}", "${userHome}", "$${kept}"],
        "envFile": "${workspaceFolder}/.env", "env": {"BOTH": true, "NONE": null}, "tools": ["read_*"]}}}}"""
    [(name, one)] = load(tmp_path / ".vscode", text).upstreams.items()
    assert (name, one.args) == ("memory-server", [str(tmp_path), str(Path.home()), "${kept}"])
    assert (one.env, one.allow) == ({"KEY": "a b", "BOTH": "true"}, ["read_*"])


@pytest.mark.parametrize("page", ["identity.md", "policy.md"])
def test_the_examples_of_identity_and_policy_load(tmp_path, page):
    (path := tmp_path / "a.toml").write_text(
        "".join(re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    )
    settings = load_settings({}, {}, path)
    assert (settings.oidc and settings.github) or (settings.policy and settings.limits)


def test_the_example_in_the_docs_loads(tmp_path):
    [example] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    assert len(load(tmp_path, example, {"GITHUB_TOKEN": "t", "CRM_SECRET": "s"}).upstreams) == 3


async def test_start_up_prints_each_url_and_other_commands_need_no_upstreams_secrets(home, tmp_path):
    del home.environment["MCP_AUDIT_HOME"]
    (config := tmp_path / "audit.toml").write_text(
        f'home = "home"\n[upstreams.a]\ncommand = "{STDIO_SERVER[0]}"\nenv = {{ K = "${{SECRET}}" }}'
    )
    proxy = await home.serve("--config", config, "--", *STDIO_SERVER, env={"SECRET": "s"})
    await home.run("token", "create", "alice", "--config", config)
    await proxy.stop()
    printed = [
        line.split()[0].removeprefix(proxy.base) for line in (await proxy.process.stdout.read()).decode().splitlines()
    ]
    assert printed == ["/mcp/a", "/mcp/main", "/mcp/memory", "/mcp/audit", "/sse", "/ui"]
    assert "1 active" in (await home.run("status", env={"MCP_AUDIT_CONFIG": str(config)})).out
    assert home.leaves("token")
