"""Lets cases that are written in float32 on the host run on any device, in any type."""

import attrs
import torch

from triolet.kernels import interface

TOLERANCES = {torch.float32: 0, torch.float16: 1e-2, torch.bfloat16: 8e-2}
ALWAYS_FLOAT32 = ("route", "sample", "soft_cap")
FLOAT32_ARGUMENTS = {"convolve": (2, 4), "delta_rule": (5,)}


class OnDevice:
    def __init__(self, kernels):
        self.dtype, self.tolerance = kernels.dtype, TOLERANCES[kernels.dtype]
        self.pack, self.pack_experts, self.new_cache = (
            kernels.pack,
            kernels.pack_experts,
            kernels.new_cache,
        )
        self._kernels = kernels

    def __getattr__(self, operation):
        def run(*given, **named):
            copies = {}

            def there(value, dtype=None):
                if attrs.has(type(value)) and type(value).__module__ == interface.__name__:
                    fields = attrs.asdict(value, recurse=False)
                    return type(value)(**{name: there(field) for name, field in fields.items()})
                if not isinstance(value, torch.Tensor):
                    return value
                if value._base is not None and not value.is_contiguous():  # some columns
                    whole = there(value._base, dtype)
                    return whole.as_strided(value.shape, value.stride(), value.storage_offset())
                if id(value) not in copies:
                    kind = dtype if dtype and value.is_floating_point() else value.dtype
                    copy = value.to(self._kernels.device, kind, copy=True)
                    copies[id(value)] = value, copy, copy.clone()
                return copies[id(value)][1]

            dtype = None if operation in ALWAYS_FLOAT32 else self._kernels.dtype
            kept = FLOAT32_ARGUMENTS.get(operation, ())
            moved = (there(x, None if at in kept else dtype) for at, x in enumerate(given))
            getattr(self._kernels, operation)(*moved, **named)
            for value, copy, before in copies.values():
                if not torch.equal(copy, before):
                    value.copy_(copy)

        return run
