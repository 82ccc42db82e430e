"""A vision tower's shape: all that the one tower needs to know of a family."""

from typing import TYPE_CHECKING, Literal

import attrs

if TYPE_CHECKING:
    from triolet.kernels.interface import Activation


@attrs.frozen(kw_only=True)
class TowerNames:
    """What a family calls its tensors. The defaults are SigLIP's."""

    roots: tuple[str, ...]  # the first under which the table of positions is found
    patches: str = "embeddings.patch_embedding"
    positions: str = "embeddings.position_embedding"
    final_norm: str = "post_layernorm"
    layer: str = "encoder.layers.{}"
    # The rest are inside a layer.
    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"


@attrs.frozen(kw_only=True)
class TowerArchitecture:
    """Read from config.json. It holds no weights.

    A square of `merge` by `merge` patches becomes one token. Patches are ordered square by square.
    """

    family: Literal["idefics3", "smolvlm", "gemma3", "qwen3_vl"]
    names: TowerNames
    width: int
    inner_size: int
    heads: int
    layers: int
    activation: "Activation"
    norm_eps: float
    patch_size: int  # in pixels
    side: int  # of the table of positions, in patches
    merge: int
    image_token: int
    frame_tokens: tuple[int, ...] = ()  # those that open and close an image
    # Gemma 3: the language model attends in both directions inside an image.
    is_bidirectional: bool = False
    # Qwen: a tile has any size, to which the table is stretched, and angles for each axis.
    rotary_theta: float | None = None
    frames: int | None = None  # of a video's patch, which an image fills with copies
    taps: tuple[int, ...] = ()  # layers whose results are added in the model's first layers too
    rotary_sections: tuple[int, ...] = ()  # the language model's angles for time, height and width

    @property
    def group(self) -> int:
        return self.merge**2

    @property
    def layer_parameters(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_size)
