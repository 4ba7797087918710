"""With nothing set, no key, payload or right gets to someone who should not have it."""

from hashlib import sha256

import pytest

from tests.support.home import STDIO_SERVER


async def test_a_server_is_not_given_the_folder_above_the_default_keys(home, tmp_path):
    chosen = await home.serve_stdio(flags=[str(tmp_path)])
    assert "the keys of the log are inside that" in chosen.log.read_text()
    del home.environment["MCP_AUDIT_HOME"]
    home.environment |= {"HOME": str(tmp_path), "XDG_DATA_HOME": ""}
    for folder in (tmp_path, "~", f"--root={tmp_path}/.local/"):
        assert "narrower folder" in (await home.run("serve", "--port", "0", "--", *STDIO_SERVER, folder, status=1)).err
    assert "the keys" not in (await home.serve_stdio(flags=[str(tmp_path / "work"), "~nobody-at-all"])).log.read_text()


async def test_a_file_with_payloads_or_memories_is_for_its_owner_alone(home, tmp_path):
    answer = await (await (await home.serve()).client()).call("store_memory", text="private")
    for number, command in enumerate(
        [("export", "--payloads"), ("receipt", answer.call_id), ("memory", "export", "--namespace", "alice")]
    ):
        await home.run(*command, "--output", file := tmp_path / str(number), umask=0o022)
        assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.databases("sqlite", "postgres")
@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE tokens SET hash = '{planted}'",
        "UPDATE tokens SET scopes = 'admin,call,memory'",
        "UPDATE tokens SET revoked = NULL",
    ],
)
async def test_a_token_that_was_edited_in_the_database_opens_nothing(home, edit):
    token = await home.token()
    planted = token[:-4] + "AAAA"
    assert home.sql("SELECT hash FROM tokens") == [(sha256(token.encode()).hexdigest(),)]
    if "revoked" in edit:
        await home.run("token", "revoke", home.sql("SELECT id FROM tokens")[0][0])
    home.sql(edit.format(planted=sha256(planted.encode()).hexdigest()))
    proxy = await home.serve()
    for secret in (token, planted):
        assert (await proxy.bare_client(secret, modern=True).call("get_memory_stats")).status == 401
