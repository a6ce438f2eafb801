name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - name: Install the other toolchains that the tests use
        run: |
          npm install --global pnpm@10
          rustup show active-toolchain || rustup default stable

      - name: Lint and test, with the tests of parsing on the system's Python and on the newest too
        if: runner.os == 'Linux'
        run: |
          # Ubuntu otherwise keeps bubblewrap from making namespaces.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          .ci/run

      - name: Test
        if: runner.os == 'macOS'
        run: |
          # The tests look for a program named chromium, and the runner has Chrome.
          mkdir "$RUNNER_TEMP/bin"
          cat > "$RUNNER_TEMP/bin/chromium" <<'SCRIPT'
          #!/bin/sh
          exec "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome" --use-mock-keychain "$@"
          SCRIPT
          chmod +x "$RUNNER_TEMP/bin/chromium"
          PATH="$RUNNER_TEMP/bin:$PATH" make test

      - name: Start each CLI under Seatbelt
        if: runner.os == 'macOS' && !cancelled()
        run: .venv/bin/agentteam run hle.yaml --rehearse --sandbox seatbelt
