"""Request fields that would change the result, and that this server or one of its routes does not implement."""

import json
from collections.abc import Container
from typing import Any

from ninfer_cli.server.http.errors import ApiError

NEUTRAL: dict[str, tuple[Any, ...]] = {
    # Samplers
    "length_penalty": (1,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "mirostat": (0,),
    "min_keep": (0, 1),
    "use_beam_search": (False,),
    # Constraints
    "grammar_lazy": (False,),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    # Input
    "functions": ([],),
    "function_call": ("none", "auto"),
    "image_data": ([],),
    "documents": ([],),
    "chat_template": (),
    "truncate_prompt_tokens": (),
    "lora": ([],),
    "graft": ("",),
    "moderation": ({},),
    "conversation": ("",),
    "thread": (),
    "compaction": (),
    # Output
    "audio": (),
    "modalities": (["text"], []),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "post_sampling_probs": (False,),
    "background": (False,),
}
"""For each field, the values at which it does nothing, besides null."""

BUDGET_NAMES = "thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens"
_ROUTE_NEUTRAL: dict[str, tuple[Any, ...]] = {
    # The prompt
    "messages": ([],),
    "prompt": ("",),
    "suffix": ("",),
    "input": ("", []),
    "system": ("", []),
    "instructions": ("",),
    "previous_response_id": (),
    "context_management": ({}, []),
    # The chat template
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "enable_thinking": (),
    "preserve_thinking": (),
    "reasoning_effort": (),
    "reasoning": ({},),
    "thinking": (),
    **dict.fromkeys(BUDGET_NAMES, (-1,)),
    "post_thinking": (False,),
    # The reply
    "reasoning_format": ("auto", "deepseek"),
    "text": ({},),
    "output_config": ({},),
    "output_format": (),
    "n": (1,),
    "n_cmpl": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "n_probs": (0,),
    "echo": (False,),
    "prompt_logprobs": (),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
    "include": ([],),
    "return_tokens": (False,),
    "response_fields": ([],),
    "timings_per_token": (False,),
    "return_progress": (False,),
}
"""Only some routes implement these fields. The other routes take them at these values, or as null."""

_INSTEAD = {
    "grammar_lazy": "write the free text into the grammar, or use tools",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "background": "leave it out and wait for the response",
    "conversation": "send the whole history, or use previous_response_id on /v1/responses",
    "thread": "send the whole history",
    "compaction": "send the whole history",
}
_USUAL_SAMPLERS = ["top_k", "top_p", "min_p", "temperature"]
"""The order in llama.cpp's default `samplers`, which its clients send without meaning anything by it."""


def refuse_unsupported(body: dict[str, Any], declared: Container[str]) -> None:
    """`declared` holds the names of the fields that the route implements."""
    for name, neutral in (NEUTRAL | _ROUTE_NEUTRAL).items():
        if name not in declared and body.get(name) is not None and body[name] not in neutral:
            usual = f"leave it out or send {json.dumps(neutral[0])}" if neutral else "leave it out"
            if name in _ROUTE_NEUTRAL:
                usual = f"only other routes take it, so {usual}"
            raise unsupported(name, _INSTEAD.get(name, usual))
    if body.get("best_of") not in (None, 1, body.get("n")):
        raise unsupported("best_of", "ask for n choices with logprobs, and pick one")
    samplers = body.get("samplers")
    order = [name for name in samplers if name in _USUAL_SAMPLERS] if isinstance(samplers, list) else None
    if samplers and order != _USUAL_SAMPLERS:
        raise unsupported("samplers", "their order is fixed, so leave it out")


def unsupported(name: str, way_out: str) -> ApiError:
    return ApiError(400, f"{name}_not_supported", f"{name} is not supported; {way_out}", name)
