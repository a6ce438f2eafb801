# Where tools keep their files, beyond what follows from PATH. `_Lists` and `_Group` in __init__.py explain the keys.
# Paths take wildcards and variables. A path that doesn't exist is skipped.
defaults:
  {XDG_CACHE_HOME: ~/.cache, XDG_CONFIG_HOME: ~/.config, XDG_DATA_HOME: ~/.local/share, PYTHONUSERBASE: ~/.local,
   PYENV_ROOT: ~/.pyenv, ASDF_DATA_DIR: ~/.asdf, MISE_DATA_DIR: $XDG_DATA_HOME/mise, VOLTA_HOME: ~/.volta,
   UV_CACHE_DIR: $XDG_CACHE_HOME/uv, UV_PYTHON_INSTALL_DIR: $XDG_DATA_HOME/uv/python,
   WORKON_HOME: $XDG_DATA_HOME/virtualenvs, PNPM_HOME: $XDG_DATA_HOME/pnpm, COREPACK_HOME: $XDG_CACHE_HOME/node/corepack,
   CARGO_HOME: ~/.cargo, RUSTUP_HOME: ~/.rustup, GOPATH: ~/go, GOMODCACHE: $GOPATH/pkg/mod,
   GOCACHE: $XDG_CACHE_HOME/go-build, GRADLE_USER_HOME: ~/.gradle}
saved_variables: [$XDG_CONFIG_HOME/go/env, ~/Library/Application Support/go/env]
managed: [python, python3, uv, node, npm, pnpm, yarn, ruby, go, cargo, java]
installations: [pyvenv.cfg, conda-meta, pkg/tool, lib/rustlib, jmods, lib/jvm.cfg, bin/m2.conf]
installation_settings: [pip.conf, .env, .*rc, condarc*, bin/*activate*, conda-meta/history, etc/conda/activate.d/*, conf/settings.xml]
# Conda notes its channels' addresses in these, with any tokens.
installation_never: [pkgs, conda-meta/*.json, conda-meta/state, envs/*/conda-meta/*.json, envs/*/conda-meta/state]
never: ["/mnt/?", $GOMODCACHE/cache/vcs, $UV_CACHE_DIR/git-v*]  # Windows drives, and clones with their addresses
write_to_home: ['\bgradlew?\b', '\bmvnw? ([^;&|]* )?install\b']  # Java ignores HOME, so a step's own is no help.

dependencies: [node_modules/, vendor/, deps/, Pods/, .tox/, .nox/, __pypackages__/, .yarn/, ".pixi/envs/",
               "vendor/bundle/", ".yarn/cache/", ".yarn/unplugged/", .dart_tool/]
built: [build/, build-*/, builddir/, cmake-build-*/, _build/, .build/, target/, dist/, dist-newstyle/, .zig-cache/,
        "*.egg-info/", .gradle/, .mypy_cache/, "*.so", "*.dylib", "*.node", "*.tsbuildinfo"]
built_markers: [CMakeCache.txt, build.ninja, .rustc_info.json]
files: ["*.lock", package-lock.json, pnpm-lock.yaml, go.work, go.work.sum, .python-version, .ruby-version, .tool-versions,
        .node-version, poetry.toml, .pdm-python, .bundle/, .pnp.*, install-state.gz, _version.py, CMakeUserPresets.json]

