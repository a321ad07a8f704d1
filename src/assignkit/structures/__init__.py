"""The inputs and results of every method. Each is validated once, by its constructor.

Shape letters: B images, N priors, G objects in the batch, P pairs, K candidates, C classes, L levels,
A anchors per cell. Boxes are (x1, y1, x2, y2) in pixels, and a width is x2 - x1.
"""

from assignkit.structures.assignment import Assignment, Negatives, Pairs
from assignkit.structures.method_spec import Anchors, Head, Method, Transform
from assignkit.structures.objects import ObjectCapacity, Objects
from assignkit.structures.predictions import Predictions
from assignkit.structures.priors import Grid, Proposals
from assignkit.structures.scene import Scene

__all__ = [
    "Anchors",
    "Assignment",
    "Grid",
    "Head",
    "Method",
    "Negatives",
    "ObjectCapacity",
    "Objects",
    "Pairs",
    "Predictions",
    "Proposals",
    "Scene",
    "Transform",
]
