"""Methods on tiny objects: `compare` on three paired seeds at 320 px, as a table for docs/tiny-objects.md.

    python benchmarks/tiny.py wider_face OUT [--steps 200] [--entries atss rfla] [--jobs 2]

The two splits of wider_face differ in content and face sizes, so they are pooled and split again, 70 to 40.
"""

import argparse
import os
import random
import re
from pathlib import Path

import numpy as np

import assignkit as ak

SHARED = Path(os.environ.get("ASSIGNKIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
PUBLISHED = "atss:min_positives=0"
STRIDES = (8, 16, 32)
ENTRIES = {
    PUBLISHED: {"method": PUBLISHED},
    "atss": {"method": "atss"},
    "atss:min_positives=4": {"method": "atss:min_positives=4"},
    "atss, stride 4": {"method": "atss", "network.strides": (4, *STRIDES)},
    **{name: {"method": name} for name in ("simota", "autoassign:min_positives=0", "autoassign", "rfla")},
    "nwd": {"method": "nwd", "model": "retinanet", "network.shared_tower": True},
}


def resplit_wider_face(source, directory):
    records = []
    for split in ("train", "val"):
        text = (source / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt").read_text()
        records += [
            (split, record) for record in re.split(r"(?m)^(?=.*\.jpg$)", text.strip() + "\n") if record
        ]
    random.Random(0).shuffle(records)
    (directory / "wider_face_split").mkdir(parents=True, exist_ok=True)
    for split, chosen in {"train": records[:70], "val": records[70:]}.items():
        (directory / "wider_face_split" / f"wider_face_{split}_bbx_gt.txt").write_text(
            "".join(r for _, r in chosen)
        )
        for origin, record in chosen:
            name = record.splitlines()[0]
            link = directory / f"WIDER_{split}" / "images" / name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(source / f"WIDER_{origin}" / "images" / name)
    return directory


def format_estimate(estimate):
    if estimate is None:
        return "-"
    low, high = estimate.interval
    return f"{100 * estimate.mean:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=["wider_face", "aquarium"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--entries", nargs="+", default=list(ENTRIES), choices=list(ENTRIES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    data = SHARED / "data" / args.data
    data = ak.read_dataset(resplit_wider_face(data, args.out / "data") if args.data == "wider_face" else data)
    entries = {
        name: {"network.strides": STRIDES, "optim.backbone_lr": 0.5} | ENTRIES[name] for name in args.entries
    }
    result = ak.compare(
        data, entries, args.out / "compare", seeds=args.seeds, steps=args.steps, size=320, jobs=args.jobs
    )

    audit = ak.audit(
        data, "atss", args.out / "audit", split="val", size=320, network={"strides": STRIDES}, quiet=True
    )
    is_unassigned = np.zeros(len(result.split.labels), bool)
    is_unassigned[~result.split.ignore] = audit.positives["atss"] == 0
    recalls = [result.recall(is_unassigned, iou=iou) for iou in (0.5, 0.2)]
    print(
        f"Unassigned by the published ATSS: {is_unassigned.sum()} of {(~result.split.ignore).sum()} objects.\n"
    )
    print("| Entry | AP | AP50 | AP under 8 px | Unassigned recall, IoU 0.5 | IoU 0.2 | AP gain over atss |")
    print("|---|" + "--:|" * 6)
    for name in args.entries:
        entry_result = result.methods[name]
        estimates = [
            entry_result.overall["ap"],
            entry_result.overall["ap50"],
            entry_result.ap_by_size.get("<8"),
            *(recall[name] for recall in recalls),
        ]
        print(
            "| "
            + " | ".join([name, *map(format_estimate, [*estimates, entry_result.against.get("atss")])])
            + " |"
        )


if __name__ == "__main__":
    main()
