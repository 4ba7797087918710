# The log in PostgreSQL, anchored in a locked MinIO bucket. See docs/deploying.md.
name: mcp-audit-proxy
x-proxy: &proxy
  build: ../../..
  environment:
    MCP_AUDIT_CONFIG: /etc/mcp-audit-proxy/audit.toml
    MCP_AUDIT_DATABASE_URL: postgresql://audit@postgres:5432/audit
    MCP_AUDIT_ANCHORS_S3_ENDPOINT_URL: http://minio:9000
    PGPASSWORD: &database ${DATABASE_PASSWORD:?put it in .env; `openssl rand -hex 32` makes one}
    AWS_ACCESS_KEY_ID: audit
    AWS_SECRET_ACCESS_KEY: &minio ${MINIO_PASSWORD:?put it in .env; `openssl rand -hex 32` makes one}
    AGENT_TOKEN: ${AGENT_TOKEN:?put it in .env; `openssl rand -hex 32` makes one}
    ADMIN_TOKEN: ${ADMIN_TOKEN:?put it in .env; `openssl rand -hex 32` makes one}
  volumes:
    - audit:/var/lib/mcp-audit-proxy
    - ./audit.toml:/etc/mcp-audit-proxy/audit.toml:ro
services:
  audit-proxy:
    <<: *proxy
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      keys: {condition: service_completed_successfully}
      bucket: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}
  keys:
    <<: *proxy
    entrypoint: [sh, -c, 'test -e "$$MCP_AUDIT_HOME/keys/signing.key" || mcp-audit-proxy key generate']
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment: {POSTGRES_USER: audit, POSTGRES_PASSWORD: *database}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=audit]
      interval: 2s
      retries: 30
    volumes: ["postgres:/var/lib/postgresql"]
  minio:
    image: &minio-image minio/minio:RELEASE.2025-09-07T16-13-09Z
    restart: unless-stopped
    command: [server, /data]
    environment: {MINIO_ROOT_USER: audit, MINIO_ROOT_PASSWORD: *minio, MINIO_UPDATE: "off", MINIO_BROWSER: "off"}
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30
    volumes: ["minio:/data"]
  bucket:
    image: *minio-image
    entrypoint: [mc, mb, --with-lock, --ignore-existing, store/audit]
    environment:
      MC_HOST_store: http://audit:${MINIO_PASSWORD}@minio:9000
    depends_on:
      minio: {condition: service_healthy}
volumes:
  audit:
  postgres:
  minio:
