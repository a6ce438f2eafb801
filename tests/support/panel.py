"""Scripted models behind one loopback endpoint, configured as the agent `m`."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.chat_server import says, serve

REFUSAL = says("", finish="content_filter")  # a failure that isn't retried


@dataclass
class Call:
    model: str
    prompt: str
    system: str
    fields: dict
    number: int  # among this model's calls for the same fields, from 1

    def answers(self, phase):
        """The short answers in the inbox, by label."""
        return dict(re.findall(rf'### inbox/{phase}/(\w+)/result.json\n```\n{{\n  "answer": "(.*?)"', self.prompt))

    def reply(self, answer="42", **fields):
        usual = {name: f"Reasons for {answer}." if "." in name else "" for name in self.fields}
        return usual | {"answer": answer, "confidence": 0.9} | fields

    def ballot(self, credits):
        votes = {label: credits(answer) for label, answer in self.answers("propose").items()}
        return {"votes": {label: {"credits": n, "comment": f"{self.model} gives {n}."} for label, n in votes.items()}}


def agreeable(call):
    return call.ballot(lambda answer: 10) if "votes" in call.fields else call.reply()


@contextmanager
def panel(project, script=agreeable, **keys):
    """Yields the calls made so far."""
    calls = []

    def respond(body):
        *system, user = (message["content"] for message in body["messages"])
        prompt = user if isinstance(user, str) else "".join(part.get("text", "<picture>") for part in user)
        fields = body["response_format"]["json_schema"]["schema"]["properties"]
        number = 1 + sum((call.model, list(call.fields)) == (body["model"], list(fields)) for call in calls)
        calls.append(call := Call(body["model"], prompt, "".join(system), fields, number))
        return script(call)

    with serve(respond) as server:
        project.agent("m", kind="api", base_url=server.url, **keys)
        yield calls
