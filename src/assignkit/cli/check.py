"""`assignkit check`."""

from typing import Annotated

from typer import Option

from assignkit.cli.options import AsJson, Data


def run_command(
    data: Data,
    seed: Annotated[
        int, Option(min=0, help="Seeds the random validation split, if the dataset has none.")
    ] = 0,
    oriented: Annotated[
        bool, Option("--oriented", help="Read oriented boxes, not their upright hulls.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Read every label and image, and count what was clipped or dropped."""
    from assignkit.cli.output import print_json, print_table
    from assignkit.data.check import check

    report = check(data, seed=seed, oriented=oriented)
    if as_json:
        return print_json(report)
    masks = f", {report.masks} with a mask" if report.masks else ""
    kind = "oriented " if report.oriented else ""
    print(f"{report.path}: {report.format}, {report.images} images, {report.objects} {kind}objects{masks}")
    print_table(
        ["split", "images", "objects", "ignored", "empty images", "max per image"],
        [
            (name, s.images, s.objects, s.ignored, s.empty_images, s.most_objects)
            for name, s in report.splits.items()
        ],
    )
    print_table(
        ["class", *report.splits],
        [(name, *(split.per_class[name] for split in report.splits.values())) for name in report.classes],
    )
    print(*report.notes, "Every label and image could be read.", sep="\n")
