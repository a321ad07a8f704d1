"""Printing an error analysis and a recommendation."""

from collections.abc import Sequence

from assignkit.analysis.commands import Recommendation
from assignkit.cli.output import escape_control_characters, print_table
from assignkit.evaluation.error_analysis import ErrorAnalysis


def print_error_causes(analysis: ErrorAnalysis) -> None:
    """Print the operating point, and the errors and the AP50 cost of each cause."""
    point = analysis.operating_point
    print(
        f"At confidence threshold {point.threshold:.2f} and IoU 0.5: "
        f"precision {point.precision:.3f}, recall {point.recall:.3f}"
    )
    causes = sorted(analysis.causes.items(), key=lambda item: -item[1].ap50_cost)
    print_table(
        ["cause", "misses", "false positives", "AP50 cost"],
        [
            (name.replace("_", " ").replace("nms", "NMS"), x.misses, x.false_positives, x.ap50_cost)
            for name, x in causes
        ],
    )


def print_recommendation(summary: Sequence[str], recommendation: Recommendation) -> None:
    """Print the lines of `summary`, then the recommendation, with its command on the last line."""
    lines = [
        "",
        *summary,
        f"Recommendation: {recommendation.change}",
        recommendation.evidence,
        recommendation.command,
    ]
    print("\n".join(escape_control_characters(line) for line in lines if line is not None))
