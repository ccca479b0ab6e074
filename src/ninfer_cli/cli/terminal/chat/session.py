"""A chat's turns, and the changes that its commands make."""

from dataclasses import replace

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.cli.terminal.answer import Report, stream_answer
from ninfer_cli.cli.terminal.chat.transcript import Transcript
from ninfer_cli.cli.terminal.display.plain import PlainDisplay
from ninfer_cli.engine.request.batcher import Batcher
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.media.access import TRUSTED
from ninfer_cli.text.output.reasoning import OutputParser
from ninfer_cli.text.prompt.messages import Message
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError


class Session:
    def __init__(
        self,
        frontend: Frontend,
        runtime: Runtime,
        settings: Settings,
        transcript: Transcript,
        display: PlainDisplay,
        report: Report,
    ) -> None:
        self.frontend, self.runtime, self.settings = frontend, runtime, settings
        self.transcript, self.display, self._report = transcript, display, report
        self.first_settings = settings
        self.draft = ""
        """The text that the next message starts with."""
        self.is_over = False
        self.failure: Exception | None = None
        """What has left the runtime unable to go on."""
        self._earlier: list[Transcript] = []
        self._asked: tuple[Message, ...] = ()
        self._retries = 0
        """How often in a row `_asked` has been asked again. Each time takes another seed."""
        self._batcher = Batcher(runtime)

    def change(self, transcript: Transcript) -> None:
        """Replace the transcript in a way that `undo` takes back."""
        if transcript != self.transcript:
            self._earlier.append(self.transcript)
            self.transcript = transcript

    def undo(self) -> bool:
        if not self._earlier:
            return False
        self.transcript = self._earlier.pop()
        return True

    def answer(self, asked: Transcript, *, again: bool = False) -> bool:
        """Show a reply to `asked`. Only if it has an answer do both become the transcript."""
        if self.failure is not None:
            raise NinferError("the model has failed; /save keeps this chat, and /load resumes it in a new one")
        self._retries = self._retries + 1 if asked.messages == self._asked else int(again)
        self._asked = asked.messages
        try:
            request = self._request(asked)
            generation = Generation(self._batcher, request)
        except (ContextOverflowError, FarTooLongError) as error:
            advice = ", or make room with /undo or /clear" if self.transcript.turns else ""
            raise NinferError(f"{error}{advice}") from None
        self.display.note("")
        try:
            stream_answer(generation, self.display, patient=True)
        except Exception as error:
            if isinstance(error, OSError) or (isinstance(error, NinferError) and not isinstance(error, GpuError)):
                raise
            self.failure = error
            raise NinferError(f"{str(error) or type(error).__name__}; /save keeps this chat") from None
        reply = _as_message(generation, request)
        if reply["content"].strip():
            self.change(replace(asked, messages=(*asked.messages, reply)))
        self._report.after_turn(generation, self.runtime.max_context, self.display)
        return bool(reply["content"].strip())

    def _request(self, asked: Transcript) -> Request:
        """Media of earlier turns is optional, as its file may have gone since."""
        conversation, last = asked.conversation(), f"messages[{len(asked.messages) - 1}]"
        attachments = tuple(replace(one, optional=not one.where.startswith(last)) for one in conversation.attachments)
        conversation = replace(conversation, attachments=attachments, context=self.runtime.max_context)
        request = self.frontend.prepare(conversation, self.settings, TRUSTED)
        return request.with_seed(request.sampling.seed + self._retries)


def _as_message(generation: Generation, request: Request) -> Message:
    """Turn the reply into a message. Raw output is parsed again, so that its control tokens do not return as text."""
    reasoning, answer = generation.reasoning, generation.text
    if request.settings.raw_output:
        spoken = [token_id for token_id in generation.token_ids if token_id not in request.tokenizer.hidden_ids]
        prompt, syntax = request.prompt, request.tokenizer.syntax
        parser = OutputParser(
            syntax, in_reasoning=prompt.in_reasoning, may_open=prompt.may_open, stop=request.settings.stop
        )
        reasoning, answer = parser.feed(request.tokenizer.decode(spoken), last=True)
    return {"role": "assistant", "content": answer, **({"reasoning_content": reasoning} if reasoning else {})}
