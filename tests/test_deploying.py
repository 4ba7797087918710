"""The Dockerfile's steps, the Compose files, the binary and the rest, as far as they run without Docker or systemd."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_audit_proxy import __version__
from tests.support.anchors import Bucket, running_minio
from tests.support.home import STDIO_SERVER, eventually
from tests.support.pipe import Pipe
from tests.support.postgres import free_port
from tests.support.tools import ROOT, program

SECRET, OTHER = "a" * 32, "b" * 32


def shell(command, **options):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


async def test_a_declared_token_is_made_once_replaced_by_its_successor_and_never_comes_back(home):
    async def accepted(declared, more=""):
        proxy = await home.serve_toml(f'[[tokens]]\nnamespace = "ci"\nsecret = "{declared}"\n{more}')
        answers = [await proxy.bare_client(one, modern=True).request("tools/list") for one in (SECRET, OTHER, by_hand)]
        await proxy.stop()
        return [answer.status == 200 for answer in answers]

    by_hand = await home.token("ci")
    assert await accepted(SECRET) == await accepted(SECRET) == [True, False, True]
    without = await home.serve()
    assert (await without.bare_client(SECRET, modern=True).request("tools/list")).status == 401
    assert "no longer declare it" in without.log.read_text()
    running = await home.serve_toml(f'[[tokens]]\nnamespace = "ci"\nsecret = "{SECRET}"')
    wider = home.write_toml(f'[[tokens]]\nnamespace = "ci"\nsecret = "{SECRET}"\nscopes = ["admin"]')
    assert "new secret" in (await home.run("serve", "--port", "0", "--config", wider, status=1)).err
    assert await accepted(OTHER) == await accepted(SECRET) == [False, True, True]
    assert (await running.bare_client(OTHER, modern=True).request("tools/list")).status == 200
    await home.run("erase", "--namespace", "ci", "--yes")
    assert await accepted(OTHER) == [False, False, False]
    short = home.write_toml('[[tokens]]\nnamespace = "ci"\nsecret = "hunter2"')
    assert "at least 32" in (await home.run("serve", "--config", short, status=1)).err
    assert (await home.verify())["status"] == "intact" and SECRET.encode() not in home.bytes_on_disk()


async def test_probe_fails_under_another_key_or_without_the_scope(home, tmp_path):
    proxy, other = await home.serve(), (await home.run("key", "generate", tmp_path / "other")).out
    options = ["probe", "--url", proxy.url, "--token", await home.token("ci", "--scope", "memory,audit")]
    assert "is record" in (await home.run(*options, "--key", (await home.run("key", "show")).out)).out
    assert "signed" in (await home.run(*options, "--key", other, status=1)).err
    assert "--scope" in (await home.run(*options[:-1], await home.token(), status=1)).err


@pytest.mark.timeout(900)
async def test_the_dockerfiles_install_steps_give_a_proxy_that_its_health_check_accepts(home, tmp_path):
    steps = re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""))
    (source := tmp_path / "src").mkdir()
    variables, let_in = (
        {"PATH": f"{Path(sys.base_prefix, 'bin')}:{os.environ['PATH']}"},
        (ROOT / ".dockerignore").read_text(),
    )
    for step, text in steps[: steps.index(("FROM", "python:3.11-slim-trixie AS base"))]:
        if step == "COPY":
            *names, target = text.split()
            assert all(f"!{name}\n" in let_in for name in names)
            subprocess.run(["cp", "-r", *names, source / target], cwd=ROOT, check=True)
        elif step == "ARG":
            variables |= [text.split("=")]
        elif step == "RUN":
            shell(
                text.replace("/opt/", f"{tmp_path}/").replace("--no-cache-dir", ""),
                cwd=source,
                env=os.environ | variables,
            )
    shutil.rmtree(source)
    programs, last = tmp_path / "mcp-audit-proxy/bin", dict(steps)
    home.command, port = [programs / json.loads(last["ENTRYPOINT"])[-1]], str(free_port())
    check = [programs / "python", *json.loads(last["HEALTHCHECK"].removeprefix("CMD").replace("8000", port))[1:]]
    assert subprocess.run(check, capture_output=True).returncode == 1
    proxy = await home.start(*json.loads(last["CMD"]), env={"MCP_AUDIT_PORT": port})
    assert subprocess.run(check).returncode == 0 and (programs / "uvx").exists() and last["USER"] == "10001:10001"
    assert (
        await proxy.bare_client(await home.token("ops", "--scope", "admin"), "/ui").send(method="GET")
    ).status == 200


def compose(name):
    """Its services, and the proxy's variables with its mounted file where that is here."""
    file = ROOT / f"deploy/compose/{name}/compose.yaml"
    secrets = {word: word.lower() * 4 for word in re.findall(r"\$\{(\w+)", file.read_text())}
    command = [program("docker-compose"), "--file", file, "config", "--format", "json"]
    services = json.loads(subprocess.run(command, env=secrets, check=True, stdout=subprocess.PIPE).stdout)["services"]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", ())} == {"127.0.0.1"}
    proxy = services["audit-proxy"]
    assert Path(proxy["build"]["context"]) == ROOT
    mounts = {one["target"]: one["source"] for one in proxy["volumes"]}
    variables = {name: mounts.get(value, value) for name, value in proxy["environment"].items()}
    return services, variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


