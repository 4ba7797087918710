apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: audit-proxy
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: audit-proxy
spec:
  selector:
    mcp-audit-proxy/name: audit-proxy
  ports:
    - {name: mcp, port: 80, targetPort: 8800, appProtocol: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: audit-proxy
spec:
  podSelector:
    matchLabels:
      mcp-audit-proxy/name: audit-proxy
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8800}, {port: 8801}]
