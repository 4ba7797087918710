"""Installed outside the checkout, from a wheel and from a git URL, the product works."""

import shutil
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, program

UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_installed_copy_audits_and_proves_a_call(home, tmp_path, source):
    if source == "wheel":
        subprocess.run([*UV, "build", "--out-dir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        git = [
            program("git", "install git"),
            "-C",
            tmp_path / "clone",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@test",
        ]
        shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            subprocess.run([*git, *step], check=True)
        package = f"git+{(tmp_path / 'clone').as_uri()}"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run(
        [*UV, "pip", "install", "-p", tmp_path / "venv", "-c", ROOT / "constraints.txt", package], check=True
    )
    home.command = [tmp_path / "venv/bin/mcp-audit-proxy"]
    assert "tampered: record" in (await home.run("demo", cwd=tmp_path)).out
    client = await (await home.serve_stdio()).client()
    assert (await client.call("echo", text="installed")).text == "installed"
    assert (await client.data("store_memory", text="installed"))["queued"]
    key, exported = (await home.run("key", "show")).out, (await home.run("export", "--payloads")).out
    assert "intact" in (await home.run("verify", "-", "--key", key, stdin=exported.encode())).out
