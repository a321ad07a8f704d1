"""The inputs that some models require of a dataset besides boxes: masks and proposals."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from assignkit.data import Dataset
from assignkit.data.dataset import ProposalTable
from assignkit.data.proposals import load_proposals
from assignkit.data.readers import ensure_box_kind, load_masks
from assignkit.errors import InputError
from assignkit.runs.fingerprint import has_saved_counts
from assignkit.runs.run import Run


def prepare_for_training(run: Run, dataset: Dataset, console: Console) -> Dataset:
    """Return `prepare_dataset` for the train and val splits. Raise InputError if required masks are missing."""
    dataset = prepare_dataset(run, dataset, ("train", "val"), run.config.proposals, console)
    for name in ("train", "val") if run.model.learns_masks else ():
        if not dataset.split(name).objects.has_mask.any():
            raise InputError(
                f"{run.config.model} learns masks, but the {name} split of {dataset.path} has none. It needs "
                "COCO's `segmentation` or YOLO's polygon rows. For boxes alone, choose another --model."
            )
    return dataset


def prepare_dataset(
    run: Run,
    dataset: Dataset,
    splits: Sequence[str],
    proposals: Sequence[str | Path] | None,
    console: Console,
) -> Dataset:
    """Return `dataset` with the kind of boxes, masks and proposals that `run.model` requires, and no others.

    Args:
        splits: The names of the splits to check.
        proposals: COCO results files. None: the files that the run was trained with.
        console: Receives the counts of objects without a mask and of images without proposals.
    """
    dataset = ensure_box_kind(dataset, oriented=run.model.is_oriented)
    if run.model.learns_masks:
        dataset = load_masks(dataset)
        for name in splits:
            split = dataset.split(name)
            lacks_mask = ~split.objects.has_mask & ~split.ignore
            if lacks_mask.any() and split.objects.has_mask.any():
                console.print(
                    f"Objects of the {name} split without a mask, which count as boxes only: {lacks_mask.sum()} "
                    f"(first: {split.get_path(split.objects.image_indices[lacks_mask.argmax()])})."
                )
    else:
        dataset = dataset.map_splits(lambda split: split.replace_masks(None, None))
    if files := get_proposal_files(run, proposals):
        # The ids in the run's own files are those of the dataset that it was trained on.
        is_training_dataset = any(
            has_saved_counts(dataset, run.metadata, name) for name in run.metadata.counts
        )
        dataset = load_proposals(dataset, files, by_id=proposals is not None or is_training_dataset)
        for name in splits:
            if (split_proposals := dataset.split(name).proposals) is not None:
                check_proposal_coverage(split_proposals, files, f"images of the {name} split", console)
    return dataset


def get_proposal_files(run: Run, requested_files: Sequence[str | Path] | None) -> Sequence[str | Path]:
    """Return `requested_files`, or the run's files if that is None, after checking that the model uses them."""
    files = (
        run.config.proposals
        if requested_files is None
        else [requested_files]
        if isinstance(requested_files, str | Path)
        else requested_files
    )
    if run.model.needs_proposals and not files:
        raise InputError(f"{run.config.model} needs --proposals: a COCO results file of candidate boxes.")
    if files and not run.model.needs_proposals:
        raise InputError(f"{run.config.model} generates its own boxes and takes no --proposals.")
    return files


def check_proposal_coverage(
    split_proposals: ProposalTable, files: Sequence[str | Path], description: str, console: Console
) -> None:
    """Raise InputError if no image has proposals. Otherwise print the number of images without proposals, if any."""
    if not split_proposals.counts.any():
        raise InputError(
            f"{', '.join(map(str, files))}: no proposals for any of the {description}. Give them with --proposals; "
            "predict and eval --save write such files."
        )
    if uncovered_count := (split_proposals.counts == 0).sum():
        console.print(
            f"{uncovered_count} of the {len(split_proposals.counts)} {description} have no proposals."
        )
