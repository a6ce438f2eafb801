import os
import random
import re
import shutil
import subprocess

import pytest

from agentteam import inputs
from agentteam.core.errors import Rejected, UsageError
from agentteam.inputs.files import trees
from agentteam.inputs.files.disk import NEUTRAL_TIME
from agentteam.inputs.git import repositories, snapshots
from tests.support.checkouts import checkout, commit, contents, fill, git, snapshot

POEM = "".join(f"line {number}\n" for number in range(20))


def differs(folder, base):
    return bool(snapshots.take(inputs.Selection(folder, base)).changed)


@pytest.fixture
def project(tmp_path):
    files = {"app.py": POEM, "lib/util.py": "x = 1\n", "logo.bin": b"\0\1\2", ".gitignore": "*.log\nbuild/\n"}
    return checkout(tmp_path / "my project", files)


def touched(patch):
    listing = git(patch.parent, "apply", "--numstat", "-z", str(patch)) if patch.stat().st_size else ""
    return sorted(line.split("\t", 2)[2] for line in listing.split("\0") if line)


def changed_lines(patch):
    return re.findall(rb"^[+-](?![+-]).*$", patch.read_bytes(), re.MULTILINE)


def test_a_copy_has_uncommitted_and_untracked_files_but_no_ignored_ones(bench, project, tmp_path):
    fill(tmp_path, {"home-ignore": "*.mine\n"})
    git(project, "config", "core.excludesFile", str(tmp_path / "home-ignore"))
    fill(project, {"app.py": "new", "notes.md": "n", "a.log": "", "build/out": "", "a.mine": ""})
    (project / "logo.bin").unlink()
    version = bench.freeze("git", project / "lib")
    copy = bench.stage(version)
    assert sorted(contents(copy)) == [".gitignore", "app.py", "lib/util.py", "notes.md"]
    assert (copy / "app.py").read_text() == "new"
    assert (bench.work / "inbox/changes.patch").read_bytes() == b""
    assert [name for name, (_, time, _, _) in snapshot(copy).items() if time != NEUTRAL_TIME[1] * 10**9] == []
    assert {links for mode, _, links, data in snapshot(copy).values() if data} == {1}
    fill(copy, {"b.mine": ""})
    assert bench.keep().fingerprint == version.fingerprint


@pytest.mark.parametrize("hashing", ["sha1", "sha256"])
def test_git_apply_takes_the_patch_of_several_rounds(bench, tmp_path, hashing):
    files = {"app.py": POEM, "old.py": POEM * 2, "gone": "g", "run": "r", "logo.bin": b"\0\1", "was-file": "f"}
    project = checkout(tmp_path / "project", files, f"--object-format={hashing}")
    fill(project, {"app.py": POEM + "uncommitted\n", "untracked": "u\n"})
    before = snapshot(project)
    copy = bench.stage(bench.freeze("git", project))
    fill(copy, {"app.py": POEM + "edited  \n", "logo.bin": b"\0\xff", "empty": "", "latin": b"caf\xe9"})
    (copy / "run").chmod(0o755)
    (copy / "gone").unlink()
    copy = bench.stage(bench.keep())
    (copy / "old.py").rename(copy / "new.py")
    (copy / "link").symlink_to("app.py")
    (copy / "was-file").unlink()
    odd = ["sp ace", "é/ü.txt", 'q"uote', "back\\slash", "new\nline", "-rf", ":(top)x", "*", os.fsdecode(b"\xff")]
    fill(copy, {"was-file/inner": "i", "untracked": "v\n", **dict.fromkeys(odd, "odd\n")})
    patch = bench.delivered(bench.keep())
    assert snapshot(project) == before
    git(project, "apply", str(patch))
    assert contents(project) == contents(copy)


