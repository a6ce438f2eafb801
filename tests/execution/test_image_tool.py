import asyncio
import base64
import json
import socket
import threading

import pytest
from PIL import ImageChops, ImageDraw

from agentteam.agents.base import NotReady
from agentteam.agents.image_model import ready
from agentteam.agents.settings import ImageTool
from agentteam.execution.image_tool import ImageService
from agentteam.rehearsal import script
from tests.support import vendor_proxy
from tests.support.pictures import answer, http_error, image_model, inline, near, opened, picture, saved

pytestmark = pytest.mark.quick

KEY = "made-up-image-key"
ENVIRON = {"GEMINI_API_KEY": KEY}


@pytest.fixture
def model():
    with image_model() as server:
        yield server


def serving(model, /, **settings):
    return ImageService(ImageTool(base_url=model.url, **settings), ENVIRON)


def body(data=None, suffix=".png", instruction="Make it better"):
    image = None if data is None else base64.b64encode(data).decode()
    return json.dumps({"instruction": instruction, "image": image, "suffix": suffix}).encode()


def call(service, *args, **more):
    reply = json.loads(asyncio.run(service(body(*args, **more))))
    return opened(base64.b64decode(reply["image"])) if "image" in reply else reply["error"]


def test_an_edit_sends_the_picture_and_comes_back_in_the_format_of_its_name(model):
    service = serving(model)
    assert service.cost_usd == 0
    result = call(service, saved(picture()))
    assert (result.format, result.size) == ("PNG", (240, 320))
    [request] = model.requests
    assert (request["path"], request["key"]) == ("/v1beta/models/gemini-3-pro-image:generateContent", KEY)
    assert request["generationConfig"]["imageConfig"] == {"aspectRatio": "3:4", "imageSize": "1K"}
    assert opened(script.source_image(request)).tobytes() == picture().tobytes()
    assert (service.calls, service.edits, service.last_error, service.failure) == (1, 1, None, None)


def test_without_a_source_it_draws(model):
    assert call(serving(model), suffix=".webp").format == "WEBP"
    assert model.requests[0]["contents"][0]["parts"] == [{"text": "Make it better"}]


def test_it_trusts_the_company_proxy_that_the_clis_trust(tmp_path, monkeypatch):
    with vendor_proxy.serve(tmp_path, hosts=["generativelanguage.googleapis.com"]) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.environ["HTTPS_PROXY"])
        assert "CERTIFICATE_VERIFY_FAILED" in call(ImageService(ImageTool(), ENVIRON))
        trusting = ENVIRON | {"NODE_EXTRA_CA_CERTS": proxy.environ["NODE_EXTRA_CA_CERTS"]}
        assert call(ImageService(ImageTool(), trusting)).format == "PNG"


def test_stray_variables_send_the_key_nowhere_else(model, monkeypatch):
    with image_model() as other:
        for name in ("GOOGLE_GEMINI_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("GOOGLE_API_KEY", "another-key")
        monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
        call(serving(model))
    assert ([each["key"] for each in model.requests], other.requests) == ([KEY], [])


@pytest.mark.parametrize(
    ("name", "details", "dollars"),
    [
        ("gemini-3-pro-image", 1120, (600 * 2 + 1120 * 120 + 280 * 12) / 1e6),
        ("gemini-3-pro-image", None, (600 * 2 + 1200 * 120 + 200 * 12) / 1e6),
        ("some-new-model", 1120, None),
        ("gemini-2.5-pro", 1120, None),
    ],
)
def test_image_tokens_are_priced_as_such_or_not_at_all(model, name, details, dollars):
    usage = {"promptTokenCount": 600, "candidatesTokenCount": 1200, "thoughtsTokenCount": 200}
    if details:
        usage["candidatesTokensDetails"] = [{"modality": "IMAGE", "tokenCount": details}]
    model.script = [answer(inline(saved(picture(), "JPEG")), usage=usage)]
    service = serving(model, model=name)
    call(service)
    assert service.cost_usd == pytest.approx(dollars)


def test_a_draft_among_the_thoughts_is_not_the_answer(model):
    draft = inline(saved(picture((50, 50)))) | {"thought": True}
    model.script = [answer(inline(saved(picture())), draft), answer(draft)]
    assert call(serving(model)).size == (240, 320)
    assert "without an image" in call(serving(model))


def test_calls_are_capped_even_when_made_at_once(model):
    service = serving(model, max_calls=2)

    async def five():
        return await asyncio.gather(*(service(body(saved(picture()))) for _ in range(5)))

    errors = [json.loads(reply).get("error") for reply in asyncio.run(five())]
    assert errors.count("This step has used up its 2 calls.") == 3
    assert len(model.requests) == service.calls == service.edits == 2


def echo(request):
    return answer(inline(saved(opened(script.source_image(request)).resize((768, 1024)), "JPEG", quality=75)))


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (answer({"text": "I can't do that."}), 'without an image. It said: "I can\'t do that."'),
        (answer(finish="IMAGE_SAFETY"), "withheld the image (IMAGE_SAFETY)"),
        ({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, "blocked the request (PROHIBITED"),
        ({}, "without an image"),
        (answer(inline(b"no image")), "can't be read"),
        (echo, "returned the picture unchanged"),
        (http_error(429, "Slow down", details=[{"retryDelay": "17s"}]), "Wait 17 seconds"),
        (http_error(503, "Overloaded"), "unavailable (HTTP 503: Overloaded)"),
        (http_error(400, "Unable to process input"), "refused the request"),
        (None, "no usable answer"),
    ],
    ids=range(10),
)
def test_no_new_picture_is_an_error_for_the_agent_and_no_edit(model, reply, words):
    model.script = [reply]
    service = serving(model)
    assert words in call(service, saved(picture()))
    assert words in service.last_error
    assert (service.edits, service.failure, len(model.requests)) == (0, None, 1)


