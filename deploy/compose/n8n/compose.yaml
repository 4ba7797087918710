# n8n, with the proxy as its gateway to tools and memory. See docs/n8n.md.
name: n8n-audited
services:
  audit-proxy:
    build: {context: ../../.., target: tools}
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      MCP_AUDIT_CONFIG: /etc/mcp-audit-proxy/audit.toml
      N8N_TOKEN: ${N8N_TOKEN:?put it in .env; `openssl rand -hex 32` makes one}
      ADMIN_TOKEN: ${ADMIN_TOKEN:?put it in .env; `openssl rand -hex 32` makes one}
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - audit:/var/lib/mcp-audit-proxy
      - ./audit.toml:/etc/mcp-audit-proxy/audit.toml:ro
  n8n:
    image: n8nio/n8n:2.40.5
    restart: unless-stopped
    depends_on:
      audit-proxy: {condition: service_healthy}
    environment:
      N8N_DIAGNOSTICS_ENABLED: "false"
    ports: ["127.0.0.1:5678:5678"]
    volumes:
      - n8n:/home/node/.n8n
      - ../../n8n:/workflows:ro
volumes:
  audit:
  n8n:
