"""The losses of transformers' DETRs: their settings, the layers that they supervise, and their terms."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor
from transformers.loss.loss_d_fine import weighting_function

from assignkit.losses.decoder_layers import MatchedLayers, convert_softmax_to_log_odds
from assignkit.losses.distributed import all_reduce_mean
from assignkit.losses.matched_class_loss import CLASS_LOSSES
from assignkit.structures import Pairs

Layer = dict[str, Tensor]  # "logits" and "pred_boxes"; in D-FINE also "pred_corners" and "ref_points"
Targets = tuple[Tensor, Tensor, list[int]]  # (G, 4) boxes, (G,) labels, and each image's object count
Matcher = Callable[[Tensor, Tensor, Targets], Pairs]
LossResult = tuple[Tensor, dict[str, Tensor], list[Layer] | None]  # total, terms, auxiliary outputs

_COMMON = "logits labels device pred_boxes config outputs_class outputs_coord"
_DENOISING = f"{_COMMON} enc_topk_logits enc_topk_bboxes denoising_meta_values"
_REFINING = f"{_DENOISING} predicted_corners initial_reference_points"
PARAMETERS = {  # of each supported loss function, by its name
    "ForObjectDetectionLoss": _COMMON,
    "DeformableDetrForObjectDetectionLoss": _COMMON,
    "LwDetrForObjectDetectionLoss": f"{_COMMON} enc_outputs_class enc_outputs_coord",
    "RTDetrForObjectDetectionLoss": _DENOISING,
    "DFineForObjectDetectionLoss": _REFINING,
    "Deimv2ForObjectDetectionLoss": _REFINING,
}


def get_matcher_options(name: str, config: Any) -> dict[str, Any]:
    """Return the options of `hungarian` that equal the matcher of the loss function `name`."""
    prefix = "matcher_" if "denoising" in PARAMETERS[name] else ""
    terms = {"class_weight": "class", "l1_weight": "bbox", "giou_weight": "giou"}
    options = {option: getattr(config, f"{prefix}{term}_cost") for option, term in terms.items()}
    if prefix:
        return options | {"focal_alpha": config.matcher_alpha, "focal_gamma": config.matcher_gamma}
    return options | ({"groups": config.group_detr} if name.startswith("LwDetr") else {})


def get_loss_settings(name: str, config: Any) -> tuple[tuple[Any, float, float] | None, dict[str, float]]:
    """Return the class loss as (name, alpha, gamma), or None for a softmax; and the term weights, class term first."""
    if "denoising" in PARAMETERS[name]:
        term, class_loss = "vfl", ("varifocal", config.focal_loss_alpha, config.focal_loss_gamma)
        if name.startswith("Deim"):
            alpha = 1.0 if config.mal_alpha is None else config.mal_alpha
            term, class_loss = "mal", ("matchability", alpha, config.focal_loss_gamma)
        terms = [term, "bbox", "giou", *["fgl", "ddf"] * (PARAMETERS[name] == _REFINING)]
        return class_loss, {f"loss_{term}": getattr(config, f"weight_loss_{term}") for term in terms}
    weights = {"loss_ce": 1, "loss_bbox": config.bbox_loss_coefficient}
    weights["loss_giou"] = config.giou_loss_coefficient
    if name.startswith("LwDetr"):
        return ("iou-aware", config.focal_alpha, 2), weights | {"loss_ce": config.class_loss_coefficient}
    return ("focal", config.focal_alpha, 2) if name.startswith("Deformable") else None, weights


def collect_layers(outputs: dict[str, Any], config: Any) -> tuple[dict[str, Layer], dict[str, Layer]]:
    """Return the matched and the denoising layers by the suffix of their terms, the model's output first.

    `outputs` are the loss function's arguments by name.
    """
    keys = {"logits": "outputs_class", "pred_boxes": "outputs_coord"}
    matched, denoising = {"": {key: outputs[key] for key in keys}}, dict[str, Layer]()
    if "enc_topk_logits" not in outputs:
        for index in range(len(outputs["outputs_class"]) - 1 if config.auxiliary_loss else 0):
            matched[f"_{index}"] = {key: outputs[source][index] for key, source in keys.items()}
        if "enc_outputs_class" in outputs:
            matched["_enc"] = {key: outputs[f"enc_{source}"] for key, source in keys.items()}
        return matched, denoising

    count = (outputs["denoising_meta_values"] or {"dn_num_split": [0]})["dn_num_split"][0]
    matched[""] = {key: value[:, count:] for key, value in matched[""].items()}
    if "predicted_corners" in outputs:
        keys |= {"pred_corners": "predicted_corners", "ref_points": "initial_reference_points"}
    for label, queries in [("aux", slice(count, None)), ("dn", slice(count))] * config.auxiliary_loss:
        columns = {key: outputs[source][:, :, queries].unbind(1) for key, source in keys.items()}
        # D-FINE has one layer of distributions fewer than of logits, and its loss drops the surplus.
        stack = [dict(zip(keys, values, strict=True)) for values in zip(*columns.values(), strict=False)]
        for layer in stack if "pred_corners" in keys else ():
            layer.update(teacher_corners=columns["pred_corners"][-1], teacher_logits=columns["logits"][-1])
        if label == "aux":  # The last decoder layer is the model's output, and the encoder takes its index.
            stack[-1] = {"logits": outputs["enc_topk_logits"], "pred_boxes": outputs["enc_topk_bboxes"]}
        (matched if label == "aux" else denoising).update({f"_{label}_{i}": x for i, x in enumerate(stack)})
    return matched, denoising if count else {}


def create_probe_outputs(name: str, config: Any, counts: list[int]) -> dict[str, Any]:
    """Return random model outputs for the loss function `name`, by parameter. `counts` are the objects per image."""
    has_denoising, layer_count = "denoising" in PARAMETERS[name], config.decoder_layers
    query_count = config.num_queries * getattr(config, "group_detr", 1)
    rows = len(counts), query_count + 2 * max(counts) * has_denoising
    shape = (rows[0], layer_count, rows[1]) if has_denoising else (layer_count, *rows)
    logits = torch.randn(*shape, config.num_labels + (name == "ForObjectDetectionLoss")) - 2
    boxes, references = 0.05 + 0.9 * torch.rand(2, *shape, 4)
    outputs = {"outputs_class": logits, "outputs_coord": boxes}
    outputs["logits"], outputs["pred_boxes"] = (x.select(int(has_denoising), -1) for x in (logits, boxes))
    outputs["enc_topk_logits"] = outputs["enc_outputs_class"] = outputs["logits"][:, :query_count] + 1
    outputs["enc_topk_bboxes"] = outputs["enc_outputs_coord"] = outputs["pred_boxes"][:, :query_count].flip(1)
    outputs["initial_reference_points"] = references
    outputs["predicted_corners"] = torch.randn(*shape, 4 * (getattr(config, "max_num_bins", 0) + 1))
    outputs = {key: x.clone().requires_grad_(x is not references) for key, x in outputs.items()}
    meta = {"dn_positive_idx": [*map(torch.arange, counts)], "dn_num_group": 1}
    extra = {"denoising_meta_values": meta | {"dn_num_split": [2 * max(counts), query_count]}}
    return {key: value for key, value in (outputs | extra).items() if key in PARAMETERS[name].split()}


def concatenate_labels(labels: list[dict[str, Tensor]]) -> Targets:
    """Return the objects of all images. `labels` is the model's argument."""
    boxes = torch.cat([image["boxes"].reshape(-1, 4) for image in labels]).float()
    classes = [image["class_labels"] for image in labels]
    return boxes, torch.cat(classes).long(), list(map(len, classes))


