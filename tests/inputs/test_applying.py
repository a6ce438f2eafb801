"""`apply` gives the three-way merge or the untouched tree, whatever fails."""

import contextlib
import os
import random
import resource
import signal
import stat
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest

from agentteam import inputs
from agentteam.core.errors import UsageError
from agentteam.inputs.git import applying
from tests.support.checkouts import checkout, commit, contents, fill, git, snapshot

POEM = "".join(f"line {number}\n" for number in range(30))
BODY = "".join(f"    step_{number}()\n" for number in range(7))
FIRST, SECOND = f"def first():\n{BODY}\n\n", f"def second():\n{BODY}\n\n"
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def patch_of(bench, project, edit):
    copy = bench.stage(bench.freeze("git", project))
    edit(copy) if callable(edit) else fill(copy, edit)
    return bench.delivered(bench.keep()), contents(copy)


def state(folder):
    """Every name, mode and byte outside `.git`, and the times of the files."""
    found = {name: it for name, it in snapshot(folder).items() if name.split("/")[0] != ".git"}
    return {name: it[0] if stat.S_ISDIR(it[0]) else it for name, it in found.items()}


def in_child(work):
    """Gives 0 if it returned, 1 for a UsageError, 130 for Ctrl-C, or minus the signal that ended it."""
    if not (child := os.fork()):
        code = 0
        try:
            work()
        except UsageError as error:
            print(error, flush=True)
            code = 1
        except KeyboardInterrupt:
            code = 130
        except BaseException:
            traceback.print_exc()
            code = 99
        os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def become_ordinary_user(folder):
    """Root may write anywhere."""
    if os.geteuid() == 0:
        os.environ["AGENTTEAM_HOME"] = str(folder / "data")
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)


@pytest.fixture
def shared():
    """A folder that an ordinary user can reach."""

    folder = Path(tempfile.mkdtemp()).resolve()
    yield folder
    inputs.remove(folder)


def hand_over(folder):
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", folder], check=True)


@pytest.fixture
def mixed(bench, tmp_path):
    """A project, a patch with every kind of change, and the files that should result."""
    files = {"a.txt": POEM, "old.txt": POEM * 2, "gone/only": "g", "run": "r", "was-file": "f", "was-folder/x": "x\n"}
    project = checkout(tmp_path / "project", files | {"logo.bin": b"\0\1"})
    fill(project, {"z.txt": "untracked\n"})

    def edit(copy):
        (copy / "old.txt").rename(copy / "new.txt")
        for name in ("gone", "was-file", "was-folder"):
            inputs.remove(copy / name)
        (copy / "run").chmod(0o755)
        (copy / "link").symlink_to("a.txt")
        fill(copy, {"a.txt": POEM + "more\n", "logo.bin": b"\0\2", "z.txt": "z\n" * 50_000})
        fill(copy, {"was-file/deep/inner": "i", "was-folder": "now a file"})

    return project, *patch_of(bench, project, edit)


def test_every_kind_of_change_is_applied_once(mixed):
    project, patch, wanted = mixed
    assert applying.fits(patch, project) and not applying.is_in(patch, project)
    assert inputs.apply(patch, project)
    assert contents(project) == wanted and not (project / "gone").exists()
    assert applying.is_in(patch, project) and not inputs.apply(patch, project)


def test_a_write_error_changes_nothing(mixed):
    project, patch, _ = mixed
    before = state(project)

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        inputs.apply(patch, project)

    assert in_child(limited) == 1
    assert state(project) == before


def fail_at(count, fault):
    """Has `fault` run before that many changes to the file system have been made."""
    calls = iter(range(count, -10_000, -1))

    def wrap(real):
        return lambda *arguments, **options: (next(calls) == 0 and fault(), real(*arguments, **options))[1]

    for name in ("rename", "replace", "link", "unlink", "rmdir", "symlink", "fsync"):
        setattr(os, name, wrap(getattr(os, name)))


