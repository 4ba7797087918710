groups:
  - name: mcp-audit-proxy
    rules:
      - alert: McpAuditNotRecording
        expr: mcp_audit_recording == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot record, and refuses calls"
          description: Its log says why. If the store was altered, run `mcp-audit-proxy verify`.
      - alert: McpAuditResultsWithheld
        expr: increase(mcp_audit_unrecorded_total{kind="result"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Tools ran behind {{ $labels.instance }}, and their results could not be recorded
      - alert: McpAuditDiskFilling
        expr: predict_linear(mcp_audit_free_disk_bytes[6h], 86400) < 128 * 2^20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will reach its disk reserve within a day"
      - alert: McpAuditSlowCommits
        expr: histogram_quantile(0.99, rate(mcp_audit_commit_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits of {{ $labels.instance }} are slow, and every call waits for two
      - alert: McpAuditAnchorFailing
        expr: mcp_audit_anchor_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The log is not reaching {{ $labels.anchor }}
      - alert: McpAuditUpstreamDown
        expr: mcp_audit_upstream_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.upstream }}"
      - alert: McpAuditCallsFailing
        expr: |
          sum by (job, upstream) (rate(mcp_audit_calls_total{outcome=~"error|unknown"}[10m]))
            / sum by (job, upstream) (rate(mcp_audit_calls_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the calls to {{ $labels.upstream }} fail
      - alert: McpAuditTokensRefused
        expr: rate(mcp_audit_turned_away_total{reason="bad_token"}[10m]) > 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} keeps getting tokens that are unknown, expired or revoked"
