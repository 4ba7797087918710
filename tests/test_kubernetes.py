"""The chart and the Kustomize component, against a real API server, and then the proxy as they would start it."""

import asyncio
import os
import re
import shutil

import pytest
import yaml

from tests.support.home import STDIO_SERVER, Home, eventually
from tests.support.kubernetes import CHART, Kubelet, running_cluster
from tests.support.postgres import free_port
from tests.support.tools import ROOT

NAME = "audit-mcp-audit-proxy"
SIDECAR = {"server": {"image": "example/server:1", "env": [{"name": "HOST", "value": "localhost"}]}}
POSTGRES = {"postgres": {"existingSecret": "database"}}
EVERYTHING = POSTGRES | {
    "autoscaling": {"enabled": True},
    "ingress": {"enabled": True, "host": "mcp.example.com", "tlsSecret": "tls", "console": True, "className": "nginx"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"from": [{"namespaceSelector": {}}], "adminFrom": [{"podSelector": {}}]},
    "env": [{"name": "A", "value": "b"}],
    "nodeSelector": {"disk": "ssd"},
    "volumes": [{"name": "more", "emptyDir": {}}],
    "volumeMounts": [{"name": "more", "mountPath": "/more"}],
}
DOCS = [
    yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


class Release:
    def __init__(self, cluster, home):
        self.cluster, self.home, self.namespace = cluster, home, cluster.restricted_namespace()
        self.kubelet = Kubelet(cluster, self.namespace, home)
        self.ports = {"port": free_port(), "adminPort": free_port()}

    def helm(self, *arguments, **options):
        return self.cluster.helm(*arguments, "--namespace", self.namespace, **options)

    def install(self, values, fails=False):
        return self.helm("upgrade", "--install", "audit", CHART, values=self.ports | values, fails=fails)

    def secret(self, name, **data):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}
        self.cluster.apply(self.namespace, [secret])

    @property
    def tokens(self):
        return self.kubelet.data("secret", f"{NAME}-tokens")

    def container(self, pod, name):
        """A home whose commands run in that container, as under `kubectl exec`; and its arguments."""
        inside = Home(self.home.path)
        inside.processes, inside.clients = self.home.processes, self.home.clients
        arguments, inside.environment = self.kubelet.command_of(pod, name)
        return inside, arguments

    async def start(self, deployment=NAME):
        found = self.cluster.get(self.namespace, "deployment", deployment)
        assert self.cluster.admits_pod_of(self.namespace, found)
        inside, arguments = self.container(found["spec"]["template"]["spec"], "audit-proxy")
        return await inside.start(*arguments)

    async def test(self, proxy):
        """`helm test`, with the Service's name resolved by hand."""
        [pod] = filter(None, yaml.safe_load_all(self.helm("get", "hooks", "audit")))
        self.cluster.apply(self.namespace, [pod], "--dry-run=server")
        inside, arguments = self.container(pod["spec"], "probe")
        service, path = re.fullmatch(r"http://([\w-]+):80(/.*)", inside.environment["MCP_AUDIT_URL"]).groups()
        [port] = self.cluster.get(self.namespace, "service", service)["spec"]["ports"]
        inside.environment["MCP_AUDIT_URL"] = f"http://127.0.0.1:{port['targetPort']}{path}"
        assert (await proxy.bare_client(None, path).send({}, {"Host": f"{service}:80"})).status == 401
        call_id = re.match(r"call (\w+) is record", (await inside.run(*arguments)).out)[1]
        assert (await proxy.home.calls("--namespace", "helm-test"))[-3]["call_id"] == call_id

    async def readiness(self, proxy):
        client = proxy.bare_client(None)
        client.url = f"http://127.0.0.1:{self.ports['adminPort']}/readyz"
        return (await client.send(method="GET")).status


@pytest.fixture
def release(cluster, home):
    return Release(cluster, home)


