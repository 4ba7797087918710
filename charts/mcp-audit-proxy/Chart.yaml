apiVersion: v2
name: mcp-audit-proxy
description: Signs a record of every MCP call before it runs, as a sidecar of one server or a gateway to several
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars, and the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
keywords: [mcp, audit, proxy]