groups:
  - tools: [$PYENV_ROOT, ~/.rbenv, ~/.nodenv, $ASDF_DATA_DIR, $MISE_DATA_DIR, $VOLTA_HOME/tools, $UV_PYTHON_INSTALL_DIR,
            $PYTHONUSERBASE/lib/python*, $COREPACK_HOME, $PNPM_HOME/.tools, $PNPM_HOME/store/*/links,
            $RUSTUP_HOME/toolchains, $RUSTUP_HOME/settings.toml, $GOROOT, $JAVA_HOME, /var/lib/gems, /etc/perl, /etc/php,
            /home/linuxbrew/.linuxbrew/Cellar, /home/linuxbrew/.linuxbrew/opt]
    settings: [~/.tool-versions, $XDG_CONFIG_HOME/mise/config.toml]
    caches: [$XDG_CACHE_HOME/pre-commit, $XDG_CACHE_HOME/ccache, ~/.ccache]
    variables: [VIRTUAL_ENV, CONDA_PREFIX, CONDA_DEFAULT_ENV, CONDA_SHLVL, PYENV_VERSION, RBENV_VERSION, NODENV_VERSION,
                ASDF_*_VERSION, MISE_ENV, MISE_*_VERSION, RUSTUP_TOOLCHAIN, GOROOT, JAVA_HOME, PYTHONPATH, PYTHONWARNINGS,
                PYTHONHASHSEED, PYTHONUTF8, PYTEST_ADDOPTS, NODE_ENV, CC, CXX, CFLAGS, CXXFLAGS, CPPFLAGS, LDFLAGS,
                PKG_CONFIG_PATH, MAMBA_ROOT_PREFIX]
    # With the sandbox's usual TERM=dumb, tests of programs that edit a line end differently.
    set: {TERM: xterm-256color, RUSTUP_AUTO_INSTALL: "0", npm_config_update_notifier: "false",
          PIP_DISABLE_PIP_VERSION_CHECK: "1"}
    offline: {UV_OFFLINE: "1", npm_config_offline: "true", COREPACK_ENABLE_NETWORK: "0"}

  - projects: [pyproject.toml, "*.py", requirements*.txt]
    packages: [$XDG_CACHE_HOME/pypoetry/virtualenvs, ~/Library/Caches/pypoetry/virtualenvs, $WORKON_HOME,
               $XDG_DATA_HOME/hatch/env, $XDG_DATA_HOME/pdm/venvs]
    caches: [$UV_CACHE_DIR, $XDG_CACHE_HOME/pip]
    settings: [/etc/pip.conf, $XDG_CONFIG_HOME/pip/pip.conf, ~/.pip/pip.conf, $XDG_CONFIG_HOME/uv/uv.toml,
               $XDG_CONFIG_HOME/pypoetry/config.toml]
    variables: [PIP_INDEX_URL, PIP_EXTRA_INDEX_URL, UV_PYTHON, UV_PROJECT_ENVIRONMENT, UV_FROZEN, UV_DEFAULT_INDEX,
                UV_INDEX, UV_INDEX_URL, UV_NATIVE_TLS, UV_SYSTEM_CERTS, POETRY_VIRTUALENVS_*]
    registries:  # An index may keep its files on another host, so each tool is also asked where it would get one.
      - COLUMNS=999 pip3 install --help | grep -e '-i, --index-url'; pip3 config list | grep index-url
      - pip3 install pip --dry-run -qI --no-deps --no-cache-dir --retries 0 --timeout 5 --report - | grep '"url"'
      - uv pip compile -q --no-cache --no-header --emit-index-url -
      - echo pip | UV_HTTP_RETRIES=0 uv pip compile -q --no-cache --no-header --format pylock.toml -

  - projects: [package.json]
    caches: [~/.npm/_cacache, ~/.npm/_npx, $PNPM_HOME/store, $XDG_CACHE_HOME/pnpm, $XDG_CACHE_HOME/yarn, ~/.bun/install/cache]
    packages: [~/.yarn/berry/cache, $XDG_CACHE_HOME/ms-playwright, $XDG_CACHE_HOME/puppeteer, $XDG_CACHE_HOME/deno]
    settings: [~/.npmrc, /etc/npmrc]
    variables: [npm_config_registry, NPM_CONFIG_REGISTRY]
    registries: [npm config get registry, pnpm config get registry, yarn config get registry]

  # pnpm would take the copy for a moved project, and would start a new store in it because it is another mount.
  - projects: [pnpm-lock.yaml]
    set: {npm_config_verify_deps_before_run: "false", pnpm_config_verify_deps_before_run: "false",
          npm_config_store_dir: ~/.local/share/pnpm/store, pnpm_config_store_dir: ~/.local/share/pnpm/store,
          npm_config_confirm_modules_purge: "false"}

  - projects: [Cargo.toml]
    packages: [$CARGO_HOME/registry, $CARGO_HOME/git]
    settings: [$CARGO_HOME/config.toml, $CARGO_HOME/config, /etc/gitconfig]
    installs: [$CARGO_HOME/bin]
    variables: [RUSTFLAGS, RUSTDOCFLAGS, RUST_BACKTRACE, CARGO_INCREMENTAL, CARGO_PROFILE_*]
    set: {RUSTC_WRAPPER: ""}  # A wrapper such as sccache has its server outside the sandbox.
    offline: {CARGO_NET_OFFLINE: "true"}
    registries:
      - ls "${CARGO_HOME:-.cargo}/registry/index" | sed 's|\(.*\)-.*|https://\1|'
      - grep -ho '"dl"[^,]*' "${CARGO_HOME:-.cargo}"/registry/index/*/config.json

  - projects: [go.mod]
    packages: [$GOMODCACHE]
    caches: [$GOCACHE]
    installs: [$GOPATH/bin]
    # Go doesn't track what a test runs, so this expires the test results in its cache.
    written: {$GOCACHE/testexpire.txt: "9000000000000000000\n"}
    variables: [GOFLAGS, GOEXPERIMENT, GOTOOLCHAIN, GOPROXY, GOPRIVATE, GONOSUMDB, GOSUMDB, GOOS, GOARCH, GOAMD64, CGO_*]
    offline: {GOPROXY: "off"}
    registries: [go env GOPROXY]

  - projects: [Gemfile, "*.gemspec", Rakefile]
    packages: [$GEM_HOME, ~/.gem/ruby, $XDG_DATA_HOME/gem/ruby]
    settings: [~/.gemrc, ~/.bundle/config]
    variables: [GEM_HOME, GEM_PATH, BUNDLE_GEMFILE, BUNDLE_PATH, RUBYOPT]
    registries: [gem sources]

  - projects: [pom.xml, build.gradle*, build.sbt]
    tools: [/etc/maven]
    packages: [~/.m2/repository, ~/.m2/wrapper, ~/.ivy2/cache, $XDG_CACHE_HOME/coursier]
    caches: [$GRADLE_USER_HOME/caches, $GRADLE_USER_HOME/wrapper, $GRADLE_USER_HOME/jdks]
    settings: [~/.m2/settings.xml, /etc/maven/settings.xml, $GRADLE_USER_HOME/gradle.properties]

  - projects: [composer.json, mix.exs, "*.csproj", pubspec.yaml]
    packages: [$XDG_CONFIG_HOME/composer/vendor, ~/.mix/archives, ~/.hex/packages, ~/.nuget/packages, ~/.pub-cache/hosted]
    caches: [$XDG_CACHE_HOME/composer]
