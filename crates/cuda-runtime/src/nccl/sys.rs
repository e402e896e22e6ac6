//! What is used of `nccl.h`. `cargo xtask gpu-check` holds these declarations to that header.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::c_void;

use libloading::Library;

use crate::functions::functions;

pub const ncclSuccess: i32 = 0;
pub const ncclInProgress: i32 = 7;
pub const ncclSum: i32 = 0;
pub const ncclUint8: i32 = 1;
pub const ncclFloat32: i32 = 7;

/// A communicator, or a stream.
pub type Opaque = *mut c_void;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct UniqueId {
    pub internal: [u8; 128],
}

functions! {
    ncclGetVersion(*mut i32);
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRank(*mut Opaque, i32, UniqueId, i32);
    ncclCommGetAsyncError(Opaque, *mut i32);
    ncclCommAbort(Opaque);
    ncclAllReduce(u64, u64, usize, i32, i32, Opaque, Opaque);
    ncclAllGather(u64, u64, usize, i32, Opaque, Opaque);
}
