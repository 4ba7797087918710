"""A real API server on loopback. It has no nodes, so `Kubelet` starts the proxy as a pod describes it."""

import json
import os
import re
import ssl
import subprocess
import time
import urllib.request
from base64 import b64decode
from contextlib import ExitStack, contextmanager, suppress

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.postgres import free_port
from tests.support.tools import ROOT, program

CHART = ROOT / "charts/mcp-audit-proxy"
_TOKEN = os.urandom(16).hex()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def run(self, tool, *arguments, stdin=None, fails=False):
        command = [program(tool), *map(str, arguments)]
        ran = subprocess.run(command, input=stdin, env=self.environment, capture_output=True, text=True)
        assert bool(ran.returncode) == fails, ran.stderr + ran.stdout
        assert fails or "Warning" not in ran.stderr, ran.stderr
        return ran.stderr if fails else ran.stdout

    def helm(self, *arguments, values=None, fails=False):
        given = () if values is None else ("--values", "-")
        return self.run("helm", *arguments, *given, stdin=json.dumps(values), fails=fails)

    def apply(self, namespace, objects, *options, fails=False):
        arguments = ("apply", "--namespace", namespace, "--validate=strict", "--filename=-", *options)
        return self.run("kubectl", *arguments, stdin=yaml.safe_dump_all(objects), fails=fails)

    def get(self, namespace, *what):
        return json.loads(self.run("kubectl", "get", "--namespace", namespace, "--output=json", *what))

    def restricted_namespace(self):
        name = f"test-{os.urandom(4).hex()}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        self.apply(
            name, [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}, account]
        )
        return name

    def admits_pod_of(self, namespace, deployment):
        """The profile is enforced on pods, and only warned of for what would make them."""
        template = deployment["spec"]["template"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": template["spec"]}
        return "created" in self.apply(namespace, [pod], "--dry-run=server")


def _monitoring_kind(kind):
    """The operator's schemas are not to be had here, so the fields of these two are not checked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@contextmanager
def running_cluster(folder):
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    (key := folder / "accounts.key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    (folder / "tokens.csv").write_text(f"{_TOKEN},admin,admin,system:masters\n")
    server, authority = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
    config = {
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": str(authority)}}],
        "users": [{"name": "test", "user": {"token": _TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config})
    )
    commands = {
        "etcd": f"""--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}""",
        "kube-apiserver": f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --cert-dir={folder} --endpoint-reconciler-type=none --authorization-mode=RBAC
            --token-auth-file={folder}/tokens.csv --service-cluster-ip-range=10.96.0.0/16
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer={server}""",
    }
    with ExitStack() as stack, (folder / "log").open("w") as log:
        for name, options in commands.items():
            process = stack.enter_context(subprocess.Popen([program(name), *options.split()], stdout=log, stderr=log))
            stack.callback(process.kill)
        asking = urllib.request.Request(f"{server}/readyz", headers={"Authorization": f"Bearer {_TOKEN}"})
        while True:
            with (
                suppress(OSError),
                urllib.request.urlopen(asking, context=ssl.create_default_context(cafile=authority)),
            ):
                break
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.2)
        cluster = Cluster(folder)
        cluster.apply("default", [_monitoring_kind("ServiceMonitor"), _monitoring_kind("PrometheusRule")])
        cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        yield cluster


class Kubelet:
    """Only two things differ from a pod: mounts are folders here, and the proxy listens on loopback."""

    def __init__(self, cluster, namespace, home):
        self._cluster, self._namespace, self._home = cluster, namespace, home

    def data(self, kind, name):
        found = self._cluster.get(self._namespace, kind, name)["data"]
        return {key: b64decode(text).decode() if kind == "secret" else text for key, text in found.items()}

    def command_of(self, pod, name):
        """A container's arguments and its whole environment."""
        [container] = [one for one in pod.get("initContainers", []) + pod["containers"] if one["name"] == name]
        volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
        mounts = {one["mountPath"]: self._mount(volumes[one["name"]]) for one in container.get("volumeMounts", [])}
        variables = {}
        for source in container.get("envFrom") or ():
            kind = "secret" if "secretRef" in source else "configMap"
            variables |= self.data(kind, source[f"{kind}Ref"]["name"])
        for one in container["env"]:
            secret = one.get("valueFrom", {}).get("secretKeyRef")
            value = self.data("secret", secret["name"])[secret["key"]] if secret else one["value"]
            within = next((path for path in mounts if f"{value}/".startswith(f"{path}/")), None)
            variables[one["name"]] = f"{mounts[within]}{value.removeprefix(within)}" if within else value
        if "MCP_AUDIT_HOST" in variables:
            assert variables["MCP_AUDIT_HOST"] == "0.0.0.0"
            variables["MCP_AUDIT_HOST"] = "127.0.0.1"
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in container["args"]]
        return arguments, variables | {"PATH": self._home.environment["PATH"]}

    def _mount(self, volume):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        assert not claim or self._cluster.get(self._namespace, "pvc", claim)
        (folder := self._home.path.parent / (claim or os.urandom(4).hex())).mkdir(exist_ok=True)
        for kind, field in (("secret", "secretName"), ("configMap", "name")):
            for name, text in self.data(kind, volume[kind][field]).items() if kind in volume else ():
                (folder / name).write_text(text)
        return folder
