"""A view of an artifact in which some matrices have fewer bits, for cards that are short of memory."""

import re
from collections.abc import Mapping, Sequence

from ninfer_cli.artifact.artifact import EMBEDDING, HEAD, Artifact
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.artifact.quant.formats import Q4, Q6, Format
from ninfer_cli.artifact.quant.recoded import recoded

FORMAT_BY_BITS = {4: Q4, 6: Q6}
MTP_EXPERTS = r"mtp/layers/\d+/moe/experts/\d+/(gate|up|down)"


class _Requantised(Artifact):
    def __init__(self, artifact: Artifact, formats: Mapping[str, Format]) -> None:
        """`formats` is by a pattern of parameters' names."""
        super().__init__(artifact.path, artifact.directory, artifact.store)
        self._artifact = artifact
        self._formats = formats

    def parameter(self, name: str, shape: Sequence[int]) -> Parameter:
        parameter = self._artifact.parameter(name, shape)
        for pattern, format in self._formats.items():
            if re.fullmatch(pattern, name) and format.size(shape) < parameter.stored_bytes:
                return recoded(parameter, format, parameter.transform)
        return parameter


def requantised(
    artifact: Artifact,
    embedding_bits: int | None = None,
    head_bits: int | None = None,
    mtp_expert_bits: int | None = None,
) -> Artifact:
    """Matrices that would not shrink stay as they are. The view shares the artifact's files and its directory."""
    wanted = {EMBEDDING: embedding_bits, HEAD: head_bits, MTP_EXPERTS: mtp_expert_bits}
    formats = {pattern: FORMAT_BY_BITS[bits] for pattern, bits in wanted.items() if bits is not None}
    return _Requantised(artifact, formats) if formats else artifact
