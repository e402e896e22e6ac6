//! A CubeCL runtime for CUDA.
