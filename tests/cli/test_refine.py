import base64
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageChops, ImageStat

from agentteam.core import paths
from agentteam.inputs.files.images import decode, fingerprint
from agentteam.rehearsal import StandIn
from agentteam.rehearsal.script import source_image
from tests.support.pictures import answer, http_error, image_model, near, opened, picture, saved
from tests.support.project import steps
from tests.support.tools import require

LENSES = ["information-architect", "visual-designer", "visual-communicator"]
EDIT = 'f=$(ls image.*); edit-image --from "$f" --to "$f" "Improve it" 2> notes.md; echo Done. >> notes.md'


@pytest.fixture
def model(project, monkeypatch):
    """An image model, an agent `editor` that has it edit, and `poster.png`."""
    require("bwrap")
    monkeypatch.setenv("GEMINI_API_KEY", "made-up-image-key")
    (project.folder / "poster.png").write_bytes(saved(picture()))
    with image_model() as server:
        project.configure(image_tool={"base_url": server.url})
        project.agent("editor", EDIT, cost_per_call=0)
        yield server


def refine(project, *more, rounds=1, code=0, image="poster.png"):
    return project.cli("refine", image, "--team", "editor", "--rounds", rounds, *more, code=code)


def versions(document):
    """The kept image of each step that edits."""
    return [
        (Path(step["files"]["notes.md"]).parent.parent / "version/image.png").read_bytes() for step in steps(document)
    ]


def shown(request):
    """The pictures in a request, in whichever vendor's form."""
    found = re.findall(r"(?:iVBORw0KGgo|/9j/|UklGR)[\w+/=-]{200,}", request.text)
    return [decode(base64.urlsafe_b64decode(each + "==")) for each in found]


def distance(one, other):
    return sum(ImageStat.Stat(ImageChops.difference(one.resize(other.size), other)).mean)


def test_each_real_cli_sees_the_current_image_and_edits_it_without_the_image_key(project, monkeypatch):
    for program in ("bwrap", "claude", "codex", "gemini"):
        require(program)
    example = Path(shutil.copy(paths.shipped("workflows") / "infographic.png", project.folder))
    original = example.read_bytes()
    monkeypatch.setenv("AGENT_KEY", "made-up-agent-key")
    monkeypatch.setenv("IMAGE_KEY", "made-up-image-key")
    with StandIn(record=True) as stand_in:
        for name, path in (("claude", ""), ("codex", "/v1"), ("gemini", "")):
            project.agent(name, auth="key", key_env="AGENT_KEY", base_url=stand_in.url + path)
        project.configure(image_tool={"base_url": stand_in.url, "key_env": "IMAGE_KEY"})
        document = project.json("refine", "infographic.png", "--rounds", 3, "--brief", "For $5 readers")
    made = steps(document)
    assert [step["persona"] for step in made] == LENSES
    assert sorted(step["agent"] for step in made) == ["claude", "codex", "gemini"]
    chain = [original, *versions(document)]
    assert len(set(map(fingerprint, chain))) == 4
    edits = [each for each in stand_in.requests if each.path.endswith(":generateContent")]
    assert [fingerprint(source_image(each.body)) for each in edits] == [fingerprint(each) for each in chain[:3]]
    for number, step in enumerate(made):
        vendor = {"claude": "anthropic", "codex": "openai", "gemini": "google"}[step["agent"]]
        last = [each for each in stand_in.requests if each.vendor == vendor and each not in edits][-1]
        [seen] = shown(last)  # a CLI may compress it anew, so it need only be nearest to the right version
        assert min(range(4), key=lambda index: distance(seen, decode(chain[index]))) == number
        assert "For $5 readers" in last.text
        assert "made-up-image-key" not in f"{last.headers}{last.text}"
        assert step["cost_usd"] > 1120 * 120 / 1e6
    assert (project.folder / "infographic.refined.png").read_bytes() == chain[-1]
    assert example.read_bytes() == original


def test_a_panel_s_candidates_start_from_the_refiner_s_choice(project, model):
    script = """
        if [ -d inbox/propose ]; then cp inbox/propose/B/candidate.png image.png
        else edit-image --from image.png --to candidate.png "Try $(od -An -N8 -tx8 /dev/urandom)"; fi
        echo Done. > notes.md
    """
    project.agent("editor", script)
    document = project.json("refine", "poster.png", "--panel", "--team", "editor:2", "--rounds", 2)
    candidates = {step["id"]: Path(step["files"]["candidate.png"]).read_bytes() for step in steps(document, "propose")}
    first, second = (candidates[step["inbox"]["propose/B"]] for step in steps(document, "choose"))
    sent = [fingerprint(source_image(request)) for request in model.requests]
    assert sent == [fingerprint(saved(picture()))] * 2 + [fingerprint(first)] * 2
    assert len(set(candidates.values())) == 4
    assert (project.folder / "poster.refined.png").read_bytes() == second


