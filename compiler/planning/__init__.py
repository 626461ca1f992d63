"""From Kernels to a Plan: devices, steps, buffers and memory."""
