"""Has a family read tensors as a file has them, where undoing the converter would unpack them.

transformers' own modules cannot be told this, so such a file runs only natively.
"""

from attrs import evolve

from triolet.model.checkpoint.gguf.header import Header
from triolet.model.networks.architecture import Architecture, TensorNames
from triolet.model.networks.encoders.architecture import EncoderArchitecture
from triolet.model.networks.families.common import with_names


def untransposed(arch: Architecture, header: Header) -> Architecture:
    return evolve(arch, transposed=False)


def gate_apart_from_up(arch: Architecture, header: Header) -> Architecture:
    arch = with_names(arch, expert_gate_up=TensorNames().expert_gate_up)
    return evolve(arch, experts=arch.experts and evolve(arch.experts, interleaved=False))


def with_stored_token_types(arch: EncoderArchitecture, header: Header) -> EncoderArchitecture:
    """DistilBERT has none."""
    if "token_types.weight" in header.tensors:
        return arch
    return evolve(arch, names=evolve(arch.names, token_types=None))
