import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from tests.golden.smollm2 import PASSAGE, REPOSITORY, converted
from tests.support.backends import REFERENCE


@pytest.mark.download
def test_smollm2_at_bf16_gives_the_logits_of_its_checkpoint(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ids = transformers.AutoTokenizer.from_pretrained(REPOSITORY).encode(PASSAGE)
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
        expected = model(torch.tensor([ids])).logits[0].numpy()
    with (
        Artifact.open(converted("bf16", tmp_path)) as artifact,
        REFERENCE.runtime(artifact, prefill_chunk=100) as runtime,
    ):
        logits = runtime.logits(ids)
    print(f"{len(ids)} tokens: largest error {np.abs(logits - expected).max():.1e}")
    REFERENCE.assert_logits(logits, expected)