@pytest.mark.parametrize(
    "values",
    [
        {},
        SIDECAR | {"maintenance": True},
        SIDECAR,
        EVERYTHING,
        EVERYTHING | SIDECAR,
        *(one for one in DOCS if "resources" not in one),
    ],
)
def test_each_mode_lints_and_is_accepted_under_the_restricted_profile(cluster, values):
    cluster.helm("lint", "--strict", CHART, values=values)
    objects = list(filter(None, yaml.safe_load_all(cluster.helm("template", "audit", CHART, values=values))))
    cluster.apply(namespace := cluster.restricted_namespace(), [one for one in objects if one["kind"] != "Pod"])
    by_kind = {one["kind"]: one for one in objects}
    assert cluster.admits_pod_of(namespace, by_kind["Deployment"])
    reachable = [port["port"] for rule in by_kind["NetworkPolicy"]["spec"]["ingress"] for port in rule["ports"]]
    targets = [one["spec"]["ports"][0]["targetPort"] for one in objects if one["kind"] == "Service"]
    assert reachable == sorted(targets) == [8800, 8801]
    assert ("PodDisruptionBudget" in by_kind) == ("postgres" in values)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"replicas": 2}, "fork the log"),
        ({"autoscaling": {"enabled": True}}, "fork the log"),
        ({"persistence": {"enabled": False}}, "lose the log"),
        ({"persistence": {"accessMode": "ReadWriteMany"}}, "accessMode"),
        ({"config": {"Keys-Dir": "/tmp"}}, "the chart decides"),
        ({"env": [{"name": "MCP_AUDIT_HOME", "value": "/tmp"}]}, "the chart decides"),
        ({"server": {"image": "a", "port": 8800}}, "must differ"),
        ({"server": {"image": "a", "volumeMounts": [{"name": "audit-keys", "mountPath": "/k"}]}}, "must not mount"),
        ({"server": {"image": "a", "args": ["--host=0.0.0.0"]}, "networkPolicy": {"enabled": False}}, "around"),
        ({"ingress": {"enabled": True, "host": "mcp.example.com"}}, "tlsSecret"),
        ({"replicaCount": 1}, "replicaCount"),
    ],
)
def test_what_would_lose_or_fork_the_log_is_not_rendered(cluster, values, reason):
    assert reason in cluster.helm("template", "audit", CHART, values=values, fails=True)


async def test_a_sidecar_keeps_its_keys_tokens_and_log_through_upgrade_and_reinstall(release, upstream):
    values = {"server": {"image": "example/server:1", "port": upstream.port}, "test": {"tool": "echo"}}
    release.install(values)
    first, proxy = release.tokens, await release.start()
    assert (await (await proxy.client(token=first["agent"])).call("echo")).text == "done"
    await release.test(proxy)
    assert await release.readiness(proxy) == 200
    await upstream.close()
    assert await release.readiness(proxy) == 503
    await upstream.start()
    key = (await proxy.home.run("key", "show")).out
    assert await proxy.stop() == 0

    assert "would fork it" in release.install(values | POSTGRES, fails=True)
    rendered = yaml.safe_load_all(release.helm("template", "audit", CHART, "--show-only", "templates/keys.yaml"))
    assert "immutable" in release.cluster.apply(release.namespace, rendered, fails=True)
    values["tokens"] = {"admin": {"generation": 2}}
    ready = '--patch={"status": {"replicas": 1, "readyReplicas": 1}}'
    release.cluster.run("kubectl", "patch", "-n", release.namespace, "deployment", NAME, "--subresource=status", ready)
    release.install(values)
    volume = release.home.path.parent / NAME
    volume.rename(volume.with_name("elsewhere"))
    with pytest.raises(AssertionError, match="require_log forbids"):
        await release.start()
    volume.with_name("elsewhere").replace(volume)
    release.helm("uninstall", "audit")
    left = release.cluster.get(release.namespace, "deployments,services,configmaps,networkpolicies,secrets,pvc")[
        "items"
    ]
    assert {one["metadata"]["name"].removeprefix(NAME) for one in left} == {"-keys", "-tokens", ""}
    release.install(values)

    proxy, now = await release.start(), release.tokens
    assert (now["agent"], now["admin"] != first["admin"]) == (first["agent"], True)
    assert (await (await proxy.client(token=first["agent"])).call("echo")).text == "done"
    assert (await proxy.bare_client(first["admin"]).send({})).status == 401
    assert len(await proxy.home.calls("--namespace", "agent")) == 2
    assert (await proxy.home.verify("--key", key))["status"] == "intact"