@pytest.mark.parametrize("seed", range(4))
def test_any_edit_survives_the_patch(bench, tmp_path, seed):
    draw = random.Random(seed)

    def scatter(folder):
        for name in ("a", "b", "c d", "e", "f"):
            inputs.remove(folder / name)
            data = draw.choice([b"", b"x", POEM.encode(), POEM.encode() + b"\r\n", draw.randbytes(50) + b"\0"])
            match draw.randrange(5):
                case 0:
                    (folder / name).symlink_to(draw.choice(["keep", "nowhere"]))
                case 1:
                    fill(folder, {f"{name}/inner": data})
                case 2 | 3:
                    fill(folder, {name: data})
                    (folder / name).chmod(draw.choice([0o644, 0o755]))

    project = checkout(tmp_path / "project", {"keep": "k"})
    scatter(project)
    base = contents(commit(project))
    scatter(project)
    reviewed = bench.stage(bench.freeze("git", project, "HEAD"))
    assert git(reviewed, "diff") == ""
    git(reviewed, "reset", "-q", "--hard")
    assert contents(reviewed) == base
    copy = bench.stage(bench.freeze("git", project))
    scatter(copy)
    inputs.apply(bench.delivered(bench.keep()), project)
    assert contents(project) == contents(copy)


def test_the_users_checkout_is_neither_written_nor_asked_to_run_anything(bench, project, tmp_path):
    commit(project, {".gitattributes": "*.py filter=spy\n"})
    marker = tmp_path / "ran"
    for key in ("filter.spy.clean", "filter.spy.smudge", "core.fsmonitor"):
        git(project, "config", key, f"touch {marker}; cat")
    git(project, "config", "filter.spy.required", "true")
    fill(project, {"app.py": POEM.replace("\n", "\r\n")})
    os.utime(project / "lib/util.py", (1, 1))  # tempts git to refresh its index
    before = snapshot(project)
    assert touched(bench.delivered(bench.freeze("git", project, "HEAD"))) == ["app.py"]
    assert differs(project, "HEAD")
    assert snapshot(project) == before
    assert not marker.exists()


def test_nothing_left_in_a_copy_runs_or_reaches_the_next_git(bench, project, tmp_path):
    marker = tmp_path / "ran"
    fill(os.environ["HOME"], {".gitconfig": f'[filter "mine"]\nclean = touch {marker}\n'})
    copy = bench.stage(bench.freeze("git", project))
    trap = f'[core]\nfsmonitor = touch {marker}\n[filter "x"]\nclean = touch {marker}\n'
    git(copy, "init", "-q", "nested")
    fill(copy, {".git/config": trap, "nested/.git/config": trap, "nested/file": "n\n", "lib/.GIT/config": trap})
    fill(copy, {".gitattributes": "* filter=x -diff\n*.py filter=mine\n", "app.py": POEM + "visible\n"})
    fill(copy, {".git/hooks/post-index-change": f"#!/bin/sh\ntouch {marker}\n"})
    (copy / ".git/hooks/post-index-change").chmod(0o755)
    version = bench.keep()
    assert touched(bench.delivered(version)) == [".gitattributes", "app.py", "nested/file"]
    assert b"+visible" in changed_lines(bench.delivered(version))
    following = bench.stage(version)
    git(following, "status")
    inputs.apply(bench.delivered(version), project)
    assert not marker.exists()
    assert [path.parent for path in following.rglob(".[gG][iI][tT]")] == [following]


def test_git_in_a_copy_shows_the_change(bench, project):
    fill(project, {"app.py": POEM + "more\n", "new.py": "n\n"})
    copy = bench.stage(bench.freeze("git", project, "HEAD"))
    assert git(copy, "status", "--short") == "M  app.py\nA  new.py\n"
    assert git(copy, "diff", "HEAD") == (bench.work / "inbox/changes.patch").read_text()
    fill(copy, {"lib/util.py": "x = 2\n"})
    assert git(copy, "diff", "--name-only") == "lib/util.py\n"
    git(copy, "commit", "-qam", "An agent may commit")
    assert touched(bench.delivered(bench.keep())) == ["app.py", "lib/util.py", "new.py"]


