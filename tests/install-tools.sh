#!/usr/bin/env bash
# Installs what `make tools` promises into the folder $1, using the virtual environment's programs in $2.
set -euo pipefail
tools=$(mkdir -p "$1" && cd "$1" && pwd)
bin=$2

# The conformance suite crashes on Node 20.
if [ "$(node -p 'parseInt(process.versions.node) >= 24' 2>/dev/null)" != true ]; then
  command -v micromamba >/dev/null || { echo "error: install Node 24 or micromamba" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$tools/node" --channel conda-forge nodejs=24
  export PATH="$tools/node/bin:$PATH"
  hash -r
fi

if ! command -v pg_ctl >/dev/null; then
  command -v micromamba >/dev/null || { echo "error: put PostgreSQL's programs on PATH, or install micromamba" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$tools/postgres" --channel conda-forge postgresql=18 pgvector
fi

if ! command -v minio >/dev/null; then
  command -v micromamba >/dev/null || { echo "error: install MinIO or micromamba" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$tools/minio" --channel conda-forge minio-server
fi

if ! command -v kube-apiserver >/dev/null; then
  command -v micromamba >/dev/null || { echo "error: install micromamba, for Kubernetes and Helm" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$tools/kubernetes" --channel conda-forge \
    kubernetes-helm kubernetes-server=1.34.3 kubernetes-client=1.34 etcd actionlint docker-compose
fi

npm install --prefix "$tools/npm" --no-audit --no-fund --no-update-notifier --loglevel error \
  @modelcontextprotocol/conformance@0.2.0-alpha.12 \
  @modelcontextprotocol/server-everything \
  @modelcontextprotocol/server-filesystem \
  @modelcontextprotocol/sdk@1 \
  mcp-proxy@6.11.8

# These need different versions of the SDK from each other, so each set has an environment of its own.
environment() {
  "$bin/uv" venv --quiet --clear --python "$bin/python" "$tools/$1"
  "$bin/uv" pip install --quiet --compile-bytecode --python "$tools/$1" "${@:2}"
}
environment sdk1 'mcp==1.30.*' langchain-mcp-adapters 'mcp-proxy==0.13.*'
environment fastmcp 'fastmcp==4.2.*'
environment agents openai-agents
environment szl 'szl-recall==0.4.*'
environment inspeximus 'inspeximus==3.23.*' cryptography

HF_HUB_DISABLE_PROGRESS_BARS=1 "$bin/python" -c 'from mcp_audit_memory import models; models.LocalModel(models.DEFAULT_MODELS["local"])'

# The server that passes the suite is an example in the SDK's source distribution.
"$bin/pip" download --quiet --no-deps --no-binary mcp --dest "$tools" mcp==2.4.1
tar -xzf "$tools/mcp-2.4.1.tar.gz" -C "$tools" --strip-components 3 mcp-2.4.1/examples/servers/everything-server
