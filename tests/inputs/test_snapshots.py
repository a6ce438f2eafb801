"""The change is what git says it is, and reading it leaves the repository as it was."""

import json
import os
import random
import re

import pytest

from agentteam.core.errors import UsageError
from agentteam.inputs import Selection
from agentteam.inputs.files import trees
from agentteam.inputs.git import repositories, snapshots
from tests.support.checkouts import checkout, commit, contents, fill, git, snapshot
from tests.support.tools import require

ODD = ["sp ace", "é/ü.txt", 'q"uote', "new\nline", "tab\there", "-rf", ":(top)x", "*", os.fsdecode(b"\xff")]


def state_of(folder):
    """With a sparse index, git renews the times of objects that it merely reads."""
    return {name: it[-1] if name.startswith(".git/objects/") else it for name, it in snapshot(folder).items()}


@pytest.fixture
def shop(tmp_path):
    files = {"app.py": "one\n", "lib/util.py": "x = 1\n", "docs/a.md": "a\n", ".gitignore": "dist/\n.env\n"}
    return checkout(tmp_path / "shop", files)


@pytest.fixture
def take(bench):
    """What a step gets of a selection."""

    class Taken:
        def __init__(self, folder, base=None, **selected):
            before = state_of(folder)
            version = bench.freeze("git", Selection(folder, base, **selected))
            assert state_of(folder) == before
            self.copy = bench.stage(version)
            self.files = {name: data for name, (_, _, data) in contents(self.copy).items()}
            self.patch = (bench.work / "inbox/changes.patch").read_bytes().decode(errors="replace")
            self.changed = sorted(change.path for change in repositories.changes(bench.root / version.path))
            self.plan = "\n".join(repositories.describe(bench.root / version.path))

    return Taken


def test_the_index_a_commit_and_a_range_are_copied_exactly(take, shop):
    first = contents(shop)
    git(shop, "checkout", "-qb", "feature")
    (shop / "link").symlink_to("app.py")
    second = contents(commit(shop, {"app.py": "two\n", **dict.fromkeys(ODD, "odd\n")}))
    (shop / "docs/a.md").unlink()
    (shop / "app.py").chmod(0o755)
    third = contents(commit(shop))
    git(shop, "checkout", "-q", "main")
    commit(shop, {"later.py": "l\n"})
    fill(shop, {"app.py": "staged\n"})
    git(shop, "add", "app.py")
    staged = contents(shop)
    fill(shop, {"app.py": "unstaged\n", "lib/util.py": "unstaged\n", "untracked": "u\n", "intended": "i\n"})
    git(shop, "add", "-N", "intended")
    for selected, state, changed in [
        ({"staged": True}, staged, ["app.py"]),
        ({"revision": "main~1"}, first, sorted(first)),
        ({"revision": "feature~1"}, second, sorted(["app.py", "link", *ODD])),
        ({"revision": "main..feature"}, third, sorted(["app.py", "docs/a.md", "link", *ODD])),
        ({"revision": "main...feature", "paths": ("docs", "app")}, third, ["docs/a.md"]),
    ]:
        taken = take(shop, **selected)
        assert (contents(taken.copy), taken.changed) == (state, changed)


def test_a_merge_is_compared_with_its_first_parent_and_a_conflict_cannot_be_staged(take, shop):
    git(shop, "checkout", "-qb", "side")
    commit(shop, {"app.py": "side\n", "side.py": "s\n"})
    git(shop, "checkout", "-q", "main")
    commit(shop, {"app.py": "main\n", "main.py": "m\n"})
    with pytest.raises(AssertionError):
        git(shop, "merge", "side")
    with pytest.raises(UsageError, match="unresolved conflict"):
        take(shop, staged=True)
    assert take(commit(shop, {"app.py": "main\n"}), revision="HEAD").changed == ["side.py"]


