"""Says which of a folder's model configs Triolet accepts, and what the rest need.

python -m tests.measure.configs FOLDER

A model is a subfolder with a config.json, or NAME_config.json and any NAME_hf_quant_config.json.
"""

import collections
import logging
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.options import ModelOptions

CONFIG, MODELOPT = "config.json", "hf_quant_config.json"


def models_in(folder):
    """Each model's name, and its files by the names that they have in a checkpoint."""
    for path in sorted(folder.glob(f"*/{CONFIG}")):
        yield path.parent.name, {file.name: file for file in path.parent.glob("*config.json")}
    for path in sorted(folder.glob(f"*_{CONFIG}")):
        if not path.name.endswith(MODELOPT):
            name = path.name.removesuffix(f"_{CONFIG}")
            files = {file: folder / f"{name}_{file}" for file in (CONFIG, MODELOPT)}
            yield name, {file: path for file, path in files.items() if path.exists()}


def verdict(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            shutil.copy(path, Path(folder, name))
        try:
            found = find_checkpoint(folder, ModelOptions(load_format="dummy")).architecture
        except LoadError as error:
            return "refused", str(error).replace(f"{folder}/", "")
    if isinstance(found, Architecture):
        return "native", found.config.model_type
    notes = [found.class_name, found.native_refusal]
    if found.context_reason:
        notes.append(f"the context is {found.max_positions}, since {found.context_reason}")
    return "transformers", "; ".join(filter(None, notes))


def main(folder):
    counts, needs = collections.Counter(), collections.Counter()
    for name, files in models_in(Path(folder)):
        kind, detail = verdict(files)
        print(f"{name:56} {kind:12} {detail}")
        counts[kind] += 1
        needs[detail] += kind == "refused"
    if not counts:
        sys.exit(f"{folder} holds no configs")
    print(
        f"\n{counts.total() - counts['refused']} of {counts.total()} are accepted: "
        f"{counts['native']} natively, and {counts['transformers']} through transformers."
    )
    for cause, count in (+needs).most_common():
        print(f"{count:3} {cause}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
