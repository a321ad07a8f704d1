"""The solvers' kernels. A program keeps its state in registers, and reads no memory that its own launch writes."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["count"])
def all_pairs_kernel(tensors: tl.tuple, count: tl.tensor, score: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program for each object and each block of the `count` priors."""
    inputs, object_image, values = tensors
    owner, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    prior = tl.minimum(index, count - 1).to(tl.int64)
    outputs = score(inputs, tl.load(object_image + owner), owner, prior, prior)
    tl.store(values + owner * count + index, outputs[0], index < count)


@triton.jit
def load_cost(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    cost = tl.load(pointer, mask, INFINITY).to(tl.float64)
    return tl.where(tl.abs(cost) < INFINITY, cost, INFINITY)


@triton.jit
def extract_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == lane, values, 0))


@triton.jit(do_not_specialize=["column_count"])
def linear_assignment_kernel(tensors: tl.tuple, column_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Shortest augmenting paths (Crouse, 2016), with one program for each problem and each range of rows.

    Lane k holds the k-th match. Bit b of its `used_bits` marks column b * BLOCK + k as matched. Whatever the costs,
    each search step scans another match, and a path leads only to matches scanned earlier, so all loops are bounded.
    """
    cost, offsets, out_column = tensors
    problem, problem_count, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    new_row, end = tl.load(offsets + tl.program_id(1)), tl.load(offsets + tl.program_id(1) + 1)
    rows, columns, used_bits = lane.to(tl.int64), lane, tl.zeros((BLOCK,), tl.int64)
    potential, match_count = tl.zeros((BLOCK,), tl.float64), tl.zeros((), tl.int32)
    while new_row < end:
        # Dijkstra's search from `new_row`. `source` is the match of the scanned `row`, or -1 for `new_row`.
        distance, is_pending, parent, parent_row = potential + INFINITY, lane < match_count, lane, rows
        free_distance, free_column, free_parent = distance, lane, lane
        row, source, radius = new_row, tl.full((), -1, tl.int32), tl.zeros((), tl.float64)
        drop_cost, dropped, is_searching = radius, source, new_row < end
        while is_searching:
            row_cost = cost + (row * problem_count + problem) * column_count
            reduced = load_cost(row_cost + columns, lane < match_count) - potential
            base = radius - extract_lane(reduced, source)
            dropped, drop_cost = tl.where(base < drop_cost, source, dropped), tl.minimum(base, drop_cost)
            is_shorter = is_pending & (base + reduced < distance)
            distance = tl.where(is_shorter, base + reduced, distance)
            parent, parent_row = tl.where(is_shorter, source, parent), tl.where(is_shorter, row, parent_row)
            start = tl.zeros((), tl.int32)
            while start < column_count:
                is_free = (start + lane < column_count) & ((used_bits >> (start // BLOCK)) & 1 == 0)
                length = base + load_cost(row_cost + start + lane, is_free)
                free_column = tl.where(length < free_distance, start + lane, free_column)
                free_parent = tl.where(length < free_distance, source, free_parent)
                free_distance = tl.where(length < free_distance, length, free_distance)
                start += BLOCK
            nearest, source = tl.min(tl.where(is_pending, distance, INFINITY), 0, return_indices=True)
            is_searching = nearest < tl.min(free_distance)
            radius, row = tl.where(is_searching, nearest, radius), extract_lane(rows, source)
            is_pending &= lane != tl.where(is_searching, source, -1)

        # The path ends at the nearest free column. If no free column is reachable, it unmatches the row
        # whose removal lowers the total cost the most.
        shortest = tl.min(free_distance)
        is_scanned, has_column = (lane < match_count) & ~is_pending, shortest < INFINITY
        potential -= tl.where(is_scanned, tl.where(has_column, shortest, radius) - distance, 0.0)
        if has_column:
            column = tl.min(tl.where(free_distance == shortest, free_column, column_count))
            dropped = extract_lane(free_parent, column % BLOCK)
            last_row = tl.where(dropped < 0, new_row, extract_lane(rows, dropped))
            rows = tl.where(lane == match_count, last_row, rows)
            columns = tl.where(lane == match_count, column, columns)
            used_bits |= (lane == column % BLOCK).to(tl.int64) << (column // BLOCK)
            match_count += 1
        while dropped >= 0:
            rows, dropped = tl.where(lane == dropped, parent_row, rows), extract_lane(parent, dropped)
        new_row += 1
    tl.store(out_column + rows * problem_count + problem, columns, lane < match_count)


@triton.jit(do_not_specialize=["entry_count"])
def scale_plan_kernel(tensors: tl.tuple, entry_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Scale each entry by the mass of its `source` over that source's total, and add it to its `target`'s total."""
    plan, source, target, source_mass, source_total, target_total = tensors
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(plan + entry, entry < entry_count, 0.0)
    index, target_index = tl.load(source + entry, value > 0, 0), tl.load(target + entry, value > 0, 0)
    factor = tl.load(source_mass + index) / tl.load(source_total + index)
    tl.atomic_add(target_total + target_index, factor * value, value > 0, sem="relaxed")


@triton.jit(do_not_specialize=["sample_count"])
def gaussian_mixture_kernel(tensors: tl.tuple, sample_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program for each row of samples. Axis 0 is the component and axis 1 the sample."""
    samples, mask, out = tensors
    component, lane = tl.arange(0, 2)[:, None], tl.arange(0, BLOCK)[None, :]
    index = tl.program_id(0).to(tl.int64) * sample_count + lane
    is_sample = tl.load(mask + index, lane < sample_count, 0) != 0
    x, count = tl.load(samples + index, is_sample, 0.0), tl.sum(is_sample.to(tl.float64))
    lowest, highest = tl.min(tl.where(is_sample, x, INFINITY)), tl.max(tl.where(is_sample, x, -INFINITY))
    square = x - tl.where(component == 0, lowest, highest)
    log_density = -1.612085713764618 - square * square / 2  # The constant is ln(0.5 / sqrt(2 pi)).
    bound, remaining = tl.full((), -INFINITY, tl.float64), tl.where(count > 0, 100, 0)
    while remaining > 0:
        peak = tl.max(log_density, 0, keep_dims=True)
        total = tl.sum(tl.exp(log_density - peak), 0, keep_dims=True)
        responsibility = tl.where(is_sample, tl.exp(log_density - peak) / total, 0.0)
        new_bound = tl.sum(tl.where(is_sample, tl.log(total) + peak, 0.0)) / count
        mass = tl.sum(responsibility, 1, keep_dims=True) + 2.220446049250313e-15
        square = x - tl.sum(responsibility * x, 1, keep_dims=True) / mass
        square *= square
        variance = tl.sum(responsibility * square, 1, keep_dims=True) / mass + 1e-6
        log_scale = tl.log(mass / tl.sum(mass)) - tl.log(variance * 6.283185307179586) / 2
        log_density = log_scale - square / variance / 2
        bound, remaining = new_bound, tl.where(tl.abs(new_bound - bound) >= 1e-3, remaining - 1, 0)
    tl.store(out + component * tl.num_programs(0) * sample_count + index, log_density, lane < sample_count)
