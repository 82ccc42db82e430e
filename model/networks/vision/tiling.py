"""Cuts an image into tiles with transformers' processor, and says what stands for it in a prompt.

A tile is what the tower attends over. Its pixels stay bytes until the tower reads them.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.model.errors import unsupported
from triolet.model.networks.vision.architecture import TowerArchitecture

MOST_TOKENS = 4096  # of one image, where its size decides, unless the operator asks for more

Pixels = NDArray[np.uint8]  # [patches, 3 * patch size * patch size]
Spell = Callable[[int], str]  # a token's text


class Tiling(NamedTuple):
    text: str  # that takes the place of the template's placeholder
    grids: tuple[tuple[int, int], ...]  # each tile's rows and columns of patches


@attrs.frozen
class Tiler:
    """For tiles of one size, in any number."""

    arch: TowerArchitecture
    processor: Any

    @property
    def most_patches(self) -> int:
        return self.arch.side**2

    def placeholder(self, spell: Spell) -> str:
        """The token that a chat template writes for an image."""
        return spell(self.arch.image_token)

    def spelling(self, spell: Spell) -> str:
        """All that the family's template writes for one."""
        return self.placeholder(spell)

    def plan(self, width: int, height: int, spell: Spell) -> Tiling:
        """From the size alone. Raises ValueError for one that the model cannot take."""
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        tile, edge = self._tokens(spell, self.most_patches), "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        text = "\n".join([*lines, *[""] * bool(rows), f"{edge}<global-img>{tile}{edge}"])
        return Tiling(text, ((self.arch.side,) * 2,) * (rows * columns + 1))

    def cut(self, image: Any) -> list[Pixels]:
        """Of an RGB image of Pillow's."""
        patch, merge = self.arch.patch_size, self.arch.merge
        squares, size = self.arch.side // merge, self.arch.side * patch
        tiles = np.asarray(self._process(image, do_pad=False), np.uint8)
        tiles = tiles.reshape(-1, *tiles.shape[-3:])[:, :, :size, :size]
        split = tiles.reshape(-1, 3, squares, merge, patch, squares, merge, patch)
        return list(split.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(len(tiles), -1, 3 * patch**2))

    def check(self) -> None:
        if (edge := self.processor.max_image_size["longest_edge"]) // self.arch.patch_size != (
            self.arch.side
        ):
            raise unsupported("max_image_size", edge)

    def _process(self, image: Any, **settings: Any) -> Any:
        done = self.processor(images=[image], do_rescale=False, do_normalize=False, **settings)
        return done["pixel_values"]

    def _tokens(self, spell: Spell, patches: int) -> str:
        return spell(self.arch.image_token) * (patches // self.arch.group)


class OneTile(Tiler):
    """Gemma 3 stretches every image to one square."""

    def placeholder(self, spell: Spell) -> str:
        return spell(self.arch.frame_tokens[0])

    def plan(self, width: int, height: int, spell: Spell) -> Tiling:
        opening, closing = map(spell, self.arch.frame_tokens)
        text = f"\n\n{opening}{self._tokens(spell, self.most_patches)}{closing}\n\n"
        return Tiling(text, ((self.arch.side,) * 2,))

    def check(self) -> None:
        if self.processor.do_pan_and_scan:
            raise unsupported("do_pan_and_scan", True)
        size = self.processor.size
        if {size["height"], size["width"]} != {self.arch.side * self.arch.patch_size}:
            raise unsupported("size", dict(size))


class AnySize(Tiler):
    """Qwen keeps an image's shape, in one tile."""

    @property
    def most_patches(self) -> int:
        """Rounding a narrow image's sides up can pass the processor's bound. At the narrowest,
        200 to 1, its sides together are under 15 times those of a square."""
        size, area = self.processor.size, self.arch.group * self.arch.patch_size**2
        fewest, most = size["shortest_edge"] / area, size["longest_edge"] / area
        return int(max(most, 15 * most**0.5, fewest + 15 * fewest**0.5 + 1)) * self.arch.group

    def spelling(self, spell: Spell) -> str:
        return self.placeholder(spell).join(map(spell, self.arch.frame_tokens))

    def plan(self, width: int, height: int, spell: Spell) -> Tiling:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch, size = self.arch.patch_size, self.processor.size
        bounds = size["shortest_edge"], size["longest_edge"]
        rows, columns = (
            edge // patch for edge in smart_resize(height, width, patch * self.arch.merge, *bounds)
        )
        if rows * columns > self.most_patches:
            raise ValueError("it is too narrow for the size that the processor allows")
        return Tiling(self._tokens(spell, rows * columns), ((rows, columns),))

    def cut(self, image: Any) -> list[Pixels]:
        return [np.asarray(self._process(image, temporal_patch_size=1), np.uint8)]

    def check(self) -> None:
        sizes = self.processor.patch_size, self.processor.merge_size
        if sizes != (self.arch.patch_size, self.arch.merge):
            raise unsupported("patch_size and merge_size", sizes)


_TILERS: dict[str, tuple[type[Tiler], str]] = {
    "idefics3": (Tiler, "Idefics3ImageProcessorPil"),
    "smolvlm": (Tiler, "SmolVLMImageProcessorPil"),
    "gemma3": (OneTile, "Gemma3ImageProcessorPil"),
    "qwen3_vl": (AnySize, "Qwen2VLImageProcessorPil"),
}


def load_tiler(arch: TowerArchitecture, folder: Path, settings: Mapping[str, Any]) -> Tiler:
    """The class is the family's own, so a checkpoint cannot name code to run."""
    import transformers  # here, so that importing the engine does not wait for it

    kind, name = _TILERS[arch.family]
    processor_class = getattr(transformers, name)
    known = {*processor_class.valid_kwargs.__annotations__}
    if unknown := settings.keys() - known:
        raise unsupported("the processor's setting", min(unknown))
    if kind is AnySize:  # transformers would drop the bound that a `size` leaves out
        own = processor_class.from_pretrained(folder).size
        most = min(own["longest_edge"], MOST_TOKENS * arch.group * arch.patch_size**2)
        size = {"shortest_edge": own["shortest_edge"], "longest_edge": most}
        size |= settings.get("size") or {}
        bounds = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        settings = {**bounds, **settings, "size": size}  # a file's own may be in either form
    processor = processor_class.from_pretrained(folder, **settings)
    if not processor.do_resize:
        raise unsupported("do_resize", False)
    (tiler := kind(arch, processor)).check()
    tiler.plan(64, 64, str)  # so that a size of the wrong form fails now, and not every request
    return tiler