def test_ignored_files_and_litter_stay_out_of_the_patch(bench, project):
    fill(project, {"build/tracked": "old\n"})
    git(project, "add", "-f", "build/tracked")
    copy = bench.stage(bench.freeze("git", project))
    litter = ["x.log", "build/new", "lib/__pycache__/util.pyc", ".pytest_cache/v", "out/big", "cache/x"]
    fill(copy, dict.fromkeys([*litter, "lib/keep.log", "out/.keep", "build/tracked"], "x\n"))
    fill(copy, {"lib/.gitignore": "!keep.log\n", "cache/.gitignore": "*\n"})
    fill(copy, {".gitignore": "*.log\nbuild/\nout/*\n!out/.keep\n"})
    fill(copy, {"scratch/pyvenv.cfg": "", "scratch/lib/x.py": ""})
    os.mkfifo(copy / "pipe.log")
    (copy / "empty").mkdir()
    expected = [".gitignore", "build/tracked", "lib/.gitignore", "lib/keep.log", "out/.keep"]
    assert touched(bench.delivered(bench.keep())) == expected


def test_a_new_file_is_kept_in_a_folder_that_so_far_holds_only_ignored_ones(bench, tmp_path, monkeypatch):
    project = checkout(tmp_path / "project", {".gitignore": "/vendor/bundle\n*.o\ntarget/*\n"})
    fill(
        project, dict.fromkeys(["vendor/bundle/gem.rb", "src/build/old.o", "target/app"], "") | {"dist/.gitignore": "*"}
    )
    with monkeypatch.context() as editor:
        editor.setenv("GIT_LITERAL_PATHSPECS", "1")
        version = bench.freeze("git", project)
    shown = repositories.environments_of(bench.root / version.path).ignored_paths
    fill(bench.stage(version), dict.fromkeys(["vendor/chart.js", "src/build/new.c", "target/new", "dist/new"], "x\n"))
    assert touched(bench.delivered(bench.keep())) == ["src/build/new.c", "vendor/chart.js"]
    assert sorted(shown) == ["dist", "target", "vendor/bundle"]


def test_an_edit_of_equal_size_is_not_hidden_by_bytecode(bench, project):
    show = ["python3", "-c", "from lib import util; print(util.x)"]
    copy = bench.stage(bench.freeze("git", project))
    subprocess.run(show, cwd=copy, check=True, capture_output=True)
    git(copy, "add", "-f", ".")
    fill(copy, {"lib/util.py": "x = 2\n"})
    assert subprocess.check_output(show, cwd=bench.stage(bench.keep())) == b"2\n"


def test_an_empty_patch_is_no_change(bench, project):
    copy = bench.stage(bench.freeze("git", project))
    fill(copy, {"only.log": "x"})
    with pytest.raises(Rejected, match="unchanged"):
        bench.keep(must_change=True)
    fill(copy, {"app.py": "x"})
    fill(bench.stage(bench.keep()), {"app.py": POEM})
    with pytest.raises(Rejected, match="patch is empty"):
        bench.keep(must_change=True)


@pytest.mark.parametrize(
    ("leave", "reason"),
    [
        (lambda copy: os.mkfifo(copy / "lib/.gitignore"), "pipe"),
        (lambda copy: (copy / "out").symlink_to("../inbox"), "leads out"),
        (lambda copy: fill(copy, {"git~1/config": ""}), "invalid path"),
        (lambda copy: (copy / ("d/" * 80)).mkdir(parents=True), "nested too deeply"),
    ],
)
def test_what_a_patch_must_not_hold_is_refused(bench, project, leave, reason):
    leave(bench.stage(bench.freeze("git", project)))
    with pytest.raises(Rejected, match=reason):
        bench.keep()


def test_keeping_an_edit_writes_out_only_the_files_of_the_patch(bench, project, monkeypatch):
    fill(bench.stage(bench.freeze("git", project)), {"logo.bin": b"\0\1\2\3"})
    fill(bench.stage(bench.keep()), {"app.py": "edited"})
    written, store_edited = [], trees.store_edited

    def watched(entries, target, previous, secrets):
        store_edited(entries, target, previous, secrets)
        written.extend([trees.names(previous), trees.names(target)])

    monkeypatch.setattr(trees, "store_edited", watched)
    bench.stage(bench.keep())
    assert written == [{"app.py", "logo.bin"}] * 2
    assert "logo.bin: binary, changed, now 4 bytes" in (bench.work / "inbox/changes.patch").read_text()