def compute_detr_loss(name: str, arguments: Any, match: Matcher, class_loss_name: Any) -> LossResult:
    """Return the result of the loss function `name` for its `arguments`.

    Args:
        match: Returns the matches of (L, B, Q, C) logits and (L, B, Q, 4) boxes.
        class_loss_name: The class loss, with its published settings, that replaces the model's; or None.
    """
    config, targets = arguments["config"], concatenate_labels(arguments["labels"])
    class_loss, weights = get_loss_settings(name, config)
    matched, denoising = collect_layers(arguments, config)
    is_softmax, class_term = class_loss is None, next(iter(weights))
    if class_loss_name is not None:
        weights[class_term], alpha, gamma = CLASS_LOSSES[class_loss_name]
        class_loss = class_loss_name, alpha, gamma
    count, totals, terms = _count_objects(name, config, targets[1]), list[Tensor](), dict[str, Tensor]()
    for layers in filter(None, [matched, denoising]):
        logits, boxes = (_stack_layers(layers, key) for key in ("logits", "pred_boxes"))
        boxes = boxes.clamp(0, 1) if "loss_fgl" in weights else boxes
        if layers is matched:
            pairs = match(logits.detach(), boxes.detach(), targets)
        else:
            meta = arguments["denoising_meta_values"]
            pairs, count = _pair_denoising_queries(meta, targets[2], logits), count * meta["dn_num_group"]
        matches, box_count = MatchedLayers(boxes, *targets[:2], pairs.owner, pairs.slot), count
        if class_loss is None:
            values = {class_term: matches.compute_cross_entropies(logits, config.eos_coefficient)}
        else:
            scores = convert_softmax_to_log_odds(logits) if is_softmax else logits
            values = {class_term: matches.compute_class_losses(scores, *class_loss) / count}
        if layers is matched and getattr(config, "use_dense_one_to_one", False):
            matches = matches.merge_matches()
            box_count = torch.tensor(max(1, len(matches.slot) // len(layers)))
        values["loss_bbox"], values["loss_giou"] = (x / box_count for x in matches.compute_box_losses())
        if refined := {suffix: layer for suffix, layer in layers.items() if "pred_corners" in layer}:
            subset = matches.select_layers(start := int(layers is matched), start + len(refined))
            fgl, ddf = _compute_refinement_losses(subset, refined, config)
            values |= {"loss_fgl": fgl / box_count, "loss_ddf": ddf}
        weighted = {term: weights[term] * value for term, value in values.items()}
        totals += weighted.values()
        if class_term == "loss_ce":  # These models report unweighted terms, and the object count's error.
            is_object = logits.argmax(3) != config.num_labels if is_softmax else logits.amax(3) > 0
            error = (is_object.sum(2) - torch.tensor(targets[2]).to(logits.device)).abs().float().mean(1)
            weighted = values | {"cardinality_error": error}
        for term, value in weighted.items():
            suffixes = refined if term in ("loss_fgl", "loss_ddf") else layers
            terms.update(zip((term + suffix for suffix in suffixes), value.unbind(), strict=True))
    auxiliary = [layer for suffix, layer in matched.items() if suffix not in ("", "_enc")]
    return torch.cat(totals).sum(), terms, auxiliary if config.auxiliary_loss else None


def _stack_layers(layers: dict[str, Layer], key: str) -> Tensor:
    return torch.stack([layer[key] for layer in layers.values()]).float()


def _count_objects(name: str, config: Any, labels: Tensor) -> Tensor:
    """Return the normalizer, which each family reduces over the processes in its own way."""
    count = labels.new_full((), len(labels), dtype=torch.float32)
    if name.startswith("LwDetr"):
        count = all_reduce_mean(count * config.group_detr)
    elif name.startswith(("For", "Deformable")) and PartialState._shared_state:
        count = reduce(count) / PartialState().num_processes
    return count.clamp(min=1)


def _pair_denoising_queries(meta: dict[str, Any], counts: list[int], logits: Tensor) -> Pairs:
    layer_count, batch_size, query_count, _ = logits.shape
    owners = [x.tile(meta["dn_num_group"]) for x in torch.arange(sum(counts)).split(counts)]
    image = torch.repeat_interleave(torch.tensor(list(map(len, owners))))
    row = (image + torch.arange(layer_count)[:, None] * batch_size).to(logits.device)
    query = torch.cat(list(meta["dn_positive_idx"])).to(logits.device)
    return Pairs(torch.cat(owners).to(logits.device), query, row * query_count + query).flatten()


def _compute_refinement_losses(matches: MatchedLayers, layers: dict[str, Layer], config: Any) -> list[Tensor]:
    logits, references = (_stack_layers(layers, key) for key in ("pred_corners", "ref_points"))
    offsets = weighting_function(config.max_num_bins, torch.tensor([config.up]), config.reg_scale)
    fgl = matches.compute_localization_losses(logits, references, offsets.to(logits) / abs(config.reg_scale))
    teacher = (next(iter(layers.values()))[f"teacher_{key}"].float() for key in ("corners", "logits"))
    return [fgl, matches.compute_distillation_losses(logits, *teacher)]
