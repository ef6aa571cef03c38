"""torchvision's steps with the same bits, sooner: JPEG decoding, kernels, and what puts them in the steps' place."""
