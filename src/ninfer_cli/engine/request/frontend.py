"""Turns conversations into requests. It needs no weights, so mistakes show before any are loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.vision import VISION
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import check_value
from ninfer_cli.engine.options import MAX_CONTEXT, RuntimeOptions
from ninfer_cli.engine.request.settings import MAX_BIAS, SEED_BITS, Settings
from ninfer_cli.media.access import DATA_ONLY, Access
from ninfer_cli.model.families import family_of
from ninfer_cli.model.presets import GENERAL_PRESETS, Presets
from ninfer_cli.model.vision import read_vision_config
from ninfer_cli.ops.batch import MAX_BIASES, Sampling
from ninfer_cli.ops.readout import Readout
from ninfer_cli.text.forms import form_of
from ninfer_cli.text.grammar.compiler import GrammarCompiler
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.matcher import GrammarMatcher
from ninfer_cli.text.grammar.normalise import answer_schema
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.prompt.breakpoints import raw_breakpoints
from ninfer_cli.text.prompt.history import open_reasoning
from ninfer_cli.text.prompt.listings import listings
from ninfer_cli.text.prompt.messages import Conversation, from_prompt
from ninfer_cli.text.prompt.template import ChatTemplate, Prompt, read_template, template_hint, tool_template
from ninfer_cli.text.tokens.length_check import check_ids, check_length
from ninfer_cli.text.tokens.segments import SegmentCache
from ninfer_cli.text.tokens.tokenizer import Resources, Tokenizer
from ninfer_cli.text.tools.calls import Calling, Tool, tools_by_name

if TYPE_CHECKING:
    from ninfer_cli.media.reader import MediaReader


@dataclass(frozen=True)
class Request:
    """All that one generation needs besides a runtime."""

    prompt: Prompt
    settings: Settings
    sampling: Sampling
    tokenizer: Tokenizer
    calling: Calling = field(default_factory=Calling)
    matcher: GrammarMatcher | None = None
    """A matcher at the start of its grammar. Each reply takes a fresh copy."""
    listings: Sequence[list[int]] = ()
    """Numbered lines of tool results without their numbers, for n-gram drafts."""
    answer_sampling: Sampling | None = None
    """If set, it takes the place of `sampling` once reasoning has ended."""
    readout: Readout | None = None
    all_logprobs: bool = False
    """Whether tokens without text, such as the stop token, have logprobs too."""

    def check_fits(self, context: int) -> None:
        check_length(len(self.prompt.token_ids), context, spare=1)

    def with_seed(self, seed: int) -> Self:
        """The same request with another seed, which may be any integer."""
        shift = seed - self.sampling.seed

        def shifted(sampling: Sampling) -> Sampling:
            return replace(sampling, seed=(sampling.seed + shift) % 2**SEED_BITS)

        answer = self.answer_sampling and shifted(self.answer_sampling)
        return replace(self, sampling=shifted(self.sampling), answer_sampling=answer)


class Frontend:
    """A model's tokenizer, with its chat template or the one in the file `chat_template`. Any thread may call it."""

    def __init__(
        self,
        resources: Resources,
        chat_template: Path | None = None,
        ngram: bool = False,
        presets: Presets = GENERAL_PRESETS,
        syntax: Syntax = DEFAULT_SYNTAX,
    ) -> None:
        """`ngram` says that the runtime has a use for `Request.listings`. `presets` and `syntax` are the family's."""
        self._ngram = ngram
        self._resources = resources
        self._program = None if chat_template is None else read_template(chat_template)
        self.template_source = template_hint(resources) if self._program is None else self._program.source
        for_tools = tool_template(resources, self.template_source) if self._program is None else ""
        self.tokenizer = Tokenizer(resources, syntax, self.template_source + for_tools)
        self._presets = presets.under(self.tokenizer.generation_config)
        self._grammars = GrammarCompiler(self.tokenizer)
        self._raw_segments = SegmentCache(self.tokenizer)
        self._media: MediaReader | None = None
        self._only_embeds = False

    @classmethod
    def of(cls, artifact: Artifact, chat_template: Path | None, options: RuntimeOptions) -> Self:
        """The frontend of an artifact, for a runtime with these options."""
        family, ngram = family_of(artifact), options.speculation is not None
        frontend = cls(artifact.resource, chat_template, ngram, family.presets, family.syntax)
        frontend._only_embeds = artifact.pooling is not None
        if options.vision is not None:
            frontend._media = _media_reader(artifact, frontend.tokenizer, options.vision.max_merged)
        return frontend

    @cached_property
    def template(self) -> ChatTemplate:
        """The template is compiled on first use, since a model without one can still give logits."""
        if self._program is None:
            return ChatTemplate.of_model(self._resources, self.tokenizer)
        return ChatTemplate(self._program, self.tokenizer)

    def warm_up(self) -> None:
        """Do now what would slow the first request, and the first with a grammar."""
        self._grammars.warm_up()
        with suppress(NinferError):  # Raw prompts need no template.
            self.template.render(from_prompt("Hello"))

    def prepare(self, conversation: Conversation, settings: Settings, access: Access = DATA_ONLY) -> Request:
        """`access` says where the conversation's images and video may come from."""
        self._check_settings(settings)
        if conversation.attachments and self._media is None:
            first = conversation.attachments[0]
            raise NinferError(f"the {first.kind} in {first.where} needs --vision (vision=True in Python)")
        continues = settings.continue_final and conversation.ends_in_assistant_text
        last = conversation.messages[-1]
        answer_begun = continues and last["content"].strip() and open_reasoning(last, self.tokenizer.syntax) is None
        if settings.constrains_answer and answer_begun:
            what = "a JSON schema" if settings.grammar is None else settings.grammar.name
            raise GrammarError(f"{what} cannot be enforced on an answer that is already begun; leave one out")
        offered = tools_by_name([*conversation.unlisted_tools, *conversation.tools])
        offered |= {name: Tool(schema, strict=True) for name, schema in settings.tool_schemas.items()}
        if settings.tool_choice == "none" and self._call_token is None:  # Nothing else would keep it from calling.
            conversation = replace(conversation, tools=[])
        template = self.template.for_tools(conversation.tools)
        constraints = Constraints(
            schema=settings.json_schema,
            tools=_callable(offered, settings),
            must_call=settings.tool_choice == "required" or settings.tool_name is not None,
            one_call=settings.tool_name is not None or not settings.parallel_tool_calls,
            xml=bool(offered) and template.teaches_xml_calls,
            needs_marker=bool(offered) and self._needs_marker(settings),
            grammar=settings.grammar,
        )
        if settings.grammar is not None and constraints.tools:
            raise GrammarError(f"{settings.grammar.name} allows no tool calls; leave the tools out, or choose none")
        prompt = template.render(
            conversation,
            thinking=settings.thinks,
            effort=settings.reasoning_effort,
            continue_final=continues,
            extra=settings.template_variables,
            open_thinking=constraints.active,  # A grammar must know where the output starts.
            may_call=bool(constraints.tools),
            salt=settings.cache_salt,
        )
        reasons = prompt.in_reasoning or (settings.thinks and not continues and template.model_opens_reasoning)
        preset = self._presets.thinking if reasons else self._presets.answering
        # Calls, JSON and grammars repeat their syntax and copy text exactly, which a penalty would punish.
        preset_penalties = not offered and not settings.constrains_answer
        sampling = settings.sampling(preset, preset_penalties=preset_penalties)
        if offered and settings.tool_choice == "none":
            sampling = self._without_calls(sampling)
        sampling = self._without_suppressed(sampling, settings)
        answer_sampling = None
        if (after := settings.after_thinking(sampling)) is not None:
            answer_sampling = replace(after.sampling(preset, preset_penalties=preset_penalties), biases=sampling.biases)
        constraints = replace(constraints, in_reasoning=prompt.in_reasoning)
        matcher = self._grammars.compile(constraints) if constraints.active else None
        calling = Calling(
            constraints.tools,
            parallel=settings.parallel_tool_calls,
            constrained=constraints.active,
            enforced=constraints.enforced,
            forbidden=settings.forbidden_tools,
            or_json=constraints.schema is not None,
            needs_marker=constraints.needs_marker,
            framed=bool(self.tokenizer.syntax.answer_open),
        )
        texts = listings(conversation.messages) if self._ngram else []
        listed = [self._raw_segments.encode(text, settings.cache_salt) for text in texts]
        if prompt.attachments and self._media is not None:
            fits = partial(check_length, context=conversation.context or MAX_CONTEXT, spare=0)
            prompt = self._media.fill(prompt, access, fits, settings.cache_salt)
        return Request(prompt, settings, sampling, self.tokenizer, calling, matcher, listed, answer_sampling)

    def prepare_raw(self, prompt: Sequence[str | int], settings: Settings) -> Request:
        """Texts and token ids, with no template. A leading text gets any BOS token. All of the output is answer."""
        self._check_settings(settings)
        texts, token_ids = [], []
        for is_text, parts in groupby(prompt, lambda part: isinstance(part, str)):
            if is_text:
                for text in map(str, parts):
                    check_value(text, "the prompt")
                    texts.append(text)
                    token_ids += self._raw_segments.encode(text, settings.cache_salt)
            else:
                given = list(map(int, parts))
                check_ids("the token id", given, self.tokenizer.tokenizer_size)
                texts.append(self.tokenizer.decode(given))
                token_ids += given
        start = self.tokenizer.start_id
        if start is not None and token_ids and isinstance(prompt[0], str) and token_ids[0] != start:
            token_ids.insert(0, start)
        raw = Prompt("".join(texts), token_ids, in_reasoning=False, breakpoints=raw_breakpoints(token_ids))
        constraints = Constraints(settings.json_schema, grammar=settings.grammar)
        matcher = self._grammars.compile(constraints) if constraints.active else None
        sampling = self._without_suppressed(
            settings.sampling(self._presets.answering, preset_penalties=False), settings
        )
        return Request(raw, settings, sampling, self.tokenizer, matcher=matcher)

    def _needs_marker(self, settings: Settings) -> bool:
        if settings.json_schema is None or settings.tool_choice == "required" or settings.tool_name is not None:
            return False
        return form_of(self.tokenizer.syntax).needs_marker(answer_schema(settings.json_schema))

    @cached_property
    def _call_token(self) -> int | None:
        """The token that opens a call, or None if that takes several."""
        opening = self.tokenizer.encode(self.tokenizer.syntax.call_open)
        return opening[0] if len(opening) == 1 else None

    def _without_calls(self, sampling: Sampling) -> Sampling:
        """Bias the model against opening a call. The tools stay in the prompt, which keeps its cached prefix."""
        if (opening := self._call_token) is None or len(sampling.biases) == MAX_BIASES:
            return sampling
        return replace(sampling, biases=tuple(({opening: -float(MAX_BIAS)} | dict(sampling.biases)).items()))

    def _without_suppressed(self, sampling: Sampling, settings: Settings) -> Sampling:
        """Ban the model's suppressed tokens, as many as fit beside the request's own biases."""
        biases = dict(sampling.biases)
        held_off = len({*settings.stop_token_ids, *self.tokenizer.stop_ids}) if settings.min_tokens else 0
        for token_id in self.tokenizer.suppressed_ids:
            if token_id in biases or len(biases) + held_off < MAX_BIASES:
                biases[token_id] = -float(MAX_BIAS)
        return replace(sampling, biases=tuple(biases.items()))

    def _check_settings(self, settings: Settings) -> None:
        if self._only_embeds:
            raise NinferError("this is an embedding model, which writes no text; serve it, and use /v1/embeddings")
        check_ids("the stop token id", settings.stop_token_ids, self.tokenizer.tokenizer_size)
        check_ids("the biased token id", settings.logit_bias, self.tokenizer.tokenizer_size)
        biased = {*settings.logit_bias, *settings.stop_token_ids, *self.tokenizer.stop_ids}
        if settings.min_tokens and len(biased) >= MAX_BIASES:
            raise NinferError(f"with min_tokens, biased and stop tokens must together be fewer than {MAX_BIASES:,}")


def _media_reader(artifact: Artifact, tokenizer: Tokenizer, max_tokens: int) -> "MediaReader":
    from ninfer_cli.media.preprocessor import PatchGeometry
    from ninfer_cli.media.reader import MediaReader

    tower = read_vision_config(artifact)
    geometry = PatchGeometry(tower.patch_size, tower.frames, tower.merge)
    return MediaReader(partial(artifact.resource, component=VISION), tokenizer, geometry, max_tokens)


def _callable(offered: dict[str, Tool], settings: Settings) -> dict[str, Tool]:
    if settings.tool_name is not None:
        if settings.tool_name not in offered:
            raise GrammarError(f"the chosen tool {settings.tool_name[:64]!r} is not among the tools; declare it")
        return {settings.tool_name: offered[settings.tool_name]}
    if settings.tool_choice == "required" and not offered:
        raise GrammarError("a tool call is required, but there are no tools; declare one")
    calls = settings.tool_choice == "required" or (settings.parse_tools and settings.tool_choice == "auto")
    return offered if calls else {}
