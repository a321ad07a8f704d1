"""The specification that a detector is built from."""

from dataclasses import dataclass, field

from assignkit.models.config import NetworkConfig
from assignkit.models.detr.config import DetrConfig
from assignkit.models.rcnn.config import RcnnConfig
from assignkit.structures import Method


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The arguments of `create_model`. Each model reads only the configs that apply to it.

    Attributes:
        oriented: Predict oriented boxes.
        nms_free: Add a one-to-one head, and detect without NMS.
        classes: The class names in label order, if they are known.
        max_objects: The largest number of objects in an image of the dataset, and at least 100.
        download: Load pretrained weights, if the configs ask for them.
    """

    method: Method
    num_classes: int
    network: NetworkConfig
    detr: DetrConfig = field(default_factory=DetrConfig)
    rcnn: RcnnConfig = field(default_factory=RcnnConfig)
    oriented: bool = False
    nms_free: bool = False
    classes: tuple[str, ...] = ()
    max_objects: int = 100
    download: bool = True
