"""One classifier of error messages, for CLIs, API agents and the image model. An agent's answer never comes here."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from agentteam.core.model import Failure, FailureKind
from agentteam.core.text import duration, one_line

WAIT_OR_PAY = "Wait until the allowance resets, or add credit."


@dataclass(frozen=True)
class Cause:
    kind: FailureKind
    fix: str = ""  # where the usual advice for its kind wouldn't help


# Errors of the whole account, whatever their status. Neither a retry nor a wait fixes them.
_OF_THE_ACCOUNT: tuple[tuple[str, Cause], ...] = (
    (
        r"limit: 0(?!\.?\d)",  # its "Please retry in 2s" means nothing
        Cause(
            "model",
            "The key's plan has no quota for this model. Turn on billing for it. "
            "A free Gemini key has only the Flash text models, such as gemini/flash.",
        ),
    ),
    (
        r"usage_not_included|Codex with your ChatGPT plan, upgrade",
        Cause("auth", "This ChatGPT plan doesn't include Codex. Upgrade it, or use a key with `auth: key`."),
    ),
    (
        r"requires a newer version of|needs an update\. A newer version",
        Cause("model", "Update that CLI, or name an older model."),
    ),
    (
        r"organization has (been )?disabled|disabled organization|oauth_org_not_allowed|account_deactivated",
        Cause("auth", "The organization's admin or the vendor has shut this account out. Use another key or login."),
    ),
    (
        r"location is not supported|unsupported_country|territory not supported",
        Cause("auth", "The vendor doesn't serve the country that this machine connects from. Use another agent."),
    ),
)
# In order: the first match decides.
_SIGNS: tuple[tuple[FailureKind, str], ...] = (
    ("overload", r"not your usage limit"),
    (
        "quota",
        r"usage limit|hit your .{0,30}(limit|cap)|(hour|weekly|session) limit reached|credit balance|out of (extra "
        r"usage|credits)|insufficient.(quota|credit|balance|funds)|daily (quota|limit)|per.?day|quota will reset"
        r"|exhausted your capacity|^quota exceeded(?!.*per.?min)|credits are depleted|spend(ing)?.(cap|limit)",
    ),
    ("dropped", r"ERR_PROXY_TUNNEL|tunnel|proxy response"),  # a proxy's 403 is not the vendor's
    (
        "auth",
        r"(invalid|incorrect).{0,12}api.key|api.key.(not.valid|invalid|expired|was reported)|not logged in|unauthorized"
        r"|unauthenticated|authentication.(failed|error)|invalid authentication|invalid_grant|(log|sign) in again"
        r"|token.{0,30}(expired|revoked|could not be refreshed)|manual authorization|missing environment variable"
        r"|FAILED_PRECONDITION",
    ),
    (
        "model",
        r"model.{0,80}(not found|not exist|not supported)|model_not_found|issue with the selected model"
        r"|(invalid|unknown) model|not a valid model|requested entity was not found",
    ),
    (
        "refused",
        r"too long|context.?(window|length|overflow)|exceeds the maximum|usage polic|safety|prohibited|was blocked"
        r"|flagged|moderat|content.filter|safeguard",
    ),
    (
        "overload",
        r"rate.limit|too many requests|overloaded|high demand|at capacity|no capacity|has been exhausted"
        r"|exceeded your current quota|internal (server )?error|service unavailable|bad gateway|server had an error",
    ),
    (
        "dropped",
        r"connection (error|refused|failed|dropped|reset|closed|lost)|disconnected|fetch failed|terminated"
        r"|timed out|idle timeout|ECONN|ENOTFOUND|EAI_AGAIN|socket|stream ended|empty response|unable to connect",
    ),
)
_BY_STATUS: dict[int, FailureKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "model",
    408: "dropped",
    409: "overload",
    429: "overload",
    499: "dropped",  # Google's CANCELLED, which its own side also causes
}
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001, "mil": 0.001}


def classify(message: str, status: int | None = None) -> Cause | None:
    """Classify a vendor's error by its message, and then by its HTTP status. Return None if neither is known."""
    message = message[:4000]
    if cause := next((cause for sign, cause in _OF_THE_ACCOUNT if re.search(sign, message, re.IGNORECASE)), None):
        return cause
    by_words = next((kind for kind, sign in _SIGNS if re.search(sign, message, re.IGNORECASE)), None)
    if status and (status == 429 or status >= 500):  # these are transient, whatever the message mentions
        return Cause("quota" if by_words == "quota" else "overload")
    if by_words:
        return Cause(by_words)
    return Cause(_BY_STATUS.get(status, "refused")) if status else None


