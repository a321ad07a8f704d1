"""transformers' DETR, Deformable DETR, RT-DETR, D-FINE, DEIMv2, LW-DETR and RF-DETR, and models with their losses."""

from assignkit.adapters.transformers.criterion import Criterion
from assignkit.adapters.transformers.trainer import unwrap_trainer

__all__ = ["Criterion", "unwrap_trainer"]

create_adapter = Criterion
