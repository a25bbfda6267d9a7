"""Float32 kernels in C, each beside a plain torch twin. Nothing here imports SGLang."""