def test_a_text_reply_is_paid_for_and_a_rate_limit_is_not(model):
    model.script = [answer({"text": "No."}), http_error(429, "Slow down")]
    service = serving(model)
    call(service)
    call(service)
    assert service.cost_usd == pytest.approx((1000 * 2 + 100 * 12) / 1e6)


def test_an_outage_is_trouble_until_the_model_answers_again(model):
    model.script = [http_error(503, "Overloaded"), answer({"text": "No."})]
    service = serving(model)
    call(service)
    assert service.outage.kind == "overload"
    call(service)
    assert service.outage is None


def test_one_corrected_digit_is_an_edit(model):
    model.script = [answer(inline(saved(picture(text="Total: 33"), "JPEG", quality=90)))]
    assert call(serving(model), saved(picture(text="Total: 38"))).size == (240, 320)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (http_error(400, f"API key not valid: {KEY}"), "auth"),
        (http_error(403, "Denied"), "auth"),
        (http_error(404, "Not found"), "model"),
        (http_error(429, "Quota exceeded", details=[{"quotaId": "GenerateRequestsPerDayPerProject"}]), "quota"),
        (http_error(429, "Quota exceeded for metric: free_tier_requests, limit: 0"), "model"),
    ],
)
def test_a_refused_key_model_or_quota_is_a_failure_and_ends_the_calls(model, reply, kind):
    model.script = [reply]
    service = serving(model)
    assert call(service) == call(service) == service.failure.message
    assert (service.failure.kind, len(model.requests), service.cost_usd) == (kind, 1, 0)
    assert KEY not in service.failure.message


def test_a_call_that_is_cut_short_is_reckoned_as_one_picture(model):
    arrived, release = threading.Event(), threading.Event()
    model.script = [lambda _: (arrived.set(), release.wait(20), None)[-1]]
    service = serving(model)

    async def cut_short():
        task = asyncio.create_task(service(body()))
        await asyncio.to_thread(arrived.wait, 20)
        task.cancel()

    asyncio.run(cut_short())
    release.set()
    assert (service.calls, service.cost_usd) == (1, pytest.approx((1000 * 2 + 1120 * 120) / 1e6))


def test_a_call_that_never_connected_costs_nothing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        service = ImageService(ImageTool(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}"), ENVIRON)
        assert "no usable answer" in call(service)
    assert service.cost_usd == 0


@pytest.mark.parametrize(
    "request_body",
    [b"", b"[]", b'{"instruction": 1}', body(instruction=" "), body(suffix=".txt"), body(b"no image")],
)
def test_a_bad_request_spends_nothing(model, request_body):
    service = serving(model)
    assert json.loads(asyncio.run(service(request_body)))["error"]
    assert (service.calls, model.requests) == (0, [])


@pytest.mark.parametrize("size", [(200, 900), (700, 100), (340, 300), (320, 180)])
def test_any_shape_comes_back_whole_and_in_its_own_size(model, size):
    def redraw(request):
        across, down = map(int, request["generationConfig"]["imageConfig"]["aspectRatio"].split(":"))
        drawn = opened(script.source_image(request)).resize((across * 60, down * 60))
        ImageDraw.Draw(drawn).circle((across * 30, down * 30), 10, "green")
        return answer(inline(saved(drawn, "JPEG", quality=95)))

    model.script = [redraw]
    result = call(serving(model), saved(picture(size)))
    assert result.size == size
    assert near(result.getpixel((12, 12)), (255, 0, 0))
    assert near(result.getpixel((-12, -12)), (0, 0, 255))


@pytest.mark.parametrize("drawn", [(506, 900), (400, 400)], ids=["on the margin", "in another shape"])
def test_an_answer_that_does_not_fit_is_neither_cropped_nor_stretched(model, drawn):
    model.script = [answer(inline(saved(picture(drawn))))]
    result = call(serving(model), saved(picture((300, 900))))
    assert result.size == (300, 900)
    red, green, _ = result.split()
    left, top, right, bottom = ImageChops.subtract(red, green).point(lambda value: value > 128).getbbox()
    assert abs((right - left) - (bottom - top)) <= 2


def test_it_is_ready_only_with_a_key():
    assert "MY_KEY" in ready(ImageTool(key_env="MY_KEY"), {"MY_KEY": KEY}).pays
    with pytest.raises(NotReady, match="GEMINI_API_KEY"):
        ready(ImageTool(), {"GEMINI_API_KEY": " "})