async def test_the_n8n_compose_file_serves_what_the_workflows_call_and_stray_arguments_do_no_harm(home):
    _, variables = compose("n8n")
    client = await (await home.serve(env=variables)).client(token=variables["N8N_TOKEN"], path="/mcp?user=ada")
    client.headers["Host"] = "audit-proxy:8000"
    nodes = [node for file in (ROOT / "deploy/n8n").glob("*.json") for node in json.loads(file.read_text())["nodes"]]
    called = {node["parameters"]["tool"]["value"] for node in nodes if node["type"].endswith(".mcpClient")}
    assert len(called) == 2 and called <= set(await client.tools())
    strays = {"toolCallId": "call_1", "sessionId": "s", "action": "sendMessage", "chatInput": "hello"}
    await client.data("store_memory", text="Ada likes tea", **strays)
    assert (await client.data("search_memories", query="tea", **strays))["total"] == 1
    assert (await client.data("get_memory_stats", **strays))["namespace"] == "n8n/ada"


async def test_the_postgres_compose_file_makes_its_keys_and_bucket_once_and_anchors_in_minio(home, postgres, tmp_path):
    services, variables = compose("postgres")
    with running_minio(tmp_path) as url:
        place = Bucket(url).environment
        del place["MCP_AUDIT_ANCHORS_S3_BUCKET"]
        home.use_postgres(postgres.url)
        home.environment = variables | home.environment | place | {"PATH": variables["PATH"]}
        for once in ("keys", "bucket") * 2:
            subprocess.run(
                [word.replace("$$", "$") for word in services[once]["entrypoint"]], env=home.environment, check=True
            )
        client = await (await home.serve()).client(token=variables["AGENT_TOKEN"])
        await client.data("store_memory", text="kept")
        await eventually(lambda: home.leaves("anchor"), 60)
        assert (await home.verify())["status"] == "intact"


@pytest.mark.timeout(1500)
async def test_the_binary_serves_wraps_verifies_and_remembers_with_no_python(home, postgres, tmp_path):
    subprocess.run(["make", "binary", f"PYTHON={Path(sys.base_prefix, 'bin/python3')}"], cwd=ROOT, check=True)
    binary = Path(shutil.move(ROOT / "dist/mcp-audit-proxy", tmp_path))
    home.command, home.environment = [binary], {"MCP_AUDIT_HOME": str(home.path), "PATH": str(tmp_path / "empty")}
    assert "tampered: record" in (await home.run("demo")).out
    client = await (proxy := await home.serve_stdio()).client()
    await client.data("store_memory", text="Ada was deploying")
    assert (await client.data("search_memories", query="deploys"))["total"] == 1
    assert (
        await proxy.bare_client(await home.token("ops", "--scope", "admin"), "/ui").send(method="GET")
    ).status == 200
    assert await proxy.stop() == 0

    wrapped = Pipe(await home.spawn("wrap", "--", *STDIO_SERVER))
    await wrapped.initialize()
    inherited = json.loads(await wrapped.text("about"))["env"]
    assert not [name for name in inherited if name.startswith(("_PYI", "LD_"))]
    assert await wrapped.end() == 0
    await home.run("install", config := home.write_config({"one": {"command": "server"}}))
    assert json.loads(config.read_text())["mcpServers"]["one"]["command"] == str(binary)
    home.use_postgres(postgres.url)
    await home.run("move")
    with running_minio(tmp_path) as url:
        home.environment |= Bucket(url).environment
        await home.run("anchor")
        assert (await home.verify())["status"] == "intact"


def test_bash_completes_commands_and_options_and_the_other_shells_have_scripts(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = """eval "$(mcp-audit-proxy completion bash)"
                COMP_WORDS=(mcp-audit-proxy %s); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
                _mcp_audit_proxy_completion mcp-audit-proxy; echo "${COMPREPLY[@]}" """
    for typed, due in (
        ("veri", "verify"),
        ("wrap --mem", "--memory"),
        ("memory sea", "search"),
        ("log --outcome de", "denied"),
    ):
        assert shell(script % typed, executable=program("bash"), env=environment).split() == [due]
    for name in ("zsh", "fish"):
        assert f"{name}_complete" in shell(f"mcp-audit-proxy completion {name}", env=environment)


def test_the_unit_and_the_release_workflow_pass_their_checkers_and_versions_agree(tmp_path):
    unit = (ROOT / "deploy/systemd/mcp-audit-proxy.service").read_text()
    (copy := tmp_path / "audit.service").write_text(unit.replace("/usr/local/bin", str(Path(sys.executable).parent)))
    analyze = program("systemd-analyze", "install systemd")
    assert shell(f"{analyze} verify {copy} 2>&1") == ""
    shell(f"{analyze} security --offline=true --threshold=25 {copy}")
    subprocess.run([program("actionlint"), ROOT / ".github/workflows/release.yml"], check=True)
    for file in ("charts/mcp-audit-proxy/Chart.yaml", "deploy/kustomize/sidecar.yaml"):
        assert set(re.findall(r"(?:[vV]ersion: \"?|image: .*:)(\d[\d.]+)", (ROOT / file).read_text())) == {__version__}