def no_space():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    "fault", [no_space, lambda: os.killpg(0, signal.SIGINT), lambda: os.kill(os.getpid(), signal.SIGKILL)]
)
def test_a_fault_at_any_moment_leaves_all_or_nothing_and_the_next_apply_finishes(mixed, fault, monkeypatch):
    project, patch, wanted = mixed
    edits, original, failures = applying.edits(patch, project), project.rename(project.with_name("original")), 0

    def attempt(count):
        os.setpgid(0, 0)
        fail_at(count, fault)
        inputs.apply(patch, project)

    for count in range(0, 60, 1 if fault is no_space else 2):
        inputs.remove(project)
        subprocess.run(["cp", "-pPR", original, project], check=True)
        before = state(project)
        with monkeypatch.context() as quicker:
            quicker.setattr(applying, "edits", lambda *_: edits)
            code = in_child(lambda count=count: attempt(count))
        failures += code != 0
        if code == 1:
            assert state(project) == before
        elif code == 130:
            assert state(project) == before or contents(project) == wanted
        else:
            assert code in (0, -signal.SIGKILL)
        inputs.apply(patch, project)
        assert contents(project) == wanted
    assert failures > 10 and code == 0  # so every moment was tried


def test_after_sigkill_a_later_edit_is_kept_and_the_rest_is_undone(bench, tmp_path):
    project = checkout(tmp_path / "project", dict.fromkeys("abc", "old\n"))
    patch, _ = patch_of(bench, project, dict.fromkeys("abc", "new\n"))

    def killed_before_c():
        replace = os.replace
        os.replace = lambda old, new: os.kill(os.getpid(), 9) if str(new).endswith("/c") else replace(old, new)
        inputs.apply(patch, project)

    assert in_child(killed_before_c) == -signal.SIGKILL
    assert sorted(contents(bench.stage(bench.freeze("git", project)))) == ["a", "b", "c"]
    fill(project, {"b": "mine\n"})
    with pytest.raises(UsageError, match="conflicts"):
        inputs.apply(patch, project)
    assert {name: it[2] for name, it in contents(project).items()} == {"a": b"old\n", "b": b"mine\n", "c": b"old\n"}


def test_a_read_only_folder_changes_nothing(bench, shared, capfd):
    bench = type(bench)(shared)
    project = fill(checkout(shared / "project", {"a.txt": "a\n", "lib/m.txt": "m\n"}), {"z.txt": "z\n"})
    patch, _ = patch_of(bench, project, dict.fromkeys(["a.txt", "lib/m.txt", "z.txt"], "new\n"))
    hand_over(shared)
    (project / "lib").chmod(0o555)
    before = state(project)
    assert in_child(lambda: (become_ordinary_user(shared), inputs.apply(patch, project))) == 1
    assert "Can't write lib/m.txt: Permission denied" in capfd.readouterr().out
    assert state(project) == before


@as_root
@pytest.mark.parametrize("ordinary", [False, True])
def test_owners_stay(bench, shared, ordinary):
    bench = type(bench)(shared)
    project = checkout(shared / "project", {"own": "1\n", "theirs": POEM})
    patch, wanted = patch_of(bench, project, {"own": "2\n", "theirs": "short\n"})
    if ordinary:
        hand_over(shared)
    os.chown(project / "theirs", 1234, NOBODY)
    (project / "theirs").chmod(0o664)
    assert in_child(lambda: (ordinary and become_ordinary_user(shared), inputs.apply(patch, project))) == 0
    status = (project / "theirs").stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, NOBODY, 0o664)
    assert contents(project) == wanted


def test_modes_stay_but_for_the_bit_that_the_patch_changes(bench, tmp_path):
    modes = {"private": 0o600, "script": 0o700, "group": 0o664, "locked": 0o444, "moved": 0o640, "made-program": 0o640}
    project = checkout(tmp_path / "project", {name: name + POEM for name in modes})
    for name, mode in modes.items():
        (project / name).chmod(mode)

    def edit(copy):
        fill(copy, {name: f"{name}{POEM}more\n" for name in modes})
        (copy / "moved").rename(copy / "renamed")
        (copy / "made-program").chmod(0o755)

    inputs.apply(patch_of(bench, project, edit)[0], project)
    modes |= {"renamed": modes.pop("moved"), "made-program": 0o750}
    assert {name: stat.S_IMODE((project / name).stat().st_mode) for name in contents(project)} == modes


@pytest.mark.parametrize("to_copy", [False, True])
def test_of_two_like_functions_only_the_patched_one_ever_changes(bench, tmp_path, to_copy):
    project = checkout(tmp_path / "project", {"app.py": FIRST + SECOND})
    fixed, top = SECOND.replace("step_3", "fixed"), "# more\n" * 6
    patch, _ = patch_of(bench, project, {"app.py": FIRST + fixed})
    for mine in (FIRST + SECOND.replace("step_3", "mine"), FIRST):
        before = state(fill(project, {"app.py": mine}))
        assert not applying.fits(patch, project) and not applying.is_in(patch, project)
        with pytest.raises(UsageError, match=r"no file was changed.*app\.py"):
            inputs.apply(patch, project)
        assert state(project) == before
    fill(project, {"app.py": top + FIRST + SECOND})
    (applying.apply_to_copy if to_copy else inputs.apply)(patch, project)
    assert (project / "app.py").read_text() == top + FIRST + fixed


