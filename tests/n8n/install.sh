#!/usr/bin/env bash
# Installs n8n into the folder $1. It needs Node 24 with its headers, and a C++ compiler.
set -euo pipefail
npm install --prefix "$1" --no-audit --no-fund --loglevel error --ignore-scripts --legacy-peer-deps n8n@2.40.5

# Its own install step would download a build.
node=$(dirname "$(dirname "$(readlink -f "$(command -v node)")")")
cd "$1/node_modules/sqlite3"
CPATH="$node/include" ../.bin/node-gyp rebuild --nodedir="$node" --loglevel error
