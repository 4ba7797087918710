# Puts the proxy in front of the one Deployment that has the label mcp-audit-proxy=enabled. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [resources.yaml]
patches:
  - path: sidecar.yaml
    target: &deployment {kind: Deployment, labelSelector: mcp-audit-proxy=enabled}
  # A sidecar is stopped last, so the server has to wait while the proxy drains.
  - patch: |
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value: {preStop: {sleep: {seconds: 27}}}
    target: *deployment