def test_untouched_files_count_towards_the_size_of_a_copy(bench, project, monkeypatch):
    fill(bench.stage(bench.freeze("git", project)), {"new": "n"})
    monkeypatch.setattr(trees, "TREE_BYTES", len(POEM))
    with pytest.raises(Rejected, match="add up to more"):
        bench.keep()


def test_an_untouched_link_is_refused_if_an_edit_makes_it_lead_out(bench, project):
    (project / "up").symlink_to("lib/here/../..")
    (bench.stage(bench.freeze("git", project)) / "lib/here").symlink_to(".")
    with pytest.raises(Rejected, match="`up` is a link that leads out"):
        bench.keep()


def test_ignore_rules_are_matched_against_a_clock(bench, project, monkeypatch):
    monkeypatch.setattr(trees, "IGNORE_SECONDS", 0)
    fill(bench.stage(bench.freeze("git", project)), {"new": ""})
    with pytest.raises(Rejected, match="gitignore"):
        bench.keep()


def test_the_users_own_links_stay_and_are_not_followed(bench, project, tmp_path):
    fill(tmp_path, {"private/util.py": "secret"})
    shutil.rmtree(project / "lib")
    (project / "lib").symlink_to(tmp_path / "private")
    copy = bench.stage(bench.freeze("git", project, "HEAD"))
    assert (copy / "lib").is_symlink()
    assert b"secret" not in bench.delivered(bench.keep()).read_bytes()


def test_a_branch_is_compared_with_where_it_left_its_base(bench, project):
    git(project, "checkout", "-qb", "feature")
    commit(project, {"feature.py": "f\n"})
    git(project, "checkout", "-q", "main")
    commit(project, {"later.py": "l\n"})
    git(project, "checkout", "-q", "feature")
    assert not differs(project, "HEAD")
    assert differs(project, "main")
    git(project, "rm", "-q", "logo.bin")
    fill(project, {"draft.py": "d\n"})
    patch = bench.delivered(bench.freeze("git", project, "main"))
    assert touched(patch) == ["draft.py", "feature.py", "logo.bin"]


@pytest.mark.parametrize("base", ["nope", "--output=x", "^main", "main..main"])
def test_an_unknown_base_is_refused(bench, project, base):
    with pytest.raises(UsageError, match="is no branch, tag or commit"):
        bench.freeze("git", project, base)
    assert not list(bench.root.glob("versions/*"))


def test_a_folder_outside_any_repository_is_refused(bench, tmp_path):
    with pytest.raises(UsageError, match="git init"):
        bench.freeze("git", tmp_path)


def test_a_worktree_whose_repository_has_moved_is_told_how_to_find_it(bench, project, tmp_path):
    git(project, "worktree", "add", "-q", str(tmp_path / "linked"))
    project.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="git worktree repair"):
        bench.freeze("git", tmp_path / "linked")


