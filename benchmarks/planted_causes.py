"""Plant one cause of errors in a drawn dataset, train, inspect, and follow the recommended command.

python -m benchmarks.planted_causes OUT [--causes thin nested] [--seeds 3] [--method fcos]
"""

import argparse
import shlex
from contextlib import suppress
from pathlib import Path

import assignkit as ak
from assignkit.cli import main
from tests.analysis.planted import EXPECTED_FINDINGS, SETTINGS, draw_planted_dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--causes", nargs="+", choices=EXPECTED_FINDINGS, default=list(EXPECTED_FINDINGS))
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--method", default=SETTINGS["method"])
parser.add_argument("--no-compare", action="store_true", help="Do not run the recommended command.")
args = parser.parse_args()

for cause in args.causes:
    for seed in range(args.seeds):
        directory = args.out / f"{cause}-{args.method}-{seed}"
        if not directory.exists():
            data = draw_planted_dataset(directory / "data", cause, seed)
            ak.train(data, directory / "run", quiet=True, **SETTINGS | {"seed": seed, "method": args.method})
        result = ak.inspect(directory / "run", None, directory, quiet=True)
        findings = ", ".join(f"{finding.cause} {finding.errors}" for finding in result.findings)
        print(f"{cause}, seed {seed}: {findings}. {result.recommendation.change}", flush=True)
        if seed == 0 and result.findings[0].is_assignment and not args.no_compare:
            print(result.recommendation.command, flush=True)
            with suppress(SystemExit):
                main([*shlex.split(result.recommendation.command)[1:], "--out", str(directory / "compare")])
