//! The CUDA driver, NVRTC and NVML, loaded at run time.
