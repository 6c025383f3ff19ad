"""Triton kernels for `compute_default_block` with N = 4: one for the forward pass and three for the backward pass.

The kernels read the stored parameters, so there is no derived weight that could become stale. A state is a tuple of
four `(tokens, oscillators)` tiles, one for each component. The readout appends a constant 1 to the order parameters,
so the output bias is one more column of their weight.

Three buffers connect the kernels. Each has one row for each token, padded to a multiple of 4 elements:

    saved      c (4·H), the projection of the unclipped entries of u (4·H), scale
    workspace  the gradients of the state features (4·H), of the order features (GROUP_TILE) and of scale
    factors    the gradient of c (4·H), and the state (4·H) and order features (GROUP_TILE) times the output gain
"""

# Triton interprets the annotations of a kernel, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from kuramoto_hf.ops import reference

INPUT_LIMIT, MIN_INPUT_SCALE = tl.constexpr(reference.INPUT_LIMIT), tl.constexpr(reference.MIN_INPUT_SCALE)
SQUARED_NORM_EPS, SQUARED_ORDER_EPS = (
    tl.constexpr(reference.SQUARED_NORM_EPS),
    tl.constexpr(reference.SQUARED_ORDER_EPS),
)
FLOAT16_MAX = tl.constexpr(65504.0)
GROUP_TILE = tl.constexpr(16)  # The minimum size of a `tl.dot` operand.


@triton.jit
def _load_tile(pointer, rows, columns, row_count, column_count, stride):
    mask = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return tl.load(pointer + rows[:, None] * stride + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def _store_tile(pointer, rows, columns, row_count, column_count, stride, values):
    mask = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    tl.store(pointer + rows[:, None] * stride + columns[None, :], values.to(pointer.dtype.element_ty), mask)


@triton.jit
def _project(a, b, accumulator, PRECISION: tl.constexpr):
    """Return `accumulator + a @ b` for a product along the width or the tokens."""
    if PRECISION == "bf16":
        return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), accumulator)
    else:
        return tl.dot(a, b, accumulator, input_precision=PRECISION)


@triton.jit
def _mix(a, b, PRECISION: tl.constexpr):
    """Return `a @ b` for a product within the dynamics, which never run in bfloat16."""
    return tl.dot(a, b, input_precision="tf32" if PRECISION == "bf16" else PRECISION)


@triton.jit
def _mix_state(x, matrix, PRECISION: tl.constexpr):
    return (
        _mix(x[0], matrix, PRECISION),
        _mix(x[1], matrix, PRECISION),
        _mix(x[2], matrix, PRECISION),
        _mix(x[3], matrix, PRECISION),
    )


@triton.jit
def _sum_outer_products(a, b, PRECISION: tl.constexpr):
    """Return Σ_tokens Σ_components a_i b_j."""
    total = _mix(tl.trans(a[0]), b[0], PRECISION) + _mix(tl.trans(a[1]), b[1], PRECISION)
    return total + _mix(tl.trans(a[2]), b[2], PRECISION) + _mix(tl.trans(a[3]), b[3], PRECISION)


