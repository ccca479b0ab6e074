"""The tiny model's text files, with more added tokens."""

import json

from ninfer_cli.artifact.synthetic.text import SPARE_ROWS
from tests.support.tiny_model import CONFIG, TOOL_TAGS, VOCABULARY, resources

QWEN_INFILL = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
CODER_CONFIG = CONFIG | {"vocab_size": VOCABULARY + 128}


def files_with(spellings=QWEN_INFILL, **config):
    """As in Qwen's files, the tokens are not marked special."""
    config = json.loads(resources()["tokenizer_config.json"]) | config
    for token_id, spelling in enumerate(spellings, VOCABULARY - SPARE_ROWS + len(TOOL_TAGS)):
        config["added_tokens_decoder"][str(token_id)] = {"content": spelling, "special": False, "normalized": False}
    return resources() | {"tokenizer_config.json": json.dumps(config).encode()}
