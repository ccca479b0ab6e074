"""lm-evaluation-harness gets the same log-likelihoods from the server as from transformers."""

import json
from contextlib import closing

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.resolve import resolve
from ninfer_cli.ops.reference import ReferenceBackend
from tests.server.support.served import Served

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "The capital of France", "Köln am Rhein"]),
    ("What is 2 + 2?", ["4", "22", "I do not know."]),
    ("Which animal barks?", ["The dog.", "The cat.", "\N{FISH}"]),
    ("What does water turn into when it freezes?", ["Ice", "Steam", "Nothing at all"]),
]


def test_a_multiple_choice_task(tmp_path):
    harness = pytest.importorskip("lm_eval")
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"question": question, "choices": own}) for question, own in QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def responses(model, **arguments):
        results = harness.simple_evaluate(model, arguments, tasks=[dict(task)], batch_size=4, device="cpu")
        return [each for sample in results["samples"]["questions"] for each in sample["filtered_resps"]]

    expected = responses("hf", pretrained=MODEL, dtype="float32")
    with (
        Artifact.open(resolve(f"{MODEL}:bf16")) as artifact,
        closing(Served(256, artifact=artifact, make_backend=ReferenceBackend)) as served,
    ):
        actual = responses("local-completions", tokenizer=MODEL, base_url=f"{served.url}/v1/completions")
    (logs, greedy), (expected_logs, expected_greedy) = zip(*actual, strict=True), zip(*expected, strict=True)
    print("the largest difference:", max(abs(ours - theirs) for ours, theirs in zip(logs, expected_logs, strict=True)))
    assert len(logs) == 12
    assert logs == pytest.approx(expected_logs, abs=1e-3)
    assert greedy == expected_greedy
    assert set(greedy) == {False, True}
