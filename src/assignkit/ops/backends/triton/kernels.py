"""One generic kernel for each reduction. A generated function is inlined through a constexpr parameter.

Scores are ranked by one int64 key, of which higher is better: an optional window bit, the order-preserving float32
bits, and the complement of an index. All loops are `while` loops, which every version of the interpreter runs.
A parameter that is compared with None is optional. `compute_score` returns a pair's score, whether the pair is inside
the window, and whether it may be selected otherwise. `levels` holds the window function's inputs, `Grid.level_table`
and `Grid.offset`.
"""

import triton
import triton.language as tl

from assignkit.ops.backends.triton.solver_kernels import *  # noqa: F403

INDEX_BITS = tl.constexpr(27)
MAX_INDEX = tl.constexpr((1 << 27) - 1)  # Any key above it has a score.
WINDOW_BIT = tl.constexpr(1 << 59)
UNUSED_KEY = tl.constexpr(1 << 62)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full((), 1.0, tl.float32), 1.0 + tl.exp(-x))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * tl.where(x < 1.0, x / (rounded - 1.0), 1.0))


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """Reduce the argument to |t| <= tan(pi / 8), and sum the Taylor series. The interpreter has no libdevice."""
    size = tl.abs(x)
    is_large, is_medium = size > 2.414213562373095, size > 0.4142135623730951
    t = tl.where(is_large, -1.0, tl.where(is_medium, size - 1.0, size))
    t = t / tl.where(is_large, size, tl.where(is_medium, size + 1.0, 1.0))
    square = t * t
    series = tl.full((), 1.0 / 17, tl.float32)
    for term in tl.static_range(7):
        series = 1.0 / (15 - 2 * term) - square * series
    angle = (
        t
        - t * square * series
        + tl.where(is_large, 1.5707963267948966, tl.where(is_medium, 0.7853981633974483, 0.0))
    )
    return tl.where(x < 0.0, -angle, angle)


@triton.jit
def encode_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    score = tl.where(score == 0.0, 0.0, tl.where(score == score, score, -INFINITY))
    bits = score.to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 0x40000000 + 0x40000000
    return (ordered << INDEX_BITS) + (index ^ MAX_INDEX)


@triton.jit
def decode_index(key: tl.tensor) -> tl.tensor:
    return (key & MAX_INDEX) ^ MAX_INDEX


@triton.jit
def decode_score(key: tl.tensor) -> tl.tensor:
    bits = (((key & (WINDOW_BIT - 1)) >> INDEX_BITS) - 0x40000000 - 0x40000000).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def compute_cell_range(
    low: tl.tensor, high: tl.tensor, stride: tl.tensor, offset: tl.tensor, cell_count: tl.tensor
) -> tl.tuple:
    """Return the first cell and the number of cells whose points are strictly between `low` and `high`."""
    first, last = tl.floor(low / stride - offset + 0.5), tl.floor(high / stride - offset + 0.5)
    first += tl.where((first + offset) * stride <= low, 1.0, 0.0)
    last += tl.where((last + offset) * stride < high, 1.0, 0.0)
    limit = cell_count.to(tl.float32)
    first = tl.minimum(tl.maximum(first, 0.0), limit)
    return first.to(tl.int32), tl.maximum(tl.minimum(last, limit) - first, 0.0).to(tl.int32)


@triton.jit
def load_window(
    levels: tl.tuple, level: tl.tensor, owner: tl.tensor, compute_window: tl.constexpr
) -> tl.tuple:
    """Return the first prior of an object's window, its size, its priors per row, and the priors per grid row."""
    row = levels[1] + 4 * level
    start, height, width, per_cell = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    x1, y1, x2, y2, stride_x, stride_y = compute_window(levels[0], 0, owner, start.to(tl.int64), owner)
    left, column_count = compute_cell_range(x1, x2, stride_x, levels[2], width)
    top, row_count = compute_cell_range(y1, y2, stride_y, levels[2], height)
    row_length = column_count * per_cell
    return start + (top * width + left) * per_cell, row_count * row_length, row_length, width * per_cell


