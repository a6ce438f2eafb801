from pathlib import Path

import pytest

from agentteam.core import yamlfile
from agentteam.core.errors import UsageError

pytestmark = pytest.mark.quick


def test_only_unmistakable_numbers_and_booleans_are_converted():
    data = yamlfile.parse("[no, 007, '3', 1:30, 3, 0.5, true, ~]", Path("x")).data
    assert data == ["no", "007", "3", "1:30", 3, 0.5, True, None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "x.yaml").write_bytes("prompt: |\r\n  café\r\n  au lait\r\n".encode(encoding))
    assert yamlfile.load(tmp_path / "x.yaml").data == {"prompt": "café\nau lait\n"}


def test_anchors_merge():
    assert yamlfile.parse("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", Path("x")).data["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    "text",
    ["a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "a: &a [*a]"],
)
def test_aliases_cannot_blow_up(text):
    with pytest.raises(UsageError, match="Simplify"):
        yamlfile.parse(text, Path("x"))


def test_an_emoji_from_a_json_writer_is_whole():
    assert yamlfile.parse(r'["\ud83d\ude00", "\ud83d"]', Path("x")).data == ["😀", "\ufffd"]


@pytest.mark.parametrize(("text", "said"), [("```yaml\na: 1\n```", "Remove the lines"), ("a:\xa01\nb: 2", "no-break")])
def test_what_pasting_leaves_behind_is_named(text, said):
    with pytest.raises(UsageError, match=said):
        yamlfile.parse(text, Path("x"))
