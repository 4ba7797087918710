apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # The log is in SQLite. The old pod and the new can overlap only on one node, where sharing it is safe.
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        mcp-audit-proxy/name: audit-proxy
    spec:
      terminationGracePeriodSeconds: 45
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: audit-proxy
          image: mcp-audit-proxy:0.1.0
          restartPolicy: Always
          args: [serve, --port=8800, --admin-port=8801, $(SERVER_URL)]
          envFrom:
            - configMapRef: {name: audit-proxy}
          env:
            - {name: HOME, value: /tmp}
            - {name: HF_HOME, value: /var/lib/mcp-audit-proxy/models}
            - {name: MCP_AUDIT_HOME, value: /var/lib/mcp-audit-proxy/data}
            - {name: MCP_AUDIT_HOST, value: 0.0.0.0}
            - {name: MCP_AUDIT_READY_NEEDS_PRIMARY, value: "true"}
          ports:
            - {name: audit-mcp, containerPort: 8800}
            - {name: audit-admin, containerPort: 8801}
          startupProbe:
            httpGet: {path: /healthz, port: audit-admin}
            periodSeconds: 1
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: audit-admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: audit-admin}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop:
              exec: {command: [sh, -c, sleep 5; kill 1]}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: audit-data, mountPath: /var/lib/mcp-audit-proxy}
            - {name: audit-tmp, mountPath: /tmp}
      volumes:
        - name: audit-data
          persistentVolumeClaim: {claimName: audit-proxy}
        - name: audit-tmp
          emptyDir: {}
