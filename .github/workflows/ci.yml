name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTC_WRAPPER: sccache
  SCCACHE_DIR: ${{ github.workspace }}/.sccache
  SCCACHE_CACHE_SIZE: 3G
  # The server has to outlive the tests, or its statistics are lost.
  SCCACHE_IDLE_TIMEOUT: "0"

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        shell: bash -leo pipefail {0}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # `cargo xtask released-docs` reads the released commit.
          fetch-depth: 0

      - name: Install Rust
        run: rustup toolchain install 1.95.0 --profile minimal -c clippy -c rustfmt && rustup default 1.95.0

      - name: Install micromamba and sccache
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: ci
          create-args: sccache

      - name: Read the compilation cache
        id: cache
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.SCCACHE_DIR }}
          key: sccache-${{ runner.os }}-${{ github.sha }}
          restore-keys: sccache-${{ runner.os }}-

      - run: .ci/run

      - name: Print the cache's statistics
        if: always()
        run: sccache --show-stats

      # Code that has not been reviewed must not be able to poison later builds.
      - name: Write the compilation cache
        if: github.event_name == 'push' && steps.cache.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: ${{ env.SCCACHE_DIR }}
          key: ${{ steps.cache.outputs.cache-primary-key }}