def test_no_round_claims_an_edit_that_did_not_happen(project, model):
    def unchanged(request):
        data = base64.b64encode(saved(opened(source_image(request)), "JPEG")).decode()
        return answer({"inlineData": {"mimeType": "image/jpeg", "data": data}})

    model.script = [answer({"text": "Here is your image!"}), unchanged]
    done = refine(project, rounds=2)
    assert re.search("Round 1: unchanged .* answered without an image", done.stderr)
    assert re.search("Round 2: unchanged .* returned the picture unchanged", done.stderr)
    assert "No round changed the image" in done.stderr
    assert Path(done.stdout.strip()).read_bytes() == saved(picture())


def test_after_a_round_that_fails_for_good_the_last_good_version_is_delivered(project, model):
    project.agent("editor", f"if grep -q 'graphic designer'; then echo x | tee notes.md > image.png; else {EDIT}; fi")
    done = refine(project, rounds=3, code=1)
    assert "last good version, as it was after round 1" in done.stderr
    assert "Round 2: failed" in done.stderr
    assert near(opened((project.folder / "poster.refined.png").read_bytes()).getpixel((9, 9)), (255, 0, 0))
    assert (project.folder / "poster.refined.png").read_bytes() != saved(picture())
    assert opened(Path(re.search("side by side: (.*)", done.stderr)[1]).read_bytes()).format == "PNG"


def test_resume_after_a_quota_replaces_its_own_file_but_never_the_user_s(project, model):
    result = project.folder / "poster.refined.png"
    model.script = [answer({"text": "No."}), http_error(429, "Quota exceeded: requests per day")]
    assert "quota is used up" in refine(project, rounds=2, code=4).stderr
    assert result.read_bytes() == saved(picture())
    assert project.cli("resume").stdout == f"{result}\n"
    refined = result.read_bytes()
    assert (refined != saved(picture()), len(model.requests)) == (True, 3)
    result.write_bytes(b"touched up")
    assert project.cli("resume").stdout == project.cli("resume").stdout == f"{result.with_stem('poster.refined-2')}\n"
    assert (result.read_bytes(), result.with_stem("poster.refined-2").read_bytes()) == (b"touched up", refined)


def test_a_sideways_cmyk_jpeg_under_a_wrong_and_awkward_name(project, model):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = picture().transpose(Image.Transpose.ROTATE_90).convert("CMYK")
    (project.folder / "mon café $1.PNG").write_bytes(saved(sideways, "JPEG", exif=exif))
    refine(project, image="mon café $1.PNG")
    result = opened((project.folder / "mon café $1.refined.PNG").read_bytes())
    assert (result.format, result.size) == ("PNG", (240, 320))
    assert near(result.getpixel((9, 9)), (255, 0, 0))


def test_a_clear_background_turns_white_and_the_user_is_told(project, model):
    logo = Image.new("RGBA", (200, 200))
    logo.paste("black", (0, 0, 30, 30))
    (project.folder / "logo.webp").write_bytes(saved(logo, "WEBP"))
    assert "solid background" in refine(project, image="logo.webp").stderr
    result = opened((project.folder / "logo.refined.webp").read_bytes())
    assert (near(result.getpixel((9, 9)), (0, 0, 0)), near(result.getpixel((-9, -9)), (255, 255, 255))) == (True, True)


def test_force_replaces_the_output(project, model):
    project.write("out.webp", "old")
    refine(project, "-o", "out.webp", "--force", rounds=0)
    assert fingerprint((project.folder / "out.webp").read_bytes()) == fingerprint(saved(picture()))
    assert opened((project.folder / "out.webp").read_bytes()).format == "WEBP"


@pytest.mark.parametrize(
    ("image", "more", "cause"),
    [
        ("absent.png", [], "There is no file"),
        ("~absent.png", [], "There is no file"),
        ("poster.png", ["-o", "~out.pdf"], "ends in one of"),
        ("text.png", [], "is no PNG"),
        ("poster.png", ["-o", "text.png"], "exists already"),
        ("poster.png", ["-o", "link.png", "--force"], "is the original"),
        ("poster.png", ["-o", "out.pdf"], "ends in one of"),
        ("poster.png", ["-o", "absent/out.png"], "Can't write"),
    ],
)
def test_mistakes_are_refused_before_anything_is_spent(project, model, image, more, cause):
    project.write("text.png", "No image")
    (project.folder / "link.png").symlink_to("poster.png")
    before = {path: path.read_bytes() for path in project.folder.iterdir()}
    assert cause in refine(project, *more, image=image, code=2).stderr
    assert {path: path.read_bytes() for path in project.folder.iterdir()} == before
    assert model.requests == []


def test_without_the_image_key_it_says_how_to_get_one(project, model, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY")
    assert "needs a Gemini API key in GEMINI_API_KEY" in refine(project, code=2).stderr
