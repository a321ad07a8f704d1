"""Time and peak memory of an audit of five methods on WIDER FACE's training annotations.

python benchmarks/audit.py wider_face_train_bbx_gt.txt
"""

import resource
import sys
from tempfile import TemporaryDirectory
from time import monotonic

started = monotonic()

import assignkit as ak  # noqa: E402

file, methods = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "fcos,atss,maxiou,simota,autoassign"
with TemporaryDirectory() as directory:
    result = ak.audit(file, methods, directory, image_size=(768, 1024), size=640, quiet=True)
    report_bytes = result.page.stat().st_size
for name, counts in result.methods.items():
    print(f"{name}: {counts.unassigned} of {counts.objects} objects unassigned")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(
    f"{monotonic() - started:.1f} s with imports, {peak:.0f} MB at the peak, a report of {report_bytes / 1e6:.2f} MB"
)
