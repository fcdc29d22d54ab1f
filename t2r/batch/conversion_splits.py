"""Determines the splits of a converted dataset, so that they contain every episode."""

from collections.abc import Hashable
from typing import NamedTuple

from t2r.episodes import EpisodeReader, Selection
from t2r.episodes.subset import SubsetReader

_DEFAULT_SPLIT = "train"
_REMAINDER_SPLIT = "unassigned"


class SplitPlan(NamedTuple):
    """The output splits of a conversion.

    Attributes:
        selections: The episodes of each output split.
        overlapping_splits: The splits that share episodes with the others, such as robomimic's
            '20_percent'. The other splits together contain each episode exactly once.
        omissions: The reason for each stored split that is not converted.
    """

    selections: dict[str, Selection]
    overlapping_splits: list[str]
    omissions: dict[str, str]


def plan_splits(reader: EpisodeReader, split: str | None) -> SplitPlan:
    """Returns the plan for one stored `split`, or for all episodes if it is None."""
    if split or not reader.splits:
        other_splits = [name for name in reader.splits if name != split]
        omissions = {f"split {name}": f"--split selects '{split}'." for name in other_splits}
        return SplitPlan({split or _DEFAULT_SPLIT: Selection(reader, split)}, [], omissions)
    plan = SplitPlan({}, [], {})
    remaining_ids = _list_content_ids(reader, None)
    if reader.validation_split:  # The option `episodes` does not restrict this split.
        remaining_ids |= _list_content_ids(reader, reader.validation_split)
    preferred_splits = filter(None, [reader.training_split, reader.validation_split])
    for name in dict.fromkeys([*preferred_splits, *reader.splits]):
        if not (ids := _list_content_ids(reader, name)):
            plan.omissions[f"split {name}"] = "The split has no episodes."
            continue
        plan.selections[name] = Selection(reader, name)
        if ids <= remaining_ids:
            remaining_ids -= ids
        else:
            plan.overlapping_splits.append(name)
    if remaining_ids or not plan.selections:
        assigned_locations = {
            episode.location
            for name in plan.selections.keys() - plan.overlapping_splits
            for episode in reader.episodes(name)
        }
        name = _REMAINDER_SPLIT
        while name in map(str.casefold, reader.splits):
            name += "_"
        plan.selections[name] = Selection(reader, excluded_locations=assigned_locations)
    return plan


def _list_content_ids(reader: EpisodeReader, split: str | None) -> set[Hashable]:
    """Returns an id for each sequential file of `split`, or else for each of its episodes."""
    files = reader.list_files(split)
    if files and not isinstance(reader, SubsetReader):  # A subset may read part of a file.
        return {file._replace(file_index=0) for file in files}
    return {episode.location for episode in reader.episodes(split) if episode.length}
