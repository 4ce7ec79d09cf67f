name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: debian:12
      # Each way to install is tried, with `podwire try`.
      options: --privileged
    steps:
      # Without git, the checkout would be no repository for `cargo install --git`.
      - run: apt-get -qq update && apt-get -qqy install --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: ./.github/actions/prepare
      - run: cargo xtask release
      - if: github.ref_type == 'tag' && vars.REGISTRY != ''
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          AUTH: ${{ secrets.REGISTRY_AUTH }}
        run: |
          export REGISTRY_AUTH_FILE="$RUNNER_TEMP/auth.json" HELM_REGISTRY_CONFIG="$RUNNER_TEMP/auth.json"
          printf %s "$AUTH" >"$REGISTRY_AUTH_FILE"
          cargo xtask publish "$REGISTRY"
      - uses: actions/upload-artifact@v4
        with:
          name: podwire
          path: target/release-files
