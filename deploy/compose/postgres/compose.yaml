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
    # MinIO publishes no images, so this is conda-forge's build.
    build:
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        RUN micromamba install --yes --name base --channel conda-forge minio-server && mkdir /home/mambauser/data
    restart: unless-stopped
    command: [minio, server, /home/mambauser/data]
    environment: {MINIO_ROOT_USER: audit, MINIO_ROOT_PASSWORD: *minio, MINIO_UPDATE: "off", MINIO_BROWSER: "off"}
    volumes: ["minio:/home/mambauser/data"]
  bucket:
    <<: *proxy
    depends_on: [minio]
    entrypoint:
      - python
      - -c
      - |
        import os, boto3, botocore.config
        patient = botocore.config.Config(retries={"mode": "standard", "max_attempts": 10})
        s3 = boto3.client("s3", "us-east-1", endpoint_url=os.environ["MCP_AUDIT_ANCHORS_S3_ENDPOINT_URL"], config=patient)
        if not any(bucket["Name"] == "audit" for bucket in s3.list_buckets()["Buckets"]):
            s3.create_bucket(Bucket="audit", ObjectLockEnabledForBucket=True)
volumes:
  audit:
  postgres:
  minio:
