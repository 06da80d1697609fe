"""Hugging Face data sets: a name pinned to a commit, and the files of one subset and split.

Their files are Parquet, tars or images, which the other sources read in place.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import yaml

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.job import DataSet
from orchestrator.job.bounded import BoundedLoader, TooLarge
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.files import matches
from orchestrator.sources.formats import metadata
from orchestrator.storage import Entry, Location

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_FOR_ALL = re.compile(r"metadata\.|captions?\.json$")
_BROKEN_CARD = "ignored cards with broken text or YAML, so that their splits do not apply"
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval"),
}


def is_name(path: str) -> bool:
    """Whether a path can only mean `owner/name` on the hub."""
    return _NAME.fullmatch(path) is not None and not os.path.lexists(path.partition("/")[0])


def pin(name: str) -> str:
    """The data set's hf:// address at its present commit, so that a run is not changed by a later upload."""
    from huggingface_hub import HfApi, errors

    repository, _, revision = name.partition("@")
    try:
        commit = HfApi().dataset_info(repository, revision=revision or None, timeout=15).sha
    except Exception as error:
        absent = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        hub = "has no such data set (a private one needs HF_TOKEN)" if absent else "could not be asked for that name"
        raise JobError(
            f"data.path does not exist: there is no {os.path.abspath(name)}, and the Hugging Face Hub {hub}. "
            "Correct the path."
        ) from None
    return f"hf://datasets/{repository}@{commit}"


def of_card(root: Location, files: Sequence[Entry], options: DataSet, warnings: ListingWarnings) -> list[Entry] | None:
    """The files that the data set's card assigns to the job's subset and split, if the card assigns any."""
    configs = _configs(root, warnings) if any(entry.path == "README.md" for entry in files) else []
    if not configs:
        if options.subset:
            raise JobError(f"data.subset is set, but {root} has no README.md that lists subsets. Remove the setting.")
        return None
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(configs) == 1]
    subset = options.subset or (defaults or ["default"])[0]
    if subset not in by_name:
        raise JobError(f"{root} has the subsets {', '.join(by_name)}. Choose one with data.subset.")

    config = by_name[subset]
    files = _with_own_metadata(root, files, config, configs, warnings)
    folder = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    if (listed := config.get("data_files")) is None:
        files = [entry for entry in files if entry.path.startswith(folder)]
        return of_split(root, files, options, warnings, names=True, strict=False)
    if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
        listed = {item.get("split"): item.get("path") for item in listed}
    splits = listed if isinstance(listed, dict) else {"train": listed}
    split = options.split or ("train" if len(splits) > 1 else next(iter(splits), "train"))
    if split not in splits:
        raise JobError(f"{root} has the splits {', '.join(map(str, splits))}. Choose one with data.split.")
    patterns = splits[split] if isinstance(splits[split], list) else [splits[split]]
    inside = [any(matches(entry.path, f"{folder}{one}") for one in patterns) for entry in files]
    return _select(files, inside, split, warnings)


def of_split(
    root: Location, files: Sequence[Entry], options: DataSet, warnings: ListingWarnings, names: bool, strict: bool
) -> list[Entry]:
    """The files of the job's split, going by folder names and, if `names`, by file names such as train-00000."""

    def words(entry: Entry) -> set[str]:
        *folders, name = entry.path.lower().split("/")
        return {*folders, *(re.split(r"[-_. \d]+", name) if names else ())}

    split = options.split or "train"
    wanted = set(_SPLITS.get(split.lower(), [split.lower()]))
    inside = [bool(words(entry) & wanted) for entry in files]
    if not any(inside):
        if options.split:
            raise JobError(
                f"data.split is '{split}', but no file or folder in {root} is named so. Correct or remove it."
            )
        return list(files)
    if not (options.split or strict):  # otherwise only what is named as another split is left out
        others = {word for name, group in _SPLITS.items() if name != "train" for word in group}
        inside = [chosen or not words(entry) & others for entry, chosen in zip(files, inside, strict=True)]
    return _select(files, inside, split, warnings)


def _with_own_metadata(
    root: Location,
    files: Sequence[Entry],
    config: dict[str, Any],
    configs: Sequence[dict[str, Any]],
    warnings: ListingWarnings,
) -> Sequence[Entry]:
    """The files, with the subset's `metadata_filenames` marked and without the other subsets'."""

    def names(of: dict[str, Any]) -> set[str]:
        listed = of.get("metadata_filenames") or []
        return set(map(str, listed if isinstance(listed, list) else [listed]))

    own, declared = names(config), set().union(*map(names, configs))
    if not declared:
        return files
    kept: list[Entry] = []
    for entry in files:
        known_as = {entry.path, entry.path.rpartition("/")[2]}
        if known_as & own:
            kept.append(metadata.Declared(*entry))
        elif bool(own) if metadata.is_metadata(entry) else known_as & declared:
            warnings.add("ignored metadata files of other subsets", entry.path)
        else:
            kept.append(entry)
    if own and not any(isinstance(entry, metadata.Declared) for entry in kept):
        raise JobError(
            f"The README.md of {root} takes this subset's captions from {', '.join(sorted(own))}, which is missing. "
            "Add the file, or choose another data.subset."
        )
    return kept


def _select(files: Sequence[Entry], chosen: Sequence[bool], split: str, warnings: ListingWarnings) -> list[Entry]:
    selected = []
    for entry, inside in zip(files, chosen, strict=True):
        is_for_all = "/" not in entry.path and (isinstance(entry, metadata.Declared) or _FOR_ALL.match(entry.path))
        if inside or is_for_all:
            selected.append(entry)
        elif entry.path != "README.md":
            warnings.add(f"ignored files outside the split '{split}'", entry.path)
    return selected


def _configs(root: Location, warnings: ListingWarnings) -> list[dict[str, Any]]:
    try:
        match = re.match(r"\s*---\n(.*?)\n---", text.decode((root / "README.md").read(0, 8 << 20)), re.DOTALL)
        card = BoundedLoader(match[1]).get_single_data() if match else None
    except (ValueError, yaml.YAMLError, TooLarge):
        warnings.add(_BROKEN_CARD, "README.md", serious=True)
        return []
    configs = card.get("configs") if isinstance(card, dict) else None
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []
