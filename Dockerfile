# docker build -t mcp-audit-proxy .                  the proxy alone
# docker build -t mcp-audit-proxy --target tools .   with Node and uv, for servers that npx or uvx starts

FROM python:3.11-slim-trixie AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY proxy proxy
COPY memory_plugin memory_plugin
ARG EXTRAS=otel
RUN python -m venv --without-pip /opt/mcp-audit-proxy \
 && python -m pip --python /opt/mcp-audit-proxy/bin/python install --quiet --no-cache-dir -c constraints.txt ".[$EXTRAS]"

FROM build AS build-uv
RUN python -m pip --python /opt/mcp-audit-proxy/bin/python install --quiet --no-cache-dir -c constraints.txt uv

FROM python:3.11-slim-trixie AS base
# tini reaps what stdio servers leave behind, which would otherwise be the duty of process 1.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 audit && useradd --uid 10001 --gid 10001 --create-home audit \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/mcp-audit-proxy
ENV PATH=/opt/mcp-audit-proxy/bin:$PATH MCP_AUDIT_HOME=/var/lib/mcp-audit-proxy/data MCP_AUDIT_HOST=0.0.0.0
USER 10001:10001
WORKDIR /home/audit
VOLUME /var/lib/mcp-audit-proxy
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "mcp-audit-proxy"]
CMD ["serve"]

FROM node:24-trixie-slim AS node

FROM base AS tools
COPY --from=node /usr/local /opt/node
COPY --from=build-uv /opt/mcp-audit-proxy /opt/mcp-audit-proxy
ENV PATH=$PATH:/opt/node/bin

FROM base
COPY --from=build /opt/mcp-audit-proxy /opt/mcp-audit-proxy
