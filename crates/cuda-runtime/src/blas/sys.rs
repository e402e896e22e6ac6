//! What is used of `cublasLt.h`. `cargo xtask gpu-check` holds these declarations to that header.

#![allow(non_snake_case)]

use std::ffi::c_void;

use libloading::Library;

use crate::functions::functions;

pub const CUBLAS_STATUS_SUCCESS: i32 = 0;
pub const CUBLAS_OP_N: i32 = 0;
pub const CUBLAS_OP_T: i32 = 1;
pub const CUBLAS_COMPUTE_32F: i32 = 68;
pub const CUDA_R_32F: i32 = 0;
pub const CUDA_R_16F: i32 = 2;
pub const CUDA_R_16BF: i32 = 14;
pub const CUBLASLT_MATMUL_DESC_TRANSA: i32 = 3;
pub const CUBLASLT_MATMUL_DESC_EPILOGUE: i32 = 7;
pub const CUBLASLT_MATMUL_DESC_BIAS_POINTER: i32 = 8;
pub const CUBLASLT_EPILOGUE_BIAS: u32 = 4;
pub const CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: i32 = 1;
pub const CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: i32 = 3;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: i32 = 5;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: i32 = 6;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: i32 = 7;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: i32 = 8;
pub const CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// Any of the library's opaque pointers, or a stream.
pub type Opaque = *mut c_void;

/// `cublasLtMatmulAlgo_t`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Algorithm {
    pub data: [u64; 8],
}

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Heuristic {
    pub algo: Algorithm,
    pub workspaceSize: usize,
    pub state: i32,
    pub wavesCount: f32,
    pub reserved: [i32; 4],
}

functions! {
    cublasLtCreate(*mut Opaque);
    cublasLtMatmulDescCreate(*mut Opaque, i32, i32);
    cublasLtMatmulDescSetAttribute(Opaque, i32, *const c_void, usize);
    cublasLtMatmulDescDestroy(Opaque);
    cublasLtMatrixLayoutCreate(*mut Opaque, i32, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(Opaque);
    cublasLtMatmulPreferenceCreate(*mut Opaque);
    cublasLtMatmulPreferenceSetAttribute(Opaque, i32, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Opaque);
    cublasLtMatmulAlgoGetHeuristic(Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, Opaque, i32, *mut Heuristic, *mut i32);
    cublasLtMatmul(Opaque, Opaque, *const f32, u64, Opaque, u64, Opaque, *const f32, u64, Opaque, u64, Opaque, *const Algorithm, u64, usize, Opaque);
}
