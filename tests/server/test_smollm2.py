"""The real SmolLM2-1.7B-Instruct behind `ninfer serve`, on the CPU. It takes minutes.

`NINFER_TEST_SMOLLM2_1_7B` may name the model, converted as `bf16`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import ninfer_cli

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NINFER = sys.executable, "-m", "ninfer_cli"
SOURCE = Path(ninfer_cli.__file__).parent.parent
SYSTEM = "You are a helpful assistant. Once a tool has given its result, tell it to the user in a sentence."
"""Without this, the model answers a result by calling the tool again."""
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_temperature", "description": "Gives the temperature in a city.", "parameters": PARAMETERS}


@pytest.fixture
def client(tmp_path):
    if not (model := os.environ.get("NINFER_TEST_SMOLLM2_1_7B")):
        model = tmp_path / "smollm2.ninfer"
        subprocess.run([*NINFER, "convert", REPOSITORY, model, "--recipe", "bf16"], check=True, cwd=SOURCE)
    flags = "--port=0", "--backend=cpu", "--max-context=512", "--max-concurrency=1", "--host-cache-mib=0"
    with subprocess.Popen([*NINFER, "serve", model, *flags], stderr=subprocess.PIPE, text=True, cwd=SOURCE) as server:
        try:
            log = ""
            while "serving" not in log:
                log += server.stderr.readline() or pytest.fail(f"the server has ended:\n{log}")
            url = re.findall(r"http://[\d.:]+\d", log)[0]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=1800, max_retries=0) as client:
                yield client
        finally:
            server.kill()


@pytest.mark.download
def test_smollm2_completes_a_tool_loop(client):
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "What is the temperature in Oslo?"}]
    request = {"model": "smollm2", "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    [first] = client.chat.completions.create(messages=history, max_tokens=48, **request).choices
    print(first)
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_temperature")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    history += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"city": "Oslo", "celsius": 17}'}]
    [second] = client.chat.completions.create(messages=history, max_tokens=32, **request).choices
    print(second)
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert "17" in second.message.content
