"""The image model behind `edit-image`: Nano Banana, through the Gemini API or Vertex AI."""

from __future__ import annotations

import asyncio
import importlib
import json
import re
import ssl
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from agentteam.agents import failures, gemini
from agentteam.agents.accounts import Account, refuse
from agentteam.agents.base import Environ, NotReady, Readiness
from agentteam.agents.credentials import Helper, HelperFailed, Key, Login
from agentteam.agents.prices import PriceList
from agentteam.agents.providers import Provider, secrets_in
from agentteam.agents.settings import AgentSettings, ImageTool
from agentteam.core import paths
from agentteam.core.model import Failure, Tokens
from agentteam.core.paths import is_loopback
from agentteam.core.text import one_line
from agentteam.inputs import mask

if TYPE_CHECKING:
    import httpx2
    from google.genai import errors, types

RATIOS = ((1, 1), (2, 3), (3, 2), (3, 4), (4, 3), (4, 5), (5, 4), (9, 16), (16, 9), (21, 9))
LONGEST_SIDE = 4096
INLINE_BYTES = 7_000_000
_TIMEOUT_SECONDS = 240
_MOST_TOKENS = Tokens(input=32_768, output=32_768)
_USUAL_IMAGE_TOKENS, _MOST_IMAGE_TOKENS = 1120, 10_000  # for one picture, and for several of the largest size


@dataclass(frozen=True)
class SourceImage:
    """The picture to edit, as PNG or JPEG, in one of the `RATIOS`."""

    data: bytes
    ratio: tuple[int, int]
    longest_side: int


@dataclass(frozen=True)
class ImageResult:
    """One call's outcome: an image or a failure, and what it cost either way."""

    image: bytes | None = None
    failure: Failure | None = None
    cost_usd: float | None = 0.0


def key(settings: ImageTool, environ: Environ) -> str:
    """The exported key, so that it can be masked in whatever is stored."""
    return environ.get(settings.key_env or "GEMINI_API_KEY", "").strip()


def ready(settings: ImageTool, environ: Environ) -> Readiness:
    """Raises NotReady. Spends nothing."""
    finder = _finder(settings, environ)
    guarantee = "its credentials stay outside the sandbox, and a budget is checked before each request"
    return Readiness(settings.model, finder.describe(finder.find(settings.model)), guarantee=guarantee)


class _Accounts(gemini.GeminiAccounts):
    """Finds the account that Gemini CLI would use with a key or on Vertex AI. A login doesn't cover images."""

    def no_credential(self, wants_key: bool) -> str:
        return (
            f"The image tool needs a Gemini API key in {self.key_variable}; a CLI's login doesn't cover it. "
            "Get one at https://aistudio.google.com/apikey, or try the workflow with --rehearse."
        )

    def find(self, default_model: str) -> Account:
        account = super().find(default_model)
        if isinstance(account.credential, Key) and not re.fullmatch(r"[!-~]*", account.credential.value):
            refuse(self.no_credential(True))
        return account


def _finder(settings: ImageTool, environ: Environ) -> _Accounts:
    as_agent = AgentSettings(kind="gemini", auth="key", **settings.model_dump(exclude={"max_calls"}))
    return _Accounts("The image tool, which follows Gemini CLI,", "gemini", as_agent, environ)


def worst_usd(settings: ImageTool, prices: PriceList) -> float | None:
    return prices.cost(settings.model, _MOST_TOKENS, provider="google", output_image_tokens=_MOST_IMAGE_TOKENS)


def likely_usd(settings: ImageTool, prices: PriceList) -> float | None:
    """Estimate the cost of a call whose answer was lost."""
    return _drawing_cost(Tokens(input=1000, output=_USUAL_IMAGE_TOKENS), _USUAL_IMAGE_TOKENS, settings.model, prices)


async def draw(
    settings: ImageTool,
    environ: Environ,
    prices: PriceList,
    instruction: str,
    source: SourceImage | None,
    trust: ssl.SSLContext | bool = True,
) -> ImageResult:
    """Edit `source`, or without one draw afresh. The request is sent once, to a server that `trust` accepts."""
    await asyncio.to_thread(importlib.import_module, "google.genai")  # slow enough to stall other steps
    import httpx2
    from google import genai
    from google.genai import errors, types

    try:
        account = await asyncio.to_thread(_finder(settings, environ).find, settings.model)
    except NotReady as error:
        return ImageResult(failure=error.failure)
    provider, credential = account.provider, account.credential
    assert not isinstance(credential, Login)
    sent_secrets: list[str] = []

    async def authorise(request: httpx2.Request) -> None:
        """The SDK has only a placeholder key, and the provider says where the request goes and how it is paid for."""
        target = provider.locate("POST", request.url.raw_path.decode())
        assert target
        request.url = httpx2.URL(target.url)
        own = await asyncio.to_thread(provider.authorise, credential, target.url, b"")
        sent_secrets.extend(secrets_in(own))
        del request.headers["x-goog-api-key"]
        request.headers.update(own | {"host": request.url.netloc.decode()})

    parts = [types.Part(text=instruction)]
    if source:
        kind = "image/png" if source.data.startswith(b"\x89PNG") else "image/jpeg"
        parts.append(types.Part.from_bytes(data=source.data, mime_type=kind))
    try:
        # A client of our own: with aiohttp installed the SDK would use that, and a proxy even for loopback.
        async with (
            httpx2.AsyncClient(
                verify=trust,
                trust_env=not is_loopback(urlsplit(provider.root).hostname),
                event_hooks={"request": [authorise]},
            ) as http,
            genai.Client(
                api_key="placeholder", vertexai=provider.is_cloud, http_options=_options(provider, http)
            ).aio as api,
        ):
            response = await api.models.generate_content(
                model=settings.model,
                contents=types.Content(role="user", parts=parts),
                config=_generation_config(settings.model, source),
            )
    except errors.APIError as error:
        failure = _failure(error, settings, provider, credential)
        message = mask(failure.message.encode(errors="replace"), sent_secrets).decode()
        return ImageResult(failure=failure.model_copy(update={"message": message}))
    except HelperFailed as error:
        return ImageResult(failure=failures.explain(error.kind, "The image tool", error.problem, error.fix))
    except Exception as error:  # the HTTP library's, or the SDK's own at a reply that it can't read
        message = f"The image model gave no usable answer ({type(error).__name__}: {one_line(str(error))}). Try again."
        cost = 0.0 if failures.never_connected(error) else None
        return ImageResult(failure=Failure(kind="dropped", message=message), cost_usd=cost)
    return await asyncio.to_thread(_read, response, settings.model, prices)