@triton.jit
def _split_components(flat):
    even, odd = tl.split(tl.reshape(flat, (flat.shape[0], flat.shape[1] // 4, 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    return x0, x1, x2, x3


@triton.jit
def _join_components(x):
    return tl.reshape(tl.join(tl.join(x[0], x[2]), tl.join(x[1], x[3])), (x[0].shape[0], 4 * x[0].shape[1]))


@triton.jit
def _scale_state(x, factor):
    return x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor


@triton.jit
def _add_states(a, b, factor):
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor, a[3] + b[3] * factor


@triton.jit
def _compute_inner_products(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@triton.jit
def _compute_inverse_norms(z):
    return tl.rsqrt(tl.maximum(_compute_inner_products(z, z), SQUARED_NORM_EPS))


@triton.jit
def _backpropagate_normalization(grad_x, x, inverse_norms):
    return _scale_state(_add_states(grad_x, x, -_compute_inner_products(grad_x, x)), inverse_norms)


@triton.jit
def _load_rotation_entry(Om, oscillators, gain, ROW: tl.constexpr, COLUMN: tl.constexpr, H: tl.constexpr):
    matrices, mask = Om + 16 * oscillators, oscillators < H
    return gain * (tl.load(matrices + 4 * ROW + COLUMN, mask, 0.0) - tl.load(matrices + 4 * COLUMN + ROW, mask, 0.0))


@triton.jit
def _load_rotation(Om, oscillators, gain, H: tl.constexpr):
    """Return the entries of `gain·A` above the diagonal, row by row, each `(1, oscillators)`."""
    return (
        _load_rotation_entry(Om, oscillators[None, :], gain, 0, 1, H),
        _load_rotation_entry(Om, oscillators[None, :], gain, 0, 2, H),
        _load_rotation_entry(Om, oscillators[None, :], gain, 0, 3, H),
        _load_rotation_entry(Om, oscillators[None, :], gain, 1, 2, H),
        _load_rotation_entry(Om, oscillators[None, :], gain, 1, 3, H),
        _load_rotation_entry(Om, oscillators[None, :], gain, 2, 3, H),
    )


@triton.jit
def _apply_step_matrix(x, coupling, A, SIGN: tl.constexpr, PRECISION: tl.constexpr):
    """Return `x + x @ coupling + SIGN·A x`. A is antisymmetric, so `SIGN = -1` applies its transpose."""
    rotated = (
        A[0] * x[1] + A[1] * x[2] + A[2] * x[3],
        A[3] * x[2] + A[4] * x[3] - A[0] * x[0],
        A[5] * x[3] - A[1] * x[0] - A[3] * x[1],
        -A[2] * x[0] - A[4] * x[1] - A[5] * x[2],
    )
    return _add_states(_add_states(x, _mix_state(x, coupling, PRECISION), 1.0), rotated, SIGN)


@triton.jit
def _run_steps(c, coupling, A, drive_gain, steps, PRECISION: tl.constexpr):
    """Return z after `steps` steps. `coupling` is the transpose of dt·J."""
    z = c
    for _ in range(steps):
        x = _scale_state(z, _compute_inverse_norms(z))
        z = _add_states(_apply_step_matrix(x, coupling, A, 1.0, PRECISION), c, drive_gain)
    return z


@triton.jit
def _compute_order_features(mixed, GROUPS: tl.constexpr):
    """Return the order parameters, followed by a 1 for the bias and by zeros."""
    groups = tl.arange(0, GROUP_TILE)[None, :]
    order = tl.sqrt(_compute_inner_products(mixed, mixed) + SQUARED_ORDER_EPS)
    return tl.where(groups < GROUPS, order, tl.where(groups == GROUPS, 1.0, 0.0))


@triton.jit
def _load_order_weight(output_weight, output_bias, columns, WIDTH: tl.constexpr, H: tl.constexpr, GROUPS: tl.constexpr):
    """Return the output weight of `_compute_order_features`, `(columns, GROUP_TILE)`."""
    groups = tl.arange(0, GROUP_TILE)
    weight = _load_tile(output_weight + 4 * H, columns, groups, WIDTH, GROUPS, 4 * H + GROUPS)
    return tl.where(groups[None, :] == GROUPS, tl.load(output_bias + columns, columns < WIDTH, 0.0)[:, None], weight)


@triton.jit
def _clip_input(u):
    return tl.minimum(tl.maximum(u, -INPUT_LIMIT), INPUT_LIMIT)


@triton.jit(do_not_specialize=["token_count", "steps"])
def compute_output(
    hidden, output, saved, input_weight, input_bias, J, Om, M, output_weight, output_bias,
    token_count, steps, drive_gain, coupling_gain, amplitude_gain, update_gain,
    WIDTH: tl.constexpr, H: tl.constexpr, GROUPS: tl.constexpr, H_TILE: tl.constexpr, PRECISION: tl.constexpr,
    TOKEN_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr, SAVE: tl.constexpr,
):  # fmt: skip
    """Axis 0 of the grid is over token tiles. Programs along axis 1 repeat the dynamics and share the readout."""
    first = tl.program_id(0).to(tl.int64) * TOKEN_TILE
    hidden, output, count = hidden + first * WIDTH, output + first * WIDTH, (token_count - first).to(tl.int32)
    tokens, tile, entries = tl.arange(0, TOKEN_TILE), tl.arange(0, WIDTH_TILE), tl.arange(0, 4 * H_TILE)
    oscillators, groups = tl.arange(0, H_TILE), tl.arange(0, GROUP_TILE)

    magnitudes = tl.zeros((TOKEN_TILE, WIDTH_TILE), tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        magnitudes += tl.abs(_load_tile(hidden, tokens, start + tile, count, WIDTH, WIDTH))
    scale = tl.maximum(tl.sum(magnitudes, 1) / WIDTH, MIN_INPUT_SCALE)

    c = tl.zeros((TOKEN_TILE, 4 * H_TILE), tl.float32)
    unclipped = tl.zeros((TOKEN_TILE, 4 * H_TILE), tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        u = _load_tile(hidden, tokens, start + tile, count, WIDTH, WIDTH) * (1.0 / scale)[:, None]
        weight = tl.trans(_load_tile(input_weight, entries, start + tile, 4 * H, WIDTH, WIDTH))
        c = _project(_clip_input(u), weight, c, PRECISION)
        if SAVE:
            unclipped = _project(tl.where(tl.abs(u) < INPUT_LIMIT, u, 0.0), weight, unclipped, PRECISION)
    c += tl.load(input_bias + entries, entries < 4 * H, 0.0)[None, :]
    if SAVE:
        saved += first * (8 * H + 4)
        _store_tile(saved, tokens, entries, count, 4 * H, 8 * H + 4, c)
        _store_tile(saved + 4 * H, tokens, entries, count, 4 * H, 8 * H + 4, unclipped)
        tl.store(saved + tokens * (8 * H + 4) + 8 * H, scale, tokens < count)

    coupling = tl.trans(_load_tile(J, oscillators, oscillators, H, H, H) * coupling_gain)
    A = _load_rotation(Om, oscillators, coupling_gain, H)
    z = _run_steps(_split_components(c), coupling, A, drive_gain, steps, PRECISION)
    mixing = tl.trans(_load_tile(M, groups, oscillators, GROUPS, H, H))
    order = _compute_order_features(_mix_state(_scale_state(z, _compute_inverse_norms(z)), mixing, PRECISION), GROUPS)
    features = _join_components(z) * amplitude_gain

    for start in range(tl.program_id(1) * WIDTH_TILE, WIDTH, tl.num_programs(1) * WIDTH_TILE):
        columns = start + tile
        state_weight = _load_tile(output_weight, columns, entries, WIDTH, 4 * H, 4 * H + GROUPS)
        order_weight = _load_order_weight(output_weight, output_bias, columns, WIDTH, H, GROUPS)
        update = _project(features, tl.trans(state_weight), tl.zeros((TOKEN_TILE, WIDTH_TILE), tl.float32), PRECISION)
        update = _project(order, tl.trans(order_weight), update, PRECISION)
        result = _load_tile(hidden, tokens, columns, count, WIDTH, WIDTH) + update * (scale * update_gain)[:, None]
        if output.dtype.element_ty == tl.float16:
            result = tl.clamp(result, -FLOAT16_MAX, FLOAT16_MAX, propagate_nan=tl.PropagateNan.ALL)
        _store_tile(output, tokens, columns, count, WIDTH, WIDTH, result)


@triton.jit
def _store_rotation_gradient(grad_Om, oscillators, gradient, ROW: tl.constexpr, COLUMN: tl.constexpr, H: tl.constexpr):
    tl.store(grad_Om + 16 * oscillators + 4 * ROW + COLUMN, gradient, oscillators < H)
    tl.store(grad_Om + 16 * oscillators + 4 * COLUMN + ROW, -gradient, oscillators < H)


@triton.jit(do_not_specialize=["token_count"])
def compute_feature_gradients(
    grad_output, workspace, output_weight, output_bias, token_count,
    WIDTH: tl.constexpr, H: tl.constexpr, GROUPS: tl.constexpr, H_TILE: tl.constexpr, PRECISION: tl.constexpr,
    TOKEN_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradients of the features to `workspace`, before their multiplication by `scale * update_gain`."""
    first = tl.program_id(0).to(tl.int64) * TOKEN_TILE
    grad_output, workspace = grad_output + first * WIDTH, workspace + first * (4 * H + GROUP_TILE + 4)
    count = (token_count - first).to(tl.int32)
    tokens, entries, groups = tl.arange(0, TOKEN_TILE), tl.arange(0, 4 * H_TILE), tl.arange(0, GROUP_TILE)
    grad_features = tl.zeros((TOKEN_TILE, 4 * H_TILE), tl.float32)
    grad_order = tl.zeros((TOKEN_TILE, GROUP_TILE), tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        columns = start + tl.arange(0, WIDTH_TILE)
        gradient = _load_tile(grad_output, tokens, columns, count, WIDTH, WIDTH)
        state_weight = _load_tile(output_weight, columns, entries, WIDTH, 4 * H, 4 * H + GROUPS)
        order_weight = _load_order_weight(output_weight, output_bias, columns, WIDTH, H, GROUPS)
        grad_features = _project(gradient, state_weight, grad_features, PRECISION)
        grad_order = _project(gradient, order_weight, grad_order, PRECISION)
    _store_tile(workspace, tokens, entries, count, 4 * H, 4 * H + GROUP_TILE + 4, grad_features)
    _store_tile(workspace + 4 * H, tokens, groups, count, GROUP_TILE, 4 * H + GROUP_TILE + 4, grad_order)


@triton.jit(do_not_specialize=["token_count", "steps"])
def compute_dynamics_gradients(
    saved, workspace, factors, partial_sums, J, Om, M,
    token_count, steps, drive_gain, coupling_gain, amplitude_gain, update_gain,
    H: tl.constexpr, GROUPS: tl.constexpr, H_TILE: tl.constexpr, PRECISION: tl.constexpr, TOKEN_TILE: tl.constexpr,
):  # fmt: skip
    """Write `factors`, the gradient of `scale`, and in one row of `partial_sums` those of the input bias, J, Om and M.

    It is a separate kernel because its registers suffice only for a small token tile, which the projections cannot use.
    """
    first = tl.program_id(0).to(tl.int64) * TOKEN_TILE
    saved, factors = saved + first * (8 * H + 4), factors + first * (8 * H + GROUP_TILE)
    workspace += first * (4 * H + GROUP_TILE + 4)
    partial_sums += tl.program_id(0).to(tl.int64) * H * (4 + H + 16 + GROUPS)
    count = (token_count - first).to(tl.int32)
    tokens, entries = tl.arange(0, TOKEN_TILE), tl.arange(0, 4 * H_TILE)
    oscillators, groups = tl.arange(0, H_TILE), tl.arange(0, GROUP_TILE)

    scale = tl.load(saved + tokens * (8 * H + 4) + 8 * H, tokens < count, 1.0)
    output_gain = (scale * update_gain)[:, None]
    c = _split_components(_load_tile(saved, tokens, entries, count, 4 * H, 8 * H + 4))
    coupling = _load_tile(J, oscillators, oscillators, H, H, H) * coupling_gain
    A = _load_rotation(Om, oscillators, coupling_gain, H)
    mixing = _load_tile(M, groups, oscillators, GROUPS, H, H)
    z = _run_steps(c, tl.trans(coupling), A, drive_gain, steps, PRECISION)
    inverse_norms = _compute_inverse_norms(z)
    x = _scale_state(z, inverse_norms)
    mixed = _mix_state(x, tl.trans(mixing), PRECISION)
    order, features = _compute_order_features(mixed, GROUPS), _join_components(z) * amplitude_gain
    _store_tile(factors + 4 * H, tokens, entries, count, 4 * H, 8 * H + GROUP_TILE, features * output_gain)
    _store_tile(factors + 8 * H, tokens, groups, count, GROUP_TILE, 8 * H + GROUP_TILE, order * output_gain)
    grad_features = _load_tile(workspace, tokens, entries, count, 4 * H, 4 * H + GROUP_TILE + 4)
    grad_order = _load_tile(workspace + 4 * H, tokens, groups, count, GROUP_TILE, 4 * H + GROUP_TILE + 4)
    grad_scale = update_gain * (tl.sum(grad_features * features, 1) + tl.sum(grad_order * order, 1))

    # `mixed` is zero beyond the order parameters, so only the division requires a guard.
    grad_mixed = _scale_state(mixed, grad_order * output_gain / tl.where(groups[None, :] < GROUPS, order, 1.0))
    grad_M = _sum_outer_products(grad_mixed, x, PRECISION)
    _store_tile(partial_sums + H * (4 + H + 16), groups, oscillators, GROUPS, H, H, grad_M)
    grad_z = _backpropagate_normalization(_mix_state(grad_mixed, mixing, PRECISION), x, inverse_norms)
    grad_z = _add_states(grad_z, _split_components(grad_features * output_gain), amplitude_gain)

    # Each step's input is recomputed from c, so that no memory depends on the step count.
    zeros, row = tl.zeros((TOKEN_TILE, H_TILE), tl.float32), tl.zeros((H_TILE,), tl.float32)
    grad_c, grad_A = (zeros, zeros, zeros, zeros), (row, row, row, row, row, row)
    grad_J = tl.zeros((H_TILE, H_TILE), tl.float32)
    for index in range(steps):
        z = _run_steps(c, tl.trans(coupling), A, drive_gain, steps - 1 - index, PRECISION)
        inverse_norms = _compute_inverse_norms(z)
        x = _scale_state(z, inverse_norms)
        grad_c = _add_states(grad_c, grad_z, drive_gain)
        grad_J += _sum_outer_products(grad_z, x, PRECISION)
        grad_A = (
            grad_A[0] + tl.sum(grad_z[0] * x[1] - grad_z[1] * x[0], 0),
            grad_A[1] + tl.sum(grad_z[0] * x[2] - grad_z[2] * x[0], 0),
            grad_A[2] + tl.sum(grad_z[0] * x[3] - grad_z[3] * x[0], 0),
            grad_A[3] + tl.sum(grad_z[1] * x[2] - grad_z[2] * x[1], 0),
            grad_A[4] + tl.sum(grad_z[1] * x[3] - grad_z[3] * x[1], 0),
            grad_A[5] + tl.sum(grad_z[2] * x[3] - grad_z[3] * x[2], 0),
        )
        grad_x = _apply_step_matrix(grad_z, coupling, A, -1.0, PRECISION)
        grad_z = _backpropagate_normalization(grad_x, x, inverse_norms)
    grad_drive = _join_components(_add_states(grad_c, grad_z, 1.0))

    _store_tile(factors, tokens, entries, count, 4 * H, 8 * H + GROUP_TILE, grad_drive)
    tl.store(partial_sums + entries, tl.sum(grad_drive, 0), entries < 4 * H)
    _store_tile(partial_sums + 4 * H, oscillators, oscillators, H, H, H, grad_J * coupling_gain)
    grad_Om = partial_sums + H * (4 + H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[0] * coupling_gain, 0, 1, H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[1] * coupling_gain, 0, 2, H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[2] * coupling_gain, 0, 3, H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[3] * coupling_gain, 1, 2, H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[4] * coupling_gain, 1, 3, H)
    _store_rotation_gradient(grad_Om, oscillators, grad_A[5] * coupling_gain, 2, 3, H)
    for diagonal in tl.static_range(4):
        tl.store(grad_Om + 16 * oscillators + 5 * diagonal, row, oscillators < H)

    unclipped = _load_tile(saved + 4 * H, tokens, entries, count, 4 * H, 8 * H + 4)
    grad_scale -= tl.sum(grad_drive * unclipped, 1) / scale
    grad_scale = tl.where(scale > MIN_INPUT_SCALE, grad_scale, 0.0)
    tl.store(workspace + tokens * (4 * H + GROUP_TILE + 4) + 4 * H + GROUP_TILE, grad_scale, tokens < count)


@triton.jit(do_not_specialize=["token_count"])
def compute_projection_gradients(
    hidden, grad_output, grad_hidden, saved, workspace, factors, partial_sums, input_weight, token_count,
    WIDTH: tl.constexpr, H: tl.constexpr, GROUPS: tl.constexpr, H_TILE: tl.constexpr, PRECISION: tl.constexpr,
    TOKEN_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradients of the hidden states, the input weight, the output weight and the output bias.

    Axis 0 of the grid is over width tiles. Each index along axis 1 sums some token tiles into one row of
    `partial_sums`. Unlike atomic additions, that is deterministic.
    """
    tokens, entries, groups = tl.arange(0, TOKEN_TILE), tl.arange(0, 4 * H_TILE), tl.arange(0, GROUP_TILE)
    columns = tl.program_id(0) * WIDTH_TILE + tl.arange(0, WIDTH_TILE)
    weight = _load_tile(input_weight, entries, columns, 4 * H, WIDTH, WIDTH)
    grad_input = tl.zeros((WIDTH_TILE, 4 * H_TILE), tl.float32)
    grad_state = tl.zeros((WIDTH_TILE, 4 * H_TILE), tl.float32)
    grad_order = tl.zeros((WIDTH_TILE, GROUP_TILE), tl.float32)
    for start in range(tl.program_id(1) * TOKEN_TILE, token_count, tl.num_programs(1) * TOKEN_TILE):
        first, count = tl.cast(start, tl.int64), token_count - start
        inverse_scale = 1.0 / tl.load(saved + (first + tokens) * (8 * H + 4) + 8 * H, tokens < count, 1.0)[:, None]
        grad_scale = tl.load(workspace + (first + tokens + 1) * (4 * H + GROUP_TILE + 4) - 4, tokens < count, 0.0)
        u = _load_tile(hidden + first * WIDTH, tokens, columns, count, WIDTH, WIDTH) * inverse_scale
        gradient = _load_tile(grad_output + first * WIDTH, tokens, columns, count, WIDTH, WIDTH)
        tile_factors = factors + first * (8 * H + GROUP_TILE)
        grad_drive = _load_tile(tile_factors, tokens, entries, count, 4 * H, 8 * H + GROUP_TILE)
        features = _load_tile(tile_factors + 4 * H, tokens, entries, count, 4 * H, 8 * H + GROUP_TILE)
        order = _load_tile(tile_factors + 8 * H, tokens, groups, count, GROUP_TILE, 8 * H + GROUP_TILE)
        grad_input = _project(tl.trans(_clip_input(u)), grad_drive, grad_input, PRECISION)
        grad_state = _project(tl.trans(gradient), features, grad_state, PRECISION)
        grad_order = _project(tl.trans(gradient), order, grad_order, PRECISION)

        grad_u = _project(grad_drive, weight, tl.zeros((TOKEN_TILE, WIDTH_TILE), tl.float32), PRECISION)
        gradient += tl.where(tl.abs(u) < INPUT_LIMIT, grad_u * inverse_scale, 0.0)
        gradient += tl.where(u > 0, 1.0, tl.where(u < 0, -1.0, 0.0)) * (grad_scale / WIDTH)[:, None]
        _store_tile(grad_hidden + first * WIDTH, tokens, columns, count, WIDTH, WIDTH, gradient)

    partial_sums += tl.program_id(1).to(tl.int64) * WIDTH * (8 * H + GROUPS + 1)
    _store_tile(partial_sums, entries, columns, 4 * H, WIDTH, WIDTH, tl.trans(grad_input))
    _store_tile(partial_sums + 4 * H * WIDTH, columns, entries, WIDTH, 4 * H, 4 * H + GROUPS, grad_state)
    _store_tile(partial_sums + 4 * H * WIDTH + 4 * H, columns, groups, WIDTH, GROUPS, 4 * H + GROUPS, grad_order)
    grad_bias = tl.sum(tl.where(groups[None, :] == GROUPS, grad_order, 0.0), 1)
    tl.store(partial_sums + WIDTH * (8 * H + GROUPS) + columns, grad_bias, columns < WIDTH)