@triton.jit
def insert_keys(best: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Repeatedly replace the minimum of `best` with the maximum of `keys`, until that maximum is no greater."""
    highest, lowest = tl.max(keys), tl.min(best)
    while highest > lowest:
        best, keys = tl.where(best == lowest, highest, best), tl.where(keys == highest, 0, keys)
        highest, lowest = tl.max(keys), tl.min(best)
    return best


@triton.jit(do_not_specialize=["level_count", "prior_count", "k"])
def topk_kernel(
    inputs: tl.tuple,
    levels: tl.tuple,
    object_image: tl.tensor,
    object_mask: tl.tensor,
    counts: tl.tensor,
    outputs: tl.tuple,
    level_count: tl.tensor,
    prior_count: tl.tensor,
    k: tl.tensor,
    compute_score: tl.constexpr,
    compute_window: tl.constexpr,
    PER_LEVEL: tl.constexpr,
    SEARCH_IMAGE: tl.constexpr,
    K_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each object, or each object and level. `SEARCH_IMAGE` adds the priors outside the windows."""
    owner, lane = tl.program_id(0).to(tl.int64), tl.arange(0, K_BLOCK)
    image, limit = tl.load(object_image + owner), k
    if counts is not None:
        limit = tl.minimum(tl.load(counts + owner), k).to(tl.int32)
    if object_mask is not None:
        limit = tl.where(tl.load(object_mask + owner) != 0, limit, 0)
    best = tl.where(lane < limit, lane.to(tl.int64), UNUSED_KEY)

    if compute_window is not None:
        level = tl.program_id(1)
        level_end = level + 1 if PER_LEVEL else level_count
        while (level < level_end) & (limit > 0):
            first, size, row_length, pitch = load_window(levels, level, owner, compute_window)
            start = tl.zeros((), tl.int32)
            while start < size:
                index = tl.minimum(start + tl.arange(0, BLOCK), size - 1)
                prior = (first + index // row_length * pitch + index % row_length).to(tl.int64)
                score, is_inside, _is_fallback = compute_score(inputs, image, owner, prior, prior)
                mask = (start + tl.arange(0, BLOCK) < size) & is_inside
                best = insert_keys(best, tl.where(mask, encode_key(score, prior) + WINDOW_BIT, 0))
                start += BLOCK
            level += 1

    if SEARCH_IMAGE:
        position = tl.where(tl.min(best) <= MAX_INDEX, 0, prior_count)
        while position < prior_count:
            any_prior = tl.minimum(position + tl.arange(0, BLOCK), prior_count - 1).to(tl.int64)
            value, was_searched, is_fallback = compute_score(inputs, image, owner, any_prior, any_prior)
            keep = (position + tl.arange(0, BLOCK) < prior_count) & is_fallback & ~was_searched
            best = insert_keys(best, tl.where(keep, encode_key(value, any_prior), 0))
            position += BLOCK

    best = tl.where(lane < limit, best, lane)
    rank = tl.sum(((best[None, :] > best[:, None]) & (lane[None, :] < k)).to(tl.int32), 1)
    target = (owner * tl.num_programs(1) + tl.program_id(1)) * k + rank
    is_selected = best > MAX_INDEX
    selected_prior = tl.where(is_selected, decode_index(best), target % prior_count)
    out_owner, out_prior, out_slot, out_mask, out_score = outputs
    tl.store(out_owner + target, owner + 0 * target, lane < k)
    tl.store(out_prior + target, selected_prior, lane < k)
    tl.store(out_slot + target, image * prior_count + selected_prior, lane < k)
    tl.store(out_mask + target, is_selected, lane < k)
    tl.store(out_score + target, tl.where(is_selected, decode_score(best), 0.0), lane < k)


@triton.jit(do_not_specialize=["prior_count"])
def best_object_kernel(
    inputs: tl.tuple,
    offsets: tl.tensor,
    outputs: tl.tuple,
    prior_count: tl.tensor,
    compute_score: tl.constexpr,
    BLOCK: tl.constexpr,
    OBJECT_BLOCK: tl.constexpr,
) -> None:
    """One program for each block of priors and each image."""
    image, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    prior, is_stored = tl.minimum(index, prior_count - 1).to(tl.int64), index < prior_count
    start, end = tl.load(offsets + image), tl.load(offsets + image + 1)
    best = tl.zeros((BLOCK, OBJECT_BLOCK), tl.int64)
    while start < end:
        owner = tl.minimum(start + tl.arange(0, OBJECT_BLOCK), end - 1)[None, :]
        score, is_inside, _is_fallback = compute_score(inputs, image, owner, prior[:, None], owner)
        best = tl.maximum(best, tl.where(is_inside, encode_key(score, owner), 0))
        start += OBJECT_BLOCK
    key, slot = tl.max(best, 1), image * prior_count + prior
    out_owner, out_prior, out_slot, out_mask, out_score = outputs
    # Padding is spread over the objects, so that atomic operations on it do not contend.
    padding_owner = prior % tl.maximum(tl.load(offsets + tl.num_programs(1)), 1)
    tl.store(out_owner + slot, tl.where(key > 0, decode_index(key), padding_owner), is_stored)
    tl.store(out_prior + slot, prior, is_stored)
    tl.store(out_slot + slot, slot, is_stored)
    tl.store(out_mask + slot, key > 0, is_stored)
    tl.store(out_score + slot, tl.where(key > 0, decode_score(key), 0.0), is_stored)


@triton.jit(do_not_specialize=["pair_count", "prior_count"])
def reassign_kernel(
    inputs: tl.tuple,
    offsets: tl.tensor,
    pair_owner: tl.tensor,
    pair_slot: tl.tensor,
    pair_mask: tl.tensor,
    pair_count: tl.tensor,
    prior_count: tl.tensor,
    compute_score: tl.constexpr,
    BLOCK: tl.constexpr,
    OBJECT_BLOCK: tl.constexpr,
) -> None:
    """One program for each block of pairs, which may belong to several images. Overwrites `pair_owner`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.load(pair_mask + index, index < pair_count, 0) != 0
    slot = tl.load(pair_slot + index, mask, 0)
    image, prior = slot // prior_count, slot % prior_count
    first = tl.load(offsets + image, mask, 0)
    count = tl.load(offsets + image + 1, mask, 1) - first
    start, end = tl.zeros((), tl.int64), tl.max(tl.where(mask, count, 0))
    best = tl.zeros((BLOCK, OBJECT_BLOCK), tl.int64)
    while start < end:
        owner = first[:, None] + tl.minimum(start + tl.arange(0, OBJECT_BLOCK)[None, :], count[:, None] - 1)
        score, is_inside, _is_fallback = compute_score(inputs, image[:, None], owner, prior[:, None], owner)
        best = tl.maximum(best, encode_key(score, owner) + tl.where(is_inside, WINDOW_BIT, 0))
        start += OBJECT_BLOCK
    tl.store(pair_owner + index, decode_index(tl.max(best, 1)), mask)


@triton.jit(do_not_specialize=["prior_count", "class_count"])
def negatives_kernel(
    inputs: tl.tuple,
    offsets: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    prior_count: tl.tensor,
    class_count: tl.tensor,
    compute_score: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each block of priors and each image. Lowers the (B, N, C) `weights` to the pairs' scores."""
    image, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    prior, owner = tl.minimum(index, prior_count - 1).to(tl.int64), tl.load(offsets + image)
    while owner < tl.load(offsets + image + 1):
        weight, is_inside, _is_fallback = compute_score(inputs, image, owner, prior, owner)
        address = weights + (image * prior_count + prior) * class_count + tl.load(labels + owner)
        tl.atomic_min(address, weight, is_inside & (weight < 1.0) & (index < prior_count), sem="relaxed")
        owner += 1


@triton.jit(do_not_specialize=["level_count", "prior_count", "capacity"])
def expand_kernel(
    levels: tl.tuple,
    object_image: tl.tensor,
    object_mask: tl.tensor,
    prior_mask: tl.tensor,
    pair_ends: tl.tensor,
    out_pairs: tl.tensor,
    out_mask: tl.tensor,
    level_count: tl.tensor,
    prior_count: tl.tensor,
    capacity: tl.tensor,
    compute_window: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each object.

    The `MODE` "count" stores the object's number of pairs in `pair_ends`. "expand" reads the cumulative counts from
    there, and stores the pairs. "mark" sets the (B, N) `out_mask` at their priors.
    """
    owner = tl.program_id(0).to(tl.int64)
    image, level = tl.load(object_image + owner), tl.zeros((), tl.int32)
    if object_mask is not None:
        level = tl.where(tl.load(object_mask + owner) != 0, level, level_count)
    pair_start = tl.zeros((), tl.int64)
    if MODE == "expand":
        pair_start = tl.load(pair_ends + owner - 1, owner > 0, 0)
    while level < level_count:
        first, size, row_length, pitch = load_window(levels, level, owner, compute_window)
        if MODE != "count":
            start = tl.zeros((), tl.int32)
            while start < size:
                index = start + tl.arange(0, BLOCK)
                prior = (first + index // row_length * pitch + index % row_length).to(tl.int64)
                slot, mask = image * prior_count + prior, index < size
                is_valid = mask
                if prior_mask is not None:
                    is_valid = tl.load(prior_mask + slot, mask, 0) != 0
                if MODE == "mark":
                    tl.store(out_mask + slot, is_valid, mask)
                else:
                    target = pair_start + index
                    mask = mask & (target < capacity)
                    tl.store(out_pairs + target, owner + 0 * prior, mask)
                    tl.store(out_pairs + capacity + target, prior, mask)
                    tl.store(out_pairs + capacity + capacity + target, slot, mask)
                    tl.store(out_mask + target, is_valid, mask)
                start += BLOCK
        pair_start += size
        level += 1
    if MODE == "count":
        tl.store(pair_ends + owner, pair_start)


@triton.jit(do_not_specialize=["pair_count"])
def evaluate_kernel(
    inputs: tl.tuple,
    grad_inputs: tl.tuple,
    values: tl.tensor,
    object_image: tl.tensor,
    pair_owner: tl.tensor,
    pair_prior: tl.tensor,
    pair_mask: tl.tensor,
    pair_count: tl.tensor,
    function: tl.constexpr,
    OUTPUT_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the outputs in the rows of `values`. With `grad_inputs`, read their gradients from there instead."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pair, mask, row_length = tl.minimum(index, pair_count - 1), index < pair_count, pair_count.to(tl.int64)
    owner, prior = tl.load(pair_owner + pair), tl.load(pair_prior + pair)
    image = tl.load(object_image + owner)
    if pair_mask is not None:
        mask = mask & (tl.load(pair_mask + pair) != 0)
    if grad_inputs is not None:
        function(inputs, grad_inputs, values, row_length, image, owner, prior, pair, mask)
    else:
        outputs = function(inputs, image, owner, prior, pair)
        for row in tl.static_range(OUTPUT_COUNT):
            tl.store(
                values + row * row_length + pair,
                tl.where(mask, outputs[row].to(tl.float32), 0.0),
                index < pair_count,
            )


@triton.jit(do_not_specialize=["prior_count", "class_count"])
def reduce_classes_kernel(
    inputs: tl.tuple,
    out_sum: tl.tensor,
    out_values: tl.tensor,
    out_second_sum: tl.tensor,
    prior_count: tl.tensor,
    class_count: tl.tensor,
    function: tl.constexpr,
    BLOCK: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
) -> None:
    """Sum the first output over the classes. With `out_values`, also store the second output and sum the third."""
    image, index = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    prior, slot = tl.minimum(index, prior_count - 1)[:, None], image * prior_count + index
    total, second_total = (
        tl.zeros((BLOCK, CLASS_BLOCK), tl.float32),
        tl.zeros((BLOCK, CLASS_BLOCK), tl.float32),
    )
    start = tl.zeros((), tl.int64)
    while start < class_count:
        column = (start + tl.arange(0, CLASS_BLOCK))[None, :]
        mask = (column < class_count) & (index < prior_count)[:, None]
        outputs = function(inputs, image, tl.minimum(column, class_count - 1), prior, prior)
        total += tl.where(mask, outputs[0], 0.0)
        if out_values is not None:
            second_total += tl.where(mask, outputs[2], 0.0)
            tl.debug_barrier()  # `out_values` may be an input.
            tl.store(out_values + slot[:, None] * class_count + column, outputs[1], mask)
        start += CLASS_BLOCK
    tl.store(out_sum + slot, tl.sum(total, 1), index < prior_count)
    if out_values is not None:
        tl.store(out_second_sum + slot, tl.sum(second_total, 1), index < prior_count)


@triton.jit(do_not_specialize=["option_count", "match_count"])
def match_greedy_kernel(
    offsets: tl.tensor,
    option_slot: tl.tensor,
    option_cost: tl.tensor,
    penalty: tl.tensor,
    matches: tl.tensor,
    missing_counts: tl.tensor,
    requests: tl.tensor,
    best_request: tl.tensor,
    option_count: tl.tensor,
    match_count: tl.tensor,
    ROW_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each image. Each round matches at least one prior, or is the last.

    `requests`, (G, 2), holds each object's key and prior. `best_request`, (B * N,), starts at 0. It needs no reset,
    because a prior that is requested is matched in the same round.
    """
    first, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    has_requests = first < end
    while has_requests:
        highest, start = tl.zeros((), tl.int64), first
        while start < end:
            row = start + tl.arange(0, ROW_BLOCK)
            is_active = tl.load(missing_counts + row, row < end, 0, volatile=True) > 0
            best = tl.zeros((ROW_BLOCK, BLOCK), tl.int64)
            position = tl.where(tl.max(is_active.to(tl.int32)) > 0, 0, option_count)
            while position < option_count:
                column = (position + tl.arange(0, BLOCK))[None, :]
                mask, option = (
                    is_active[:, None] & (column < option_count),
                    row[:, None] * option_count + column,
                )
                cost = tl.load(option_cost + option, mask, INFINITY)
                cost += tl.load(penalty + tl.load(option_slot + option, mask, 0), mask, 0.0, volatile=True)
                best = tl.maximum(best, tl.where(cost < INFINITY, encode_key(-cost, column), 0))
                position += BLOCK
            key = tl.max(best, 1)
            slot = tl.load(option_slot + row * option_count + decode_index(key), key > 0, 0)
            key = tl.where(key > 0, (key | MAX_INDEX) - row, 0)
            tl.atomic_max(best_request + slot, key, key > 0)
            tl.store(requests + 2 * row, key, row < end)
            tl.store(requests + 2 * row + 1, slot, row < end)
            highest = tl.maximum(highest, tl.max(key))
            start += ROW_BLOCK
        tl.debug_barrier()
        has_requests = highest > 0
        start = tl.where(has_requests, first, end)
        while start < end:
            owner = start + tl.arange(0, ROW_BLOCK)
            own_key = tl.load(requests + 2 * owner, owner < end, 0, volatile=True)
            own_slot = tl.load(requests + 2 * owner + 1, owner < end, 0, volatile=True)
            missing = tl.load(missing_counts + owner, owner < end, 0, volatile=True)
            is_matched = (own_key > 0) & (tl.load(best_request + own_slot, volatile=True) == own_key)
            tl.debug_barrier()
            tl.store(penalty + own_slot, INFINITY, is_matched)
            tl.store(matches + (owner + 1) * match_count - missing, own_slot, is_matched)
            tl.store(missing_counts + owner, missing - 1, is_matched)
            start += ROW_BLOCK
        tl.debug_barrier()