def link_in_place_of_lib(project):
    (project / "lib").rename(project.parent / "outside")
    (project / "lib").symlink_to("../outside")


@pytest.mark.parametrize(
    ("theirs", "mine"),
    [
        ({"logo.bin": b"\0theirs"}, {"logo.bin": b"\0mine"}),
        ({"new": "theirs"}, {"new": "mine"}),
        ({"new": "theirs"}, {"new/inner": "mine"}),
        ({"new/inner": "theirs"}, {"new": "mine"}),
        (lambda copy: (copy / "lib/m").unlink(), {"lib/m": "mine"}),
        ({"lib/m": "theirs"}, lambda project: (project / "lib/m").unlink()),
        ({"lib/m": "theirs"}, link_in_place_of_lib),
        ({"lib/new": "theirs"}, link_in_place_of_lib),
        (lambda copy: (inputs.remove(copy / "lib"), fill(copy, {"lib": "file"})), {"lib/notes": "mine"}),
    ],
)
def test_a_conflict_changes_nothing(bench, tmp_path, theirs, mine):
    project = checkout(tmp_path / "user/project", {"logo.bin": b"\0", "lib/m": POEM})
    patch, _ = patch_of(bench, project, theirs)
    mine(project) if callable(mine) else fill(project, mine)
    before = snapshot(project.parent)
    with pytest.raises(UsageError, match="conflicts"):
        inputs.apply(patch, project)
    assert snapshot(project.parent) == before


@pytest.mark.parametrize("when", ["before", "since"])
def test_line_ends_that_git_converts_are_no_conflict(bench, tmp_path, when):
    project = checkout(tmp_path / "project", {".gitattributes": "*.txt eol=crlf\n"})
    end = "\r\n" if when == "before" else "\n"
    commit(project, {"a.txt": POEM.replace("\n", end)})
    patch, _ = patch_of(bench, project, {"a.txt": POEM.replace("line 5", "theirs").replace("\n", end)})
    mine = POEM.replace("line 20", "mine").replace("\n", "\r\n")
    inputs.apply(patch, fill(project, {"a.txt": mine}))
    assert (project / "a.txt").read_bytes().decode() == mine.replace("line 5", "theirs")


@pytest.mark.parametrize("seed", range(12))
def test_the_result_is_gits_merge_or_the_untouched_tree(bench, tmp_path, seed):
    draw = random.Random(seed)

    def scribble(folder, who):
        for path in (folder / name for name in draw.sample(["a", "b", "c", "lib/d", "lib/e"], 3)):
            lines = path.read_text().splitlines(keepends=True) if path.exists() else []
            action, at = draw.randrange(10), draw.randrange(len(lines) + 1)
            if action == 0 and lines:
                path.unlink()
            elif action == 1 and lines:
                path.chmod(0o755)
            elif action == 2 and lines and who == "agent":
                path.rename(f"{path}-moved")
            else:
                lines[at : at + draw.randrange(3)] = [f"{who} {draw.random()}\n"] * draw.randrange(3)
                fill(folder, {path: "".join(lines) or who})

    def text(name):
        return "".join(f"{name} {number}\n{BODY * draw.randrange(2)}" for number in range(12))

    project = checkout(tmp_path / "project", {name: text(name) for name in ("a", "b", "c", "lib/d")})
    patch, _ = patch_of(bench, project, lambda copy: scribble(copy, "agent"))
    git(project, "checkout", "-qb", "agent")
    git(project, "apply", str(patch))
    git(commit(project), "checkout", "-q", "main")
    scribble(project, "user")
    before, merged = state(commit(project, {"touched": ""})), tmp_path / "merged"
    git(tmp_path, "clone", "-q", str(project), str(merged))
    clean = False
    with contextlib.suppress(AssertionError):
        clean = git(merged, "merge", "origin/agent") is not None
    if clean:
        inputs.apply(patch, project)
        assert contents(project) == contents(merged)
    else:
        with pytest.raises(UsageError, match="conflicts"):
            inputs.apply(patch, project)
        assert state(project) == before
