# With these values the proxy is a gateway that serves memory alone. See docs/kubernetes.md.

image:
  # Built from the Dockerfile. For stdio upstreams that need Node or uv, build its target `tools`.
  repository: mcp-audit-proxy
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# An MCP server that speaks HTTP. With `image` or `existing`, the proxy is its sidecar.
server:
  image: ""
  # The server is in another chart's Deployment, which includes this chart's named templates.
  existing: false
  # It must listen on 127.0.0.1 at this port. It is given HOST and PORT, unless `env` sets them.
  port: 3000
  path: /mcp
  command: []
  args: []
  env: []
  envFrom: []
  resources: {}
  volumeMounts: []
  # Merged over the restricted profile, as in {runAsUser: 1000, readOnlyRootFilesystem: false}.
  securityContext: {}

# The proxy's settings, as in docs/configuration.md: upstreams, policy, limits, oidc, anchors and so on.
# The server above is `upstreams.main`. Write a secret as ${NAME}, and set NAME in `env` or `envFrom`.
config: {}
env: []
envFrom: []
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 2Gi}
volumeMounts: []
# "::" where the pods' first address is IPv6.
host: 0.0.0.0
# Ports in the pod: MCP, and health, metrics and the console.
port: 8800
adminPort: 8801
drainSeconds: 20

keys:
  # A Secret with signing.key and wrapping.key from `key generate`. Default: one is made, and never deleted.
  existingSecret: ""

# The first tokens, by name. Each takes namespace, scopes, tools and delegate; null removes one.
# Raising its `generation` replaces one.
tokens:
  agent: {}
  admin: {scopes: [admin]}
# A Secret with a key for each token, and for helm-test and metrics if those are on. Default: one is made.
existingTokensSecret: ""

# SQLite, on a volume, with one replica.
persistence:
  enabled: true
  existingClaim: ""
  size: 20Gi
  storageClass: ""
  accessMode: ReadWriteOnce

# PostgreSQL instead, with any number of replicas.
postgres:
  # A Secret that holds the database's URL under `key`.
  existingSecret: ""
  key: url
  schema: mcp_audit
# Allows an upgrade to another database or volume. The proxy then starts only if it finds a log there.
storeHasMoved: false
# Keeps the pod, without the proxy running in it, for `move`, `restore` and `recover`.
maintenance: false

replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 3
  targetCPUUtilizationPercentage: 70
# Made when there can be several replicas.
disruptionBudget:
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 80
  annotations: {}
  # ClientIP keeps a legacy client's session with a stdio primary on one replica.
  sessionAffinity: None
clusterDomain: cluster.local

networkPolicy:
  enabled: true
  # Who may reach each of the proxy's two ports, as NetworkPolicy peers. Default: anyone.
  from: []
  adminFrom: []

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Instead, if a load balancer or the controller's default certificate provides TLS.
  tlsElsewhere: false
  # Also serve /ui there.
  console: false
  annotations: {}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # Also make a PrometheusRule of files/alerts.yaml.
  alerts: true

# `helm test` calls this tool, as a token that may call no other of your servers'.
test:
  enabled: true
  tool: get_memory_stats
  arguments: {}

serviceAccount:
  annotations: {}
podAnnotations: {}
podLabels: {}
# Merged over the restricted profile. On OpenShift, set runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
volumes: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
