"""Runs llama.cpp's programs, from the folder `LLAMA_CPP_BIN`, and its converter, from `LLAMA_CPP_SOURCE`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_TELL_PRE_TOKENIZER = """
import runpy, sys
folder, name = sys.argv.pop(1), sys.argv.pop(1)
sys.path.insert(0, folder)
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: name
if name == "any":
    from conversion.gemma import Gemma4Model
    Gemma4Model.set_vocab = TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
runpy.run_path(folder + "/convert_hf_to_gguf.py", run_name="__main__")
"""
"""The converter knows tokenizers by a hash, and has none for our made-up one. "any" passes it for a family's own."""


def folder_in(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def program(name, *arguments):
    return run(folder_in("LLAMA_CPP_BIN") / f"llama-{name}", *arguments)


def convert(source, path, *flags, pre_tokenizer="qwen35"):
    converter = sys.executable, "-c", _TELL_PRE_TOKENIZER, folder_in("LLAMA_CPP_SOURCE"), pre_tokenizer
    run(*converter, source, "--outfile", path, *flags)
