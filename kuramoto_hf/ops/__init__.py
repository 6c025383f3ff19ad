"""The equations, the step loop and the kernels, as functions of tensors."""
