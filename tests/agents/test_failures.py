from datetime import UTC, datetime

import pytest

from agentteam.agents.failures import classify, reset_time

pytestmark = pytest.mark.quick

NOW = datetime(2026, 12, 30, 10, 0, tzinfo=UTC)


@pytest.mark.parametrize(
    ("notice", "expected"),
    [
        ("Claude AI usage limit reached|1798700400", "2026-12-31 07:00"),
        ("You've hit your limit · resets 3pm (Europe/Rome)", "2026-12-30 14:01"),
        ("You've hit your weekly limit · resets Jan 2 at 9:30am (UTC)", "2027-01-02 09:31"),
        ("You've hit your usage limit. Try again at 8:25 AM.", "2026-12-31 08:26"),
        ("or try again at Dec 31st, 2026 12:05 PM.", "2026-12-31 12:06"),
        ("Try again in 2 days 3 hours 4 minutes.", "2027-01-01 13:04"),
        ("Your quota will reset after 1h30m0s.", "2026-12-30 11:30"),
        ("Please retry in 60.5s", "2026-12-30 10:01"),
        ("Please retry after 500 milliseconds.", "2026-12-30 10:00"),
        ("or try again at Jan 5th, 2027 11:59 PM.", "2027-01-06 00:00"),
        ("Your credit resets in 1 month.", None),
        ("resets 3pm (Nowhere/Land)", None),
        ("resets Feb 31 at 3pm", None),
        ("Quota exceeded.", None),
        (f"Try again in {'9' * 30}s", None),
    ],
)
def test_reset_times(notice, expected):
    found = reset_time(notice, NOW)
    assert (found and f"{datetime.fromtimestamp(found, UTC):%Y-%m-%d %H:%M}") == expected


@pytest.mark.parametrize(
    ("message", "status", "kind"),
    [
        ("You have exhausted your capacity on this model. Your quota will reset after 4h.", 429, "quota"),
        ("You exceeded your current quota. Quota exceeded for metric: requests, limit: 0", 429, "model"),
        ("You exceeded your current quota. Quota exceeded for metric: requests, limit: 25", 429, "overload"),
        ("The 'gpt-9' model is not supported when using Codex with a ChatGPT account.", 400, "model"),
        ("upstream said: unauthorized", 502, "overload"),
        ("Payment needed", 402, "quota"),
        ("Forbidden", 403, "auth"),
        ("Something new", 422, "refused"),
        ("Something new", None, None),
    ],
)
def test_kinds(message, status, kind):
    cause = classify(message, status)
    assert (cause and cause.kind) == kind
