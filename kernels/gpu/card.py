"""What the choice of tiles and grids needs to know of a GPU."""

import attrs
import torch


@attrs.frozen
class Card:
    capability: int  # 90 for compute capability 9.0
    processors: int  # streaming multiprocessors

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may have; for other cards, the least of any."""
        return 1024 * {80: 163, 90: 227}.get(self.capability, 99)


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(80, 1)  # the interpreter runs one program at a time
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)