def never_connected(error: BaseException | None) -> bool:
    """Say whether an HTTP library's error means that nothing was sent. Names are stabler than its classes."""
    return type(error).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError")


def last_words(output: str, lines: int = 3) -> str:
    """Return the last lines that a program printed, without the frames of a Node stack."""
    said = [line.strip() for line in output.splitlines() if line.strip() and not re.match(r"\s+at ", line)]
    return " ".join(said[-lines:])[-300:]


def explain(kind: FailureKind, who: str, message: str, fix: str = "") -> Failure:
    return Failure(
        kind=kind,
        message=f"{who}: {one_line(message, 400).rstrip('.')}. {fix}".strip(),
        resets_at=reset_time(message, datetime.now(UTC)) if kind in ("quota", "overload") else None,
    )


def timed_out(seconds: float) -> Failure:
    return Failure(kind="timeout", message=f"It timed out after {duration(seconds)}, and was ended.")


def fell_silent(seconds: float) -> Failure:
    return Failure(kind="silence", message=f"It timed out after {duration(seconds)} without any output, and was ended.")


def reset_time(message: str, now: datetime) -> float | None:
    """Parse the time in `|1767225600`, `try again in 2h 5m`, `resets 3pm (Europe/Rome)` and the like."""
    if stamp := re.search(r"\|(\d{10})\b", message):
        return float(stamp[1])
    lead = r"(?:resets?|retry|try again)"
    amount = r"(\d+(?:\.\d+)?) ?(?!mo)(ms|mil|[dhms])[a-z]*[ ,]*"  # a month is too vague to wait for
    if wait := re.search(rf"(?:{lead} (?:in|after)|please wait) ((?:{amount})+)", message, re.IGNORECASE):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(amount, wait[1].lower()))
        return now.timestamp() + seconds if seconds < 366 * _UNITS["d"] else None
    day = r"(?:(?P<month>[A-Z][a-z]{2})[a-z]* (?P<day>\d\d?)[a-z]*,? (?:\d{4},? )?(?:at )?)?"
    clock = r"(?P<hour>\d\d?)(?::(?P<minute>\d\d))? ?(?P<half>[ap])m(?: \((?P<zone>[\w/+-]+)\))?"
    named = re.search(rf"{lead} (?:at |on )?{day}{clock}", message, re.IGNORECASE)
    try:
        return _next(named, now) if named else None
    except (ValueError, KeyError, OSError):  # no such date or time zone
        return None


def _next(named: re.Match[str], now: datetime) -> float:
    zone: tzinfo | None = ZoneInfo(named["zone"]) if named["zone"] else now.tzinfo
    hour = int(named["hour"]) % 12 + (12 if named["half"].lower() == "p" else 0)
    then = now.astimezone(zone).replace(hour=hour, minute=int(named["minute"] or 0), second=0, microsecond=0)
    minute = timedelta(minutes=1)  # the notice drops the seconds
    if not named["month"]:
        then += minute
        return (then if then > now else then + timedelta(days=1)).timestamp()
    then = then.replace(month=datetime.strptime(named["month"], "%b").month, day=int(named["day"])) + minute
    return (then if then > now - timedelta(days=1) else then.replace(year=then.year + 1)).timestamp()
