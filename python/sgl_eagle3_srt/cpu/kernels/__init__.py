"""Float32 kernels in C, each beside a plain torch reference. Nothing here imports SGLang."""
