"""Turns the gradient of the masks from `softmax_taps` into that of their logits."""

from numba import cuda

from numbadcn.cuda.kernels.backward.softmax_taps import index_of
from numbadcn.cuda.kernels.floats import narrow, unity
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def softmax_slopes(masks: Value, grad_masks: Value, grad_logits: Value) -> None:
    for number in range(cuda.grid(1), masks.size // masks.shape[4], cuda.gridsize(1)):
        index = index_of(masks, number)
        mask, grad, target = masks[index], grad_masks[index], grad_logits[index]
        mean = unity(masks) - unity(masks)
        for tap in range(len(mask)):
            mean += mask[tap] * grad[tap]
        for tap in range(len(mask)):
            target[tap] = narrow(mask[tap] * (grad[tap] - mean), grad_logits)
