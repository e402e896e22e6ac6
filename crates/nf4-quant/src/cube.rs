//! The GPU backends, on the reference operations.

use burn_cubecl::{BoolElement, CubeBackend, CubeRuntime};

use crate::Nf4Backend;

impl<R: CubeRuntime, BT: BoolElement> Nf4Backend for CubeBackend<R, f32, i32, BT> {}
