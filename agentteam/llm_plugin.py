"""Each saved team as a model of the `llm` tool. `llm` imports this at every start, so it imports little."""

import mimetypes
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llm
from pydantic import Field

from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from agentteam.runs.ask import Answer, Question

_ROLES = ("user", "assistant", "system")


class TeamOptions(llm.Options):
    budget: float | None = Field(None, ge=0, allow_inf_nan=False, description="Pause at this many US dollars.")
    max_calls: int | None = Field(None, ge=0, description="Pause after this many calls.")
    yes: bool = Field(False, description="Allow more than 25 paid calls.")
    rehearse: bool = Field(False, description="Use a mock server for the models.")
    sandbox: str = Field("auto", description="The sandbox's back end.")


@llm.hookimpl
def register_models(register: Callable[[llm.Model], None]) -> None:
    from agentteam.runs import teams

    for name in teams.names():
        register(TeamModel(name))


class TeamModel(llm.Model):
    Options = TeamOptions  # type: ignore[assignment]
    attachment_types = frozenset({"image/png", "image/jpeg", "image/webp", "image/gif", "application/pdf"})

    def __init__(self, name: str) -> None:
        self.model_id = name

    def __str__(self) -> str:
        return f"agentteam: {self.model_id}"

    def execute(
        self, prompt: llm.Prompt, stream: bool, response: llm.Response, conversation: llm.Conversation | None
    ) -> Iterator[str]:
        from agentteam.core.text import printable
        from agentteam.runs.api import block_on
        from agentteam.views.answer import dissent

        try:
            with tempfile.TemporaryDirectory(prefix="agentteam-") as scratch:
                question = _question(self.model_id, prompt, conversation, Path(scratch))
                answer = block_on(_ask(question, TeamOptions.model_validate(dict(prompt.options))))
        except UsageError as error:
            raise llm.ModelError(printable(str(error))) from None
        if answer.error:
            raise llm.ModelError(printable(answer.error))
        response.response_json = answer.document(question.prompt)
        response.set_usage(input=answer.record.tokens.input, output=answer.record.tokens.output)
        if answer.trial.status != "done" or any(step.status != "ok" for step in answer.rounds[-1].responses):
            # `llm` has no other place for a warning
            print(printable("\n".join(dissent(answer))), file=sys.stderr)
        yield printable(answer.text or "")


def _question(name: str, prompt: llm.Prompt, conversation: llm.Conversation | None, scratch: Path) -> "Question":
    from agentteam.runs import teams
    from agentteam.runs.ask import Question, exchange

    turns = list(_turns(prompt, conversation))
    asked, answered, told = ([text for who, text, _ in turns if who == role] for role in _ROLES)
    files = []
    for number, attachment in enumerate((each for *_, attached in turns for each in attached), 1):
        suffix = mimetypes.guess_extension(attachment.resolve_type() or "") or ""
        files.append(scratch / f"attachment-{number}{suffix}")
        files[-1].write_bytes(attachment.content_bytes() or b"")
    team = teams.load(name)
    system = "\n\n".join(filter(None, [team.system, prompt.system or "".join(told)])) or None
    history = "".join(map(exchange, asked[:-1], answered))
    return Question(asked[-1] if asked else "", team.but(system=system), files, history)


def _turns(prompt: Any, conversation: Any) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the role, text and attachments of each turn of the conversation, including this prompt."""
    if hasattr(prompt, "messages"):
        for message in prompt.messages:
            text = "".join(getattr(part, "text", "") for part in message.parts)
            yield message.role, text, [part.attachment for part in message.parts if hasattr(part, "attachment")]
        return
    for earlier in conversation.responses if conversation else ():  # older versions of llm
        yield "user", earlier.prompt.prompt, earlier.attachments
        yield "assistant", earlier.text(), []
    yield "user", prompt.prompt, prompt.attachments


async def _ask(question: "Question", options: TeamOptions) -> "Answer":
    from agentteam.runs import startup
    from agentteam.runs.ask import Answer
    from agentteam.runs.plan import FREE_CALLS

    with question.request() as request:
        async with startup.new(request.with_flags(**options.model_dump(exclude={"yes"}))) as handle:
            if handle.plan.needs_consent and not options.yes:
                raise UsageError(f"This team may make more than {FREE_CALLS} paid calls. Add: -o yes 1")
            await handle.start()
            await handle.wait()
            return Answer(handle.reader)