def _options(provider: Provider, http: httpx2.AsyncClient) -> types.HttpOptions:
    """Set every option, so that none is taken from the SDK's environment variables."""
    from google.genai import types

    return types.HttpOptions(
        base_url="https://provider.invalid",  # `authorise` puts the real address in its place
        api_version="v1beta1" if provider.is_cloud else "v1beta",
        timeout=_TIMEOUT_SECONDS * 1000,
        httpx_async_client=http,
        retry_options=types.HttpRetryOptions(attempts=1),
    )


def _generation_config(model: str, source: SourceImage | None) -> types.GenerateContentConfig:
    from google.genai import types

    shape = None
    if source:
        size = "1K" if source.longest_side <= 1280 else "2K" if source.longest_side <= 2800 else "4K"
        shape = types.ImageConfig(
            aspect_ratio="{}:{}".format(*source.ratio),
            image_size=None if model.startswith("gemini-2") else size,  # these know one size only
        )
    return types.GenerateContentConfig(
        response_modalities=["TEXT", "IMAGE"],
        image_config=shape,
        automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
    )


def _read(response: types.GenerateContentResponse, model: str, prices: PriceList) -> ImageResult:
    final = [part for part in response.parts or () if not part.thought]  # thoughts can hold draft images
    pictures = [part.inline_data.data for part in final if part.inline_data and part.inline_data.data]
    cost = _cost(response.usage_metadata, model, prices, drew=bool(pictures))
    if pictures:
        return ImageResult(image=pictures[-1], cost_usd=cost)
    blocked = response.prompt_feedback and response.prompt_feedback.block_reason
    ending = response.candidates[0].finish_reason if response.candidates else None
    if blocked:
        cause = f"blocked the request ({blocked.value})"
    elif ending and ending.value != "STOP":
        cause = f"withheld the image ({ending.value})"
    else:
        cause = "answered without an image"
    words = one_line(" ".join(part.text for part in final if part.text), 600)
    said = f' It said: "{words}"' if words else ""
    message = f"The image model {cause}.{said} Another wording may help."
    return ImageResult(failure=Failure(kind="refused", message=message), cost_usd=cost)


def _cost(
    usage: types.GenerateContentResponseUsageMetadata | None, model: str, prices: PriceList, drew: bool
) -> float | None:
    if usage is None:
        return None
    written = usage.candidates_token_count or 0
    drawn = sum(each.token_count or 0 for each in usage.candidates_tokens_details or () if each.modality == "IMAGE")
    if drew and not drawn:
        if not written:
            return None
        drawn = written  # Image tokens cost ten times as much as text, so take them all for the dearer kind.
    tokens = Tokens(input=usage.prompt_token_count or 0, output=max(written, drawn) + (usage.thoughts_token_count or 0))
    return _drawing_cost(tokens, drawn, model, prices)


def _drawing_cost(tokens: Tokens, drawn: int, model: str, prices: PriceList) -> float | None:
    cost = prices.cost(model, tokens, provider="google", output_image_tokens=drawn)
    # A name that only matches a text model's entry would have its picture priced as words.
    as_words = drawn and not prices.own(model) and cost == prices.cost(model, tokens, provider="google")
    return None if as_words else cost


def _failure(error: errors.APIError, settings: ImageTool, provider: Provider, credential: Key | Helper) -> Failure:
    details = json.dumps(error.details, default=str)
    said = f"HTTP {error.code}: {one_line(str(error.message or error.status), 400)}"
    cause = failures.classify(f"{error.message} {details}", error.code) or failures.Cause("refused")
    if provider.is_cloud:
        cause, _ = provider.explain(error.code, {}, details.encode())
    match cause.kind:
        case "auth":
            problem = "The image model's key was refused"
            new_key = f"Put a working Gemini API key, with billing on, in {credential.source}."
            fix = credential.fix if provider.is_cloud else new_key
        case "model":
            problem = f"The image model '{settings.model}' can't be used"
            fix = f"Name another under image_tool.model in {paths.config_file()}."
        case "quota":
            problem = "The image model's quota is used up"
            fix = f"Wait for it to reset, or add billing to the {credential.description}."
        case "refused":
            problem, fix = "The image model refused the request", ""
        case _:
            delay = re.search(r'"retryDelay": "(\d+)', details)
            problem = f"The image model is {'rate-limited' if error.code == 429 else 'unavailable'}"
            fix = f"Wait {delay[1] if delay else 30} seconds, then try again."
    return Failure(kind=cause.kind, message=f"{problem} ({said}). {cause.fix or fix}".strip())
