"""The marker `slow`: cases that `--skip-slow` deselects, so that `.ci/run` stays within its time limit."""

import re

MAIN_METHODS = "autoassign|simota|tal|maxiou|hungarian"  # one of each family of kernels


def is_slow(item):
    """Return whether `item` is marked slow, unless the marker's regex `keep` matches whole words of its parameters."""
    if (marker := item.get_closest_marker("slow")) is None:
        return False
    keep = marker.kwargs.get("keep")
    return keep is None or not re.search(rf"\b({keep})\b", item.name.partition("[")[2])
