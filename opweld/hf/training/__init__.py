"""A decoder's calls in training: each layer is compiled by itself, and the output layer with its loss.

Equal layers then share one compilation, for any length. Hooks on a layer, such as FSDP's, stay outside it, and autograd
adds each layer's gradients to the accumulated ones before it makes the next one's.
"""