def test_a_shallow_or_partial_clone_says_what_it_lacks(take, shop, tmp_path):
    commit(shop, {"app.py": "two\n"})
    git(shop, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--depth=1", shop.as_uri(), "shallow")
    git(tmp_path, "clone", "-q", "--filter=blob:none", shop.as_uri(), "partial")
    for revision in ("HEAD", "HEAD~1..HEAD"):
        with pytest.raises(UsageError, match="--unshallow"):
            take(tmp_path / "shallow", revision=revision)
    before = snapshot(tmp_path / "partial")
    with pytest.raises(UsageError, match="partial clone lacks"):
        take(tmp_path / "partial", revision="HEAD")
    assert snapshot(tmp_path / "partial") == before
    git(tmp_path / "partial", "diff", "HEAD~1")
    assert take(tmp_path / "partial", revision="HEAD").changed == ["app.py"]


def test_binaries_and_lock_files_are_named_with_their_size(take, shop):
    lock = "".join(f"package {number}\n" for number in range(5000))
    fill(shop, {"video.bin": random.Random(1).randbytes(300_000), "web/package-lock.json": lock, "app.py": "two\n"})
    taken = take(shop, "HEAD")
    assert "# video.bin: binary, added, now 300,000 bytes\n" in taken.patch
    assert f"# web/package-lock.json: lock file, added, now {len(lock):,} bytes\n" in taken.patch
    assert len(taken.patch) < 500 and "\n+two\n" in taken.patch
    assert taken.plan.splitlines()[0] == "change: 3 files, +1 -1 lines; 2 files named, not pasted"
    assert "+package 4999" in git(taken.copy, "diff", "HEAD", "--", "web")


def test_files_in_git_lfs(take, shop, monkeypatch):
    require("git-lfs")
    monkeypatch.setattr(trees, "FILE_BYTES", 10_000)
    git(shop, "lfs", "install", "--local")
    git(shop, "lfs", "track", "*.dat")
    commit(shop, {"touched.dat": b"\0same", "edited.dat": b"\0old", "huge.dat": b"\0" * 11_000})
    for hook in (shop / ".git/hooks").iterdir():
        hook.unlink()  # git-lfs would put them back, if it were run
    for name in ("touched.dat", "huge.dat"):
        os.utime(shop / name, (1, 1))
    fill(shop, {"edited.dat": b"\0new"})
    taken = take(shop, "HEAD")
    assert taken.changed == ["edited.dat"] and "huge.dat" not in taken.patch
    assert taken.files["touched.dat"] == b"\0same" and "huge.dat" not in taken.files
    assert re.search(r"left out, as larger than .*huge\.dat", taken.plan)
    git(shop, "add", "edited.dat")
    staged = take(shop, staged=True)
    assert staged.changed == ["edited.dat"] and "+oid sha256:" in staged.patch
    assert staged.files["touched.dat"] == b"\0same"
    fill(shop, {"huge.dat": b"\1" * 11_000})
    assert "# huge.dat: too large to compare, 11,000 bytes" in take(shop, "HEAD").patch


def test_a_file_under_any_other_filter_that_was_only_touched_is_unchanged(take, shop):
    git(shop, "config", "filter.crypt.clean", "tr a-z A-Z")
    git(shop, "config", "filter.crypt.smudge", "tr A-Z a-z")
    commit(shop, {".gitattributes": "*.enc filter=crypt\n", "a.enc": "secret\n", "b.enc": "secret\n"})
    os.utime(shop / "a.enc", (1, 1))
    fill(shop, {"b.enc": "sacred\n"})
    assert take(shop, "HEAD").changed == ["b.enc"]


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_an_edit_outside_a_sparse_checkout_is_an_edit(take, shop, index):
    commit(shop, {"docs/b.md": "b\n"})
    git(shop, "checkout", "-qb", "feature")
    commit(shop, {"docs/a.md": "edited\n"})
    git(shop, "sparse-checkout", "set", index, "lib")
    git(fill(shop, {"lib/util.py": "staged\n"}), "add", "lib")
    for taken in (take(shop, "main", paths=("docs",)), take(shop, revision="HEAD")):
        assert taken.changed == ["docs/a.md"] and "\n-a\n+edited\n" in taken.patch
        assert "docs/b.md" not in taken.files and "outside the sparse checkout: 1 unchanged file" in taken.plan


def test_a_worktree_or_clone_inside_the_checkout_is_no_part_of_the_change(take, shop):
    git(shop, "worktree", "add", "-qb", "other", ".trees/other")
    checkout(shop / "clone", {"c.py": "c\n"})
    fill(shop, {".trees/other/app.py": "theirs\n", "clone/c.py": "edited\n", "app.py": "mine\n"})
    taken = take(shop, "HEAD")
    assert taken.changed == ["app.py"]
    assert "clone/c.py" in taken.files and not (taken.copy / ".trees").exists()


def test_a_virtual_environment_in_a_new_folder_is_no_part_of_the_change(take, shop):
    fill(shop, dict.fromkeys(["backend/main.py", "backend/env/pyvenv.cfg", "backend/env/lib/six.py"], "x\n"))
    assert take(shop, "HEAD").changed == ["backend/main.py"]


def test_a_submodules_bump_is_the_change_whether_or_not_it_is_checked_out(take, shop, tmp_path):
    library = checkout(tmp_path / "library", {"one.c": "1\n"})
    git(shop, "submodule", "add", "-q", str(library), "vendor")
    commit(shop)
    old = git(shop / "vendor", "rev-parse", "HEAD").strip()
    new = git(commit(shop / "vendor", {"one.c": "2\n"}), "rev-parse", "HEAD").strip()
    commit(shop)
    git(tmp_path, "clone", "-q", str(shop), "ci")
    for selected in ({"base": "HEAD~1"}, {"revision": "HEAD"}):
        assert take(shop, **selected).changed == ["vendor/one.c"]
        assert f"# vendor: submodule, moved from commit {old} to {new}\n" in take(tmp_path / "ci", **selected).patch
    assert take(tmp_path / "ci", "HEAD").patch == ""
    git(shop, "rm", "-q", "vendor")
    assert f"# vendor: submodule, removed at commit {new}\n" in take(shop, staged=True).patch


def test_included_files_are_in_every_copy_and_in_no_patch(take, bench, shop):
    fill(shop, {"dist/made.js": "made\n", "dist/.env": "KEY\n", ".env": "KEY\n", "node_modules/a/dist/x.js": ""})
    taken = take(shop, include=("dist", "!.env", "typo"), exclude=("./docs/**",))
    assert sorted(name for name in taken.files if "node_modules" not in name) == [
        ".gitignore",
        "app.py",
        "dist/made.js",
        "lib/util.py",
    ]
    assert "included: 1 ignored file: dist/made.js" in taken.plan and "'typo' matches no ignored file" in taken.plan
    fill(taken.copy, {"dist/made.js": "forged\n", "dist/new.js": "n\n", "docs/a.md": "blind\n", "app.py": "two\n"})
    version = bench.keep()
    assert [change.path for change in repositories.changes(bench.root / version.path)] == ["app.py"]
    assert (bench.stage(version) / "dist/made.js").read_text() == "made\n"


def test_an_excluded_file_is_no_part_of_the_change(take, shop):
    fill(shop, {"docs/a.md": "private\n", "app.py": "two\n"})
    git(shop, "add", "-A")
    for selected in ({"base": "HEAD"}, {"staged": True}):
        taken = take(shop, exclude=("*.md",), **selected)
        assert taken.changed == ["app.py"]
        assert "docs" not in git(taken.copy, "ls-tree", "-r", "HEAD") and "docs/a.md" not in taken.files


KEY = "-----BEGIN {0}PRIVATE KEY-----\n" + "bm8gcmVhbCBrZXk0" * 4 + "\n-----END {0}PRIVATE KEY-----\n"
CREDENTIALS = {
    ".env.local": "TOKEN=secret\n",
    "deploy/Prod.env": "TOKEN=secret\n",
    "deploy/.aws/credentials": "secret\n",
    "deploy key": KEY.format("OPENSSH "),
    "old.pem": KEY.format("RSA ").replace("\n", "\r\nProc-Type: 4,ENCRYPTED\r\n\r\n", 1),
    "account.json": json.dumps({"private_key": KEY.format("")}),
    "windows.txt": KEY.format("").encode("utf-16"),
    ".npmrc": "//example.test/:_authToken=" + "secret" * 5,
}
HARMLESS = {
    ".env.example": "TOKEN=\n",
    "environment.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n',
    "certificate.pem": KEY.replace("{0}PRIVATE KEY", "CERTIFICATE"),
    "web/.npmrc": "//example.test/:_authToken=${TOKEN_FROM_THE_ENVIRONMENT}\n",
    "config.env/notes.md": "n\n",
}


@pytest.mark.parametrize("base", ["HEAD", None])
def test_untracked_credentials_stay_out_unless_they_are_included(take, shop, base):
    commit(shop, {"tests/key.pem": KEY.format("EC "), ".env.test": "TOKEN=test\n"})
    fill(shop, CREDENTIALS | HARMLESS)
    taken = take(shop, base)
    assert not taken.files.keys() & CREDENTIALS.keys()
    assert taken.files.keys() >= {*HARMLESS, "tests/key.pem", ".env.test"}
    assert taken.changed == (sorted(HARMLESS) if base else [])
    (remark,) = snapshots.take(Selection(shop, base)).remarks()
    assert "--include" in remark and all(name in remark for name in CREDENTIALS)
    assert take(shop, base, include=(".env.local",)).files.keys() & CREDENTIALS.keys() == {".env.local"}


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_a_change_that_git_overlooks_stays_out_unless_it_is_included(take, shop, flag):
    git(shop, "config", "filter.upper.clean", "tr a-z A-Z")
    commit(shop, {".gitattributes": "*.enc filter=upper\n", "db.ini": "none\n", "a.enc": "none\n", "same.enc": "s\n"})
    git(shop, "update-index", flag, "db.ini", "a.enc", "same.enc")
    fill(shop, {"db.ini": "secret\n", "a.enc": "secret\n", "app.py": "two\n"})
    git(shop, "add", "app.py")
    for selected in ({}, {"base": "HEAD"}, {"staged": True}):
        taken = take(shop, **selected)
        assert (taken.files["db.ini"], taken.files["a.enc"], taken.files["same.enc"]) == (b"none\n", b"NONE\n", b"s\n")
        assert taken.changed == ["app.py"] * bool(selected)
    assert snapshots.take(Selection(shop)).remarks()[0].endswith(": a.enc, db.ini")
    taken = take(shop, "HEAD", include=("db.ini",))
    assert (taken.files["db.ini"], taken.changed) == (b"secret\n", ["app.py"])


def test_a_clone_without_trees_says_what_it_lacks(take, shop, tmp_path):
    commit(shop, {"lib/util.py": "x = 2\n"})
    git(shop, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--filter=tree:0", shop.as_uri(), "partial")
    for selected in ({"revision": "HEAD"}, {"base": "HEAD~1"}):
        with pytest.raises(UsageError, match="partial clone lacks"):
            take(tmp_path / "partial", **selected)
    git(tmp_path / "partial", "diff", "HEAD~1")
    assert take(tmp_path / "partial", revision="HEAD").changed == ["lib/util.py"]


def test_work_in_a_nested_repository_is_pointed_to(shop, command, monkeypatch):
    fill(checkout(shop / "plugin", {"a.py": "a\n"}), {"a.py": "new\n"})
    monkeypatch.chdir(shop)
    assert "a repository of its own no part of the change (run agentteam there): plugin/" in " ".join(
        command("review", code=2).err.split()
    )


def test_a_file_under_working_tree_encoding_gets_gits_own_diff(take, shop):
    commit(shop, {".gitattributes": "*.ps1 working-tree-encoding=UTF-16\n", "a.ps1": "one\ntwo\n".encode("utf-16")})
    fill(shop, {"a.ps1": "one\nzwölf\n".encode("utf-16"), "new.ps1": "new\n".encode("utf-16")})
    patch = take(shop, "HEAD").patch
    assert " one\n-two\n+zwölf\n" in patch and "\n+new\n" in patch


def test_a_folder_input_leaves_out_its_untracked_credentials(bench, shop, caplog):
    fill(commit(shop, {"lib/test.pem": KEY.format("")}), {"lib/.env": "secret\n", "lib/mine.pem": KEY.format("")})
    assert sorted(contents(bench.stage(bench.freeze("folder", shop / "lib")))) == ["test.pem", "util.py"]
    assert ".env, mine.pem" in caplog.text
