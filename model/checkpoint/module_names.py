"""Which stored tensors make each of a module's, by transformers' own renamings and conversions."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
from torch import Tensor

from triolet.model.errors import LoadError, one_line

_CODES = re.compile(r"\.(qweight|weight_packed)$")


@attrs.define
class Conversion:
    """Stored tensors that are merged, split or rearranged into one or more of the module's."""

    converter: Any
    target: str  # the first
    sources: dict[str, list[str]] = attrs.field(factory=dict)  # by the converter's pattern

    def expert_names(self, count: int) -> list[str] | None:
        """If it only stacks experts' matrices: each layer's name, with `{}` for the index."""
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in self.converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return None
        templates = []
        for pattern in self.converter.source_patterns:
            names = self.sources.get(pattern, [""])
            templates.append(template := ".{}.".join(names[0].rsplit(".0.", 1)))
            if names != [template.format(index) for index in range(count)]:
                return None
        return [template.removesuffix(".weight") for template in templates]

    def run(self, module: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names:
                converter.add_tensor(self.target, name, pattern, partial(read, name))
        try:
            made = converter.convert(self.target, model=module, config=module.config)
        except LoadError:
            raise
        except Exception as error:
            cause = f"the checkpoint's tensors do not make {self.target}: {one_line(error)[:200]}"
            raise LoadError(cause) from error
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


@attrs.frozen
class StoredNames:
    origins: dict[str, str | Conversion]  # by the module's name for a tensor
    renamed: dict[str, str]  # what the module would call each stored tensor, had it one like it


def match_names(module: Any, stored: Iterable[str]) -> StoredNames:
    """A quantized layer's codes count as its `weight`."""
    # Here, since these take a second to import, and our own families need none of them.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    wanted, transforms = module.state_dict(), get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    rename = partial(
        rename_source_key, base_model_prefix=module.base_model_prefix, meta_state_dict=wanted
    )
    names = StoredNames({}, {})
    for actual in sorted(stored, key=dot_natural_key):
        name = _CODES.sub(".weight", actual)
        target, pattern = rename(name, renamings, converters)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        names.renamed[actual] = target
        if target not in wanted:
            continue
        if pattern is None:
            names.origins[target] = name
            continue
        if not isinstance(conversion := names.origins.get(target), Conversion):
            converter = next(each for each in converters[::-1] if pattern in each.source_patterns)
            conversion = names.origins[target] = Conversion(converter, target)
            first, *others = converter.target_patterns
            names.origins.update({target.replace(first, other): conversion for other in others})
        if not re.search(r"\.weight_\w+$", name):  # a pattern may match a layer's scales too
            conversion.sources.setdefault(pattern, []).append(name)
    return names
