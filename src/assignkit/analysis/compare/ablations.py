"""The papers' ablation tables, as entries under the names of their rows."""

_EFFICIENT_DETR = "hungarian+model=efficient-detr"
_LEARNED_QUERIES = f"{_EFFICIENT_DETR}+detr.query_source=learned"

ABLATIONS = {
    "autoassign": {
        "full": "autoassign",
        "no weighting": "autoassign:prior=none,confidence=none,negatives=one",
        "confidence only": "autoassign:prior=none",
        "centre only": "autoassign:confidence=none",
        "fixed prior": "autoassign:prior=fixed",
        "shared prior": "autoassign:prior=shared",
        "class confidence only": "autoassign:confidence=class",
        "box confidence only": "autoassign:confidence=box",
        "no objectness": "autoassign:objectness=none",
        "explicit objectness": "autoassign:objectness=explicit",
    },
    "mal": {
        "full": "mal",
        "RetinaNet": "maxiou",
        "selection only": "mal:depression=none",
        "whole bag only": "mal:selection=all,depression=none",
        "top-1 only": "mal:selection=top-1,depression=none",
        "constant depression": "mal:depression=constant",
        "step depression": "mal:depression=step",
        "bag of 40": "mal:topk=40",
        "bag of 60": "mal:topk=60",
        "released code": "mal:variant=released",
    },
    "swn": {
        "full": "maxiou+swn",
        "unweighted": "maxiou",
        "class weights only": "maxiou+swn:weights=class",
        "box weights only": "maxiou+swn:weights=box",
        "no smoothing": "maxiou+swn:smoothing=none",
        "half the penalty": "maxiou+swn:class_penalty=0.25,box_penalty=0.25",
        **{
            f"without {name.replace('_', ' ')}": f"maxiou+swn:{name}=false"
            for name in ("iou", "probability", "class_loss", "box_loss")
        },
    },
    "efficient-detr": {
        "full": _EFFICIENT_DETR,
        "learned queries": _LEARNED_QUERIES,
        **{
            f"learned queries, {source} references": f"{_LEARNED_QUERIES}+detr.reference_source={source}"
            for source in ("learned", "grid", "center", "border")
        },
        "separate heads": f"{_EFFICIENT_DETR}+detr.share_head=false",
        "class-agnostic dense part": f"{_EFFICIENT_DETR}+detr.class_agnostic=true",
        "one-to-ten dense part": f"{_EFFICIENT_DETR}+detr.dense_method=hungarian:repeat=10",
        "1 encoder layer": f"{_EFFICIENT_DETR}+detr.encoder_layers=1",
        "3 decoder layers": f"{_EFFICIENT_DETR}+detr.decoder_layers=3",
        "no dense part": "hungarian+model=deformable-detr+detr.encoder_layers=3+detr.decoder_layers=1",
    },
}
