# What a step needs of each toolchain. toolchains.py says what the keys mean.
# Paths take wildcards and variables. One that doesn't exist, or that names an unset variable, is skipped.

python:
  programs: [python, python3]
  prefix: lib/python3*/os.py
  read: [$prefix/bin, $prefix/lib, $prefix/lib64, $prefix/include, $prefix/share]
  env: [PYTHONPATH, PYTHONWARNINGS, PYTHONHASHSEED, PYTHONUTF8, PYTEST_ADDOPTS]

venv:
  prefix: pyvenv.cfg
  read: [$prefix]
  settings: [$prefix/pip.conf, $prefix/.env, $prefix/bin/*activate*]

conda:
  programs: [conda, mamba, micromamba]
  prefix: conda-meta
  read: [$prefix, $prefix/conda-meta/history, $prefix/envs/*/conda-meta/history]
  never: [$prefix/pkgs, $prefix/conda-meta, $prefix/envs/*/conda-meta]  # they note channels' addresses, tokens and all
  settings:
    - $prefix/.*rc
    - $prefix/condarc*
    - $prefix/pip.conf
    - $prefix/conda-meta/history
    - $prefix/etc/conda/activate.d/*
    - $prefix/envs/*/.*rc
    - $prefix/envs/*/pip.conf
    - $prefix/envs/*/conda-meta/history
    - $prefix/envs/*/etc/conda/activate.d/*
  env: [CONDA_DEFAULT_ENV, CONDA_SHLVL, MAMBA_ROOT_PREFIX]
  activation: true

python tools:
  programs: [pytest, ruff, mypy, pyright, black, flake8, pylint, tox, nox, poetry, pdm, hatch]

uv:
  programs: [uv, uvx]
  defaults: {UV_PYTHON_INSTALL_DIR: $XDG_DATA_HOME/uv/python}
  read: [$UV_PYTHON_INSTALL_DIR]
  env: [UV_PYTHON_INSTALL_DIR, UV_PYTHON, UV_PROJECT_ENVIRONMENT, UV_FROZEN, UV_DEFAULT_INDEX, UV_INDEX, UV_INDEX_URL]

uv packages:
  programs: [uv]
  projects: [uv.lock, pyproject.toml]
  defaults: {UV_CACHE_DIR: $XDG_CACHE_HOME/uv}
  ignored: [uv.lock]
  cache:
    folders: [$UV_CACHE_DIR]
    variable: UV_CACHE_DIR
    # The environments that `uvx` and `uv run --with` have made. uv installs no single wheel through a link.
    shown: [archive-v*, environments-v*, simple-v*, wheels-v*]
    link: ["environments-v*/*/????????????????", simple-v*, wheels-v*]
    offline_only: true
  offline: {UV_OFFLINE: "1"}

node:
  programs: [node, npm, npx, corepack, pnpm, yarn, bun]
  prefix: include/node
  defaults: {COREPACK_HOME: $XDG_CACHE_HOME/node/corepack, PNPM_HOME: $XDG_DATA_HOME/pnpm}
  read:
    - $prefix/bin
    - $prefix/lib
    - $prefix/include
    - $COREPACK_HOME
    - $PNPM_HOME/.tools
    - $PNPM_HOME/store/*/links
  env: [NODE_ENV, COREPACK_HOME, PNPM_HOME]
  offline: {npm_config_offline: "true", npm_config_update_notifier: "false", COREPACK_ENABLE_NETWORK: "0"}

pnpm:
  programs: [pnpm]
  projects: [pnpm-lock.yaml]
  # It would see that the project has moved, and install it again.
  set: {npm_config_verify_deps_before_run: "false", pnpm_config_verify_deps_before_run: "false"}

node packages:
  prefix: lib/node_modules
  projects: [package.json]
  installs: [$prefix/lib/node_modules]
  installed_as: ['^\s*"name": *"(.+)"']

rust:
  programs: [cargo, rustc, rustdoc, rustup, rustfmt]
  prefix: lib/rustlib
  defaults: {CARGO_HOME: ~/.cargo, RUSTUP_HOME: ~/.rustup}
  read: [$prefix/bin, $prefix/lib, $CARGO_HOME/bin, $RUSTUP_HOME/toolchains, $RUSTUP_HOME/settings.toml]
  env: [RUSTUP_HOME, RUSTUP_TOOLCHAIN, RUSTFLAGS, RUSTDOCFLAGS, RUST_BACKTRACE, CARGO_INCREMENTAL, CARGO_PROFILE_*]
  set: {RUSTUP_AUTO_INSTALL: "0"}

rust packages:
  programs: [cargo]
  projects: [Cargo.toml]
  defaults: {CARGO_HOME: ~/.cargo}
  read: [$CARGO_HOME/registry, $CARGO_HOME/git, $CARGO_HOME/config.toml, $CARGO_HOME/config, /etc/gitconfig]
  # Under Landlock, cargo would stop at any of these that it can see and can't read.
  settings: [$CARGO_HOME/config.toml, $CARGO_HOME/config, /etc/gitconfig]
  installs: [$CARGO_HOME/bin]
  installed_as: ['^name *= *"(.+)"', 'src/bin/([\w-]+)']
  ignored: [Cargo.lock]
  env: [CARGO_HOME]  # under another path, every dependency would be compiled again
  set: {RUSTC_WRAPPER: ""}  # such as sccache, whose server is out of reach
  offline: {CARGO_NET_OFFLINE: "true"}
  cache:
    folders: [$CARGO_TARGET_DIR, $project/target]
    variable: CARGO_TARGET_DIR
    link:
      - "*/deps/lib*.rlib"
      - "*/deps/lib*.rmeta"
      - "*/deps/lib*.so"
      - "*/deps/lib*.dylib"
      - "*/build/*/build-script-*"
      - "*/build/*/build_script_*[!.]?"
    copied: [CACHEDIR.TAG, .rustc_info.json, "*/.fingerprint", "*/deps/*.d", "*/build"]
    recent: ["*/incremental/*"]  # never links: some versions of rustc follow them to delete a file
    by_time: true
    by_path: ["*"]

go:
  programs: [go, gofmt, golangci-lint, staticcheck, gotestsum]
  prefix: pkg/tool
  saved: [$XDG_CONFIG_HOME/go/env, ~/Library/Application Support/go/env]
  defaults: {GOPATH: ~/go}
  read: [$prefix, $GOROOT, $GOPATH/bin]
  env: [GOROOT, GOFLAGS, GOEXPERIMENT, GOTOOLCHAIN, GOPRIVATE, GONOSUMDB, GOOS, GOARCH, GOAMD64, CGO_*]

go packages:
  programs: [go]
  projects: [go.mod]
  saved: [$XDG_CONFIG_HOME/go/env, ~/Library/Application Support/go/env]
  defaults: {GOPATH: ~/go, GOMODCACHE: $GOPATH/pkg/mod}
  read: [$GOMODCACHE]
  never: [$GOMODCACHE/cache/vcs]  # clones of private repositories, with their addresses
  installs: [$GOPATH/bin]
  installed_as: ['^module .*?([\w.-]+)(?:/v\d+)?$', '([\w-]+)/main\.go$']
  ignored: [go.work, go.work.sum]
  env: [GOMODCACHE]
  offline: {GOPROXY: "off"}
  cache:
    folders: [$GOCACHE, $XDG_CACHE_HOME/go-build, ~/Library/Caches/go-build]
    variable: GOCACHE
    link: ["??/*"]
    most_links: 8000  # Go touches an entry whenever it uses it
    copied: [trim.txt]
    helper: {script: go_cache.py, variable: GOCACHEPROG, version: 'go1\.(2[4-9]|[3-9]\d)'}
    written: {testexpire.txt: "9000000000000000000\n"}  # no test result counts: Go doesn't track what a test runs
    by_path: [build, install, run, test, vet]

build tools:
  programs: [make, just, task, cmake, ctest, ninja, meson, pkg-config]
  env: [CC, CXX, CFLAGS, CXXFLAGS, CPPFLAGS, LDFLAGS, PKG_CONFIG_PATH]
