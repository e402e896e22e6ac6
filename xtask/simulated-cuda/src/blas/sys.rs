//! What `cublasLt.h` declares. `cargo xtask gpu-check` holds this file and `entry.rs` to that header.

#![allow(non_camel_case_types)]

pub const CUBLAS_STATUS_SUCCESS: i32 = 0;
pub const CUBLAS_STATUS_NOT_INITIALIZED: i32 = 1;
pub const CUBLAS_STATUS_INVALID_VALUE: i32 = 7;
pub const CUBLAS_STATUS_EXECUTION_FAILED: i32 = 13;
pub const CUBLAS_STATUS_NOT_SUPPORTED: i32 = 15;

pub const CUDA_R_32F: i32 = 0;
pub const CUDA_R_16F: i32 = 2;
pub const CUDA_R_16BF: i32 = 14;
pub const CUBLAS_COMPUTE_32F: i32 = 68;
pub const CUBLAS_OP_N: u32 = 0;
pub const CUBLAS_OP_T: u32 = 1;

pub const CUBLASLT_MATMUL_DESC_TRANSA: i32 = 3;
pub const CUBLASLT_MATMUL_DESC_TRANSB: i32 = 4;
pub const CUBLASLT_MATMUL_DESC_EPILOGUE: i32 = 7;
pub const CUBLASLT_MATMUL_DESC_BIAS_POINTER: i32 = 8;
pub const CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: i32 = 26;
pub const CUBLASLT_EPILOGUE_DEFAULT: u32 = 1;
pub const CUBLASLT_EPILOGUE_BIAS: u32 = 4;

pub const CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: i32 = 1;
pub const CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: i32 = 3;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: i32 = 5;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: i32 = 6;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: i32 = 7;
pub const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: i32 = 8;
pub const CUBLASLT_REDUCTION_SCHEME_NONE: u32 = 0;
pub const CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
pub const CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE: u32 = 4;
pub const CUBLASLT_REDUCTION_SCHEME_MASK: u32 = 7;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct cublasLtMatmulAlgo_t {
    pub data: [u64; 8],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct cublasLtMatmulHeuristicResult_t {
    pub algo: cublasLtMatmulAlgo_t,
    pub workspaceSize: usize,
    pub state: i32,
    pub wavesCount: f32,
    pub reserved: [i32; 4],
}
