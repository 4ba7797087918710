# A tag such as v0.1.0 makes a draft release. With the variable IMAGE (a full repository name) and the
# secrets REGISTRY_USER and REGISTRY_PASSWORD, it also pushes the images.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Check that the tag is the version
        run: grep -qF "\"${GITHUB_REF_NAME#v}\"" proxy/mcp_audit_proxy/__init__.py
      - run: make lint demo
      - run: .venv/bin/uv build
      - run: helm package charts/mcp-audit-proxy --destination dist
      - uses: actions/upload-artifact@v4
        with: {name: packages, path: dist/mcp*}

  binaries:
    needs: packages
    strategy:
      matrix:
        # A binary needs the C library that it was built on, or a newer one.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make binary
      - run: dist/mcp-audit-proxy demo
      - run: tar -czf "mcp-audit-proxy-$(uname -s)-$(uname -m).tar.gz" -C dist mcp-audit-proxy
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.runner }}", path: "*.tar.gz"}

  images:
    needs: packages
    runs-on: ubuntu-24.04
    env:
      IMAGE: ${{ vars.IMAGE || 'mcp-audit-proxy' }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          docker build --tag "$IMAGE:${GITHUB_REF_NAME#v}" .
          docker build --tag "$IMAGE:${GITHUB_REF_NAME#v}-tools" --target tools .
          docker run --rm "$IMAGE:${GITHUB_REF_NAME#v}" demo
          docker run --rm --entrypoint sh "$IMAGE:${GITHUB_REF_NAME#v}-tools" -c 'npx --version && uvx --version'
      - if: vars.IMAGE
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          echo "$REGISTRY_PASSWORD" | docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin
          docker push --all-tags "$IMAGE"

  release:
    needs: [binaries, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum mcp* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes mcp* SHA256SUMS
