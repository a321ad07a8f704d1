"""Dense reference implementations of the methods: one image at a time, with a full objects x priors matrix.

`ORACLES[name](scene, **options)` gives `matched` and `quality`. `create_oracle(name, **options).loss(scene)`
gives the loss terms, differentiated by autograd. Ties go to the lowest index.
"""

from functools import partial

from tests.oracles.atss import ATSS
from tests.oracles.autoassign import AutoAssign
from tests.oracles.dsla import DSLA
from tests.oracles.dw import DW
from tests.oracles.fcos import FCOS
from tests.oracles.freeanchor import FreeAnchor
from tests.oracles.hungarian import Hungarian
from tests.oracles.loss_aware import LossAwareATSS, LossAwareMaxIoU
from tests.oracles.mal import MAL
from tests.oracles.maxiou import MaxIoU
from tests.oracles.ota import OTA
from tests.oracles.paa import PAA
from tests.oracles.poto import POTO
from tests.oracles.rfla import RFLA
from tests.oracles.simota import SimOTA
from tests.oracles.task_aligned import TOOD, Ultralytics
from tests.oracles.yolov5 import YOLOv5

_ORACLE_TYPES = {
    "atss": ATSS,
    "atss-loss": LossAwareATSS,
    "autoassign": AutoAssign,
    "dsla": DSLA,
    "dw": DW,
    "fcos": FCOS,
    "freeanchor": FreeAnchor,
    "hungarian": Hungarian,
    "mal": MAL,
    "maxiou": MaxIoU,
    "maxiou-loss": LossAwareMaxIoU,
    "nwd": partial(MaxIoU, similarity="nwd"),
    "ota": OTA,
    "paa": PAA,
    "poto": POTO,
    "rfla": RFLA,
    "simota": SimOTA,
    "simota-2021": partial(SimOTA, radius=2.5, variant="2021"),
    "tal": Ultralytics,
    "tood": TOOD,
    "yolov5": YOLOv5,
}


def create_oracle(name, **options):
    return _ORACLE_TYPES[name](**options)


def _assign(name, scene, **options):
    return create_oracle(name, **options)(scene)


ORACLES = {name: partial(_assign, name) for name in _ORACLE_TYPES}