async def test_a_gateway_on_postgres_runs_several_upstreams_with_supplied_keys(release, postgres, upstream, tmp_path):
    key = (await release.home.run("key", "generate", tmp_path / "keys")).out
    release.secret("keys", **{name: (tmp_path / "keys" / name).read_text() for name in ("signing.key", "wrapping.key")})
    release.secret("database", url=postgres.url)
    release.secret("credentials", REMOTE_KEY="a secret")
    upstreams = {
        "local": {
            "command": STDIO_SERVER[0],
            "args": [*STDIO_SERVER[1:], 3000],
            "env": {"N": 1},
            "timeout_seconds": 30,
        },
        "remote": {"url": upstream.url, "headers": {"X-Key": "${REMOTE_KEY}"}},
    }
    release.install(
        EVERYTHING
        | {"postgres": {"existingSecret": "database", "schema": f"test_{os.urandom(4).hex()}"}}
        | {"keys": {"existingSecret": "keys"}, "envFrom": [{"secretRef": {"name": "credentials"}}]}
        | {"config": {"upstreams": upstreams, "max_frame_bytes": 33554432, "limits": [{"concurrency": 5}]}}
    )
    proxy = await release.start()
    client = await proxy.client(token=release.tokens["agent"])
    assert [(await client.call(f"{name}__echo", text="done")).text for name in upstreams] == ["done", "done"]
    assert upstream.received()[0].headers["X-Key"] == "a secret"
    await release.test(proxy)
    scraper = proxy.bare_client(release.tokens["metrics"])
    scraper.url = f"http://127.0.0.1:{release.ports['adminPort']}/metrics"
    assert (await scraper.send(None, {"Host": "10.0.0.1.example"}, "GET")).status == 200

    slow = asyncio.create_task(client.call("local__echo", text="drained", seconds=2))
    await eventually(lambda: proxy.home.calls("--outcome", "pending"))
    assert (await proxy.stop(), (await slow).text) == (0, "drained")
    assert (await proxy.home.verify("--key", key))["status"] == "intact"


async def test_another_chart_includes_the_sidecar_as_the_docs_say(release, upstream, tmp_path):
    [template] = re.findall(r"```helm\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
    shutil.copytree(CHART, tmp_path / "own/charts/mcp-audit-proxy")
    (tmp_path / "own/templates").mkdir()
    before = "".join(line for line in template.splitlines(True) if "rollout" not in line)
    (tmp_path / "own/Chart.yaml").write_text("{apiVersion: v2, name: own, version: 1.0.0}")
    values = {"mcp-audit-proxy": release.ports | {"server": {"existing": True, "port": upstream.port}}}
    for text in (before, template):
        (tmp_path / "own/templates/deployment.yaml").write_text(text)
        release.helm("upgrade", "--install", "audit", tmp_path / "own", values=values)
    [deployment] = release.cluster.get(release.namespace, "deployments")["items"]
    selector = release.cluster.get(release.namespace, "service", NAME)["spec"]["selector"]
    assert selector.items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
    proxy = await release.start(deployment["metadata"]["name"])
    assert (await (await proxy.client(token=release.tokens["agent"])).call("echo")).text == "done"
    await release.test(proxy)


async def test_kustomize_adds_the_sidecar_to_a_deployment_that_is_running(release, upstream, tmp_path):
    cluster, namespace = release.cluster, release.namespace
    restricted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    pod = {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{"name": "server", "image": "example/server:1", "securityContext": restricted}],
    }
    labels = {"app": "server"}
    spec = {
        "replicas": 3,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "server"}, "spec": spec}
    cluster.apply(namespace, [deployment])
    deployment["metadata"]["labels"] = {"mcp-audit-proxy": "enabled"}
    (tmp_path / "deployment.yaml").write_text(yaml.safe_dump(deployment))
    shutil.copytree(ROOT / "deploy/kustomize", tmp_path / "mcp-audit-proxy")
    [own] = [yaml.safe_dump(one) for one in DOCS if "resources" in one]
    (tmp_path / "kustomization.yaml").write_text(own.replace("http://127.0.0.1:8080/mcp", upstream.url))
    built = cluster.run("kubectl", "kustomize", tmp_path)
    built = built.replace("8800", str(release.ports["port"])).replace("8801", str(release.ports["adminPort"]))
    cluster.apply(namespace, yaml.safe_load_all(built))

    assert cluster.get(namespace, "deployment", "server")["spec"]["replicas"] == 1
    client = await (proxy := await release.start("server")).client()
    assert (await client.send(client.call_frame("echo"), {"Host": f"audit-proxy.{namespace}.svc"})).text == "done"
    assert await release.readiness(proxy) == 200
