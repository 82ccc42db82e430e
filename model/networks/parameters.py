"""A rank's weights, in the form in which the transformer uses them."""

import attrs
from torch import Tensor

from triolet.kernels.interface import Norm
from triolet.model.networks.adapter_pool import AdapterPool
from triolet.model.networks.layers.attention import SelfAttention
from triolet.model.networks.layers.delta_net import DeltaNet
from triolet.model.networks.layers.embedding import Embedding, LayerEmbeddings, LayerInput
from triolet.model.networks.layers.images import AxialAngles, ImageRows
from triolet.model.networks.layers.latent_attention import LatentAttention
from triolet.model.networks.layers.mlp import MixtureOfExperts, Mlp, MlpBesideExperts
from triolet.model.networks.step import Matrix

Mixer = SelfAttention | LatentAttention | DeltaNet
FeedForward = Mlp | MixtureOfExperts | MlpBesideExperts


@attrs.frozen(kw_only=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    cache_index: int  # among the network's caches; an earlier layer's, if they share KV
    mixer_out_norm: Norm | None
    mlp_norm: Norm
    mlp: FeedForward
    mlp_out_norm: Norm | None
    input: LayerInput | None
    scale: float  # of the residual, at the layer's end


@attrs.frozen(kw_only=True)
class Parameters:
    embedding: Embedding
    layer_embeddings: LayerEmbeddings | None
    positions: Matrix | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    kv_bound: Tensor  # no key or value can be larger, whatever the input
    images: ImageRows | None = None
    axial_angles: AxialAngles | None = None
    adapters: AdapterPool | None = None
