"""The kernels compile, without a GPU, within the shared memory of each architecture."""

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from kuramoto_hf.ops import triton_kernels  # noqa: E402
from kuramoto_hf.ops.triton_launch import get_constants  # noqa: E402

SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227}
KERNELS = {
    "decode": triton_kernels.compute_output,
    "forward": triton_kernels.compute_output,
    "features": triton_kernels.compute_feature_gradients,
    "dynamics": triton_kernels.compute_dynamics_gradients,
    "projections": triton_kernels.compute_projection_gradients,
}
HIDDEN_POINTERS = "hidden", "output", "grad_output", "grad_hidden"


def compile_kernel(name, capability, dtype, precision, width=2048, H=32):
    kernel, constants = KERNELS[name], get_constants(name, width, H, 2, precision)
    options = {option: constants.pop(option) for option in ("num_warps", "num_stages")}
    constants |= {"decode": {"SAVE": False, "saved": None}, "forward": {"SAVE": True}}.get(name, {})
    types = dict.fromkeys(HIDDEN_POINTERS, f"*{dtype}") | {"factors": "*bf16" if precision == "bf16" else "*fp32"}
    types |= {"token_count": "i32", "steps": "i32"} | dict.fromkeys(constants, "constexpr")
    signature = {each: types.get(each, "fp32" if each.endswith("_gain") else "*fp32") for each in kernel.arg_names}
    # At run time the pointers are aligned, which enables vectorized and pipelined loads.
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        ("bf16", "bf16"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("fp32", "tf32x3"), ("fp32", "bf16"), ("fp16", "tf32")]
        ),
    ],
)
def test_kernel_fits_shared_memory(name, capability, dtype, precision):
    kernel = compile_kernel(name, capability, dtype, precision)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 1024 * SHARED_MEMORY_KIB[capability]
