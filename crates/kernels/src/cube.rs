//! The GPU backends, on the reference operations.

use burn_cubecl::{BoolElement, CubeBackend, CubeRuntime};

use crate::Kernels;

impl<R: CubeRuntime, BT: BoolElement> Kernels for CubeBackend<R, f32, i32, BT> {}