def test_a_missing_folder_is_not_blamed_on_git(tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        snapshots.take(inputs.Selection(tmp_path / "gone"))


def test_before_the_first_commit_everything_is_new(bench, tmp_path):
    git(tmp_path, "init", "-q", "new")
    assert contents(bench.stage(bench.freeze("git", tmp_path / "new", "HEAD"))) == {}
    fill(tmp_path / "new", {"a": "a\n", "b": "b\n"})
    git(tmp_path / "new", "add", "a")
    assert touched(bench.delivered(bench.freeze("git", tmp_path / "new", "HEAD"))) == ["a", "b"]


@pytest.mark.parametrize("how", ["autocrlf", "attribute", "committed"])
def test_windows_line_ends_give_a_small_patch_that_applies(bench, tmp_path, how):
    crlf = POEM.replace("\n", "\r\n")
    project = checkout(tmp_path / "project", {".gitattributes": "*.txt eol=crlf\n" * (how == "attribute")})
    git(project, "config", "core.autocrlf", str(how == "autocrlf"))
    commit(project, {"a.txt": crlf, "b.txt": crlf})
    fill(project, {"a.txt": crlf.replace("line 3", "mine")})
    os.utime(project / "b.txt", (1, 1))
    assert changed_lines(bench.delivered(bench.freeze("git", project, "HEAD"))) == [b"-line 3\r", b"+mine\r"]
    copy = bench.stage(bench.freeze("git", project))
    assert git(copy, "status", "--short") == ""
    fill(copy, {"b.txt": crlf.replace("line 5", "theirs")})
    git(project, "apply", str(bench.delivered(bench.keep())))
    assert contents(project) == contents(copy)


def test_modes_that_git_is_told_to_disregard_are_no_change(bench, project):
    git(project, "config", "core.fileMode", "false")
    fill(project, {"app.py": POEM + "x\n"})
    (project / "app.py").chmod(0o755)
    assert b"mode" not in bench.delivered(bench.freeze("git", project, "HEAD")).read_bytes()


def test_a_submodule_counts_as_its_files(bench, project, tmp_path):
    library = checkout(tmp_path / "library", {"one.c": POEM, "two.c": "2\n"})
    git(project, "submodule", "add", "-q", str(library), "vendor")
    commit(project)
    commit(project / "vendor", {"two.c": "22\n"})
    before = snapshot(project)
    assert touched(bench.delivered(bench.freeze("git", project, "HEAD"))) == ["vendor/two.c"]
    copy = bench.stage(bench.freeze("git", project))
    assert snapshot(project) == before
    fill(copy, {"vendor/one.c": POEM + "more\n"})
    git(project, "apply", str(bench.delivered(bench.keep())))
    assert contents(project) == contents(copy)


def test_a_linked_worktree_in_the_middle_of_a_merge(bench, project, tmp_path, monkeypatch):
    git(project, "worktree", "add", "-q", "-b", "side", str(tmp_path / "side"))
    commit(project, {"app.py": "main\n"})
    side = commit(tmp_path / "side", {"app.py": "side\n"})
    with pytest.raises(AssertionError):
        git(side, "merge", "main")
    with monkeypatch.context() as hook:
        hook.setenv("GIT_DIR", str(project / ".git"))
        patch = bench.delivered(bench.freeze("git", side, "HEAD"))
    assert changed_lines(patch) == [b"+<<<<<<< HEAD", b"+=======", b"+main", b"+>>>>>>> main"]


def test_runs_kept_inside_the_checkout_are_not_copied(bench, project, monkeypatch):
    monkeypatch.setenv("AGENTTEAM_HOME", str(project / "runs [1]"))
    fill(project, {"runs [1]/answer.md": "42"})
    assert "runs [1]/answer.md" not in contents(bench.stage(bench.freeze("git", project)))


def test_a_version_needs_nothing_but_its_own_folder(bench, project):
    first = bench.freeze("git", project)
    fill(bench.stage(first), {"one": "1\n"})
    second = bench.keep()
    shutil.rmtree(project)
    shutil.rmtree(bench.root / first.folder)
    fill(bench.stage(second), {"two": "2\n"})
    assert touched(bench.delivered(bench.keep())) == ["one", "two"]


def test_apply_works_from_a_subfolder_and_is_all_or_nothing(bench, project):
    copy = bench.stage(bench.freeze("git", project))
    fill(copy, {"app.py": "theirs\n", "lib/util.py": "x = 2\n"})
    patch = bench.delivered(bench.keep())
    fill(project, {"lib/util.py": "meanwhile\n"})
    before = contents(project)
    with pytest.raises(UsageError, match=r"not applied.*lib/util\.py"):
        inputs.apply(patch, project / "lib")
    assert contents(project) == before
    fill(project, {"lib/util.py": "x = 1\n"})
    inputs.apply(patch, project / "lib")
    assert contents(project) == contents(copy)


def test_apply_takes_a_change_to_a_file_under_a_filter(bench, project):
    git(project, "config", "filter.upper.clean", "tr a-z A-Z")
    git(project, "config", "filter.upper.smudge", "tr A-Z a-z")
    commit(project, {".gitattributes": "*.enc filter=upper\n", "a.enc": POEM})
    assert not differs(project, "HEAD")
    copy = bench.stage(bench.freeze("git", project))
    fill(copy, {"a.enc": POEM + "more\n"})
    inputs.apply(bench.delivered(bench.keep()), project)
    assert contents(project) == contents(copy)
    assert differs(project, "HEAD")
