//! The library's entry points. Each is as unsafe as its namesake.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::algorithm::{self, Algorithm};
use super::multiply::Product;
use super::problem::{Description, Layout, Preference, Problem, Refusal, supported, valid};
use super::sys::*;
use crate::card::{Task, card};
use crate::order::Use;
use crate::settings::SETTINGS;

pub const HANDLE: usize = 0xb1a5;
const NULL: Refusal = (CUBLAS_STATUS_INVALID_VALUE, "a pointer is null");

fn status(work: impl FnOnce() -> Result<(), Refusal>) -> i32 {
    let Err((status, reason)) = work() else { return CUBLAS_STATUS_SUCCESS };
    eprintln!("simulated cuBLASLt: {reason}");
    status
}

fn create<T>(result: &mut MaybeUninit<T>, value: T) -> i32 {
    result.write(value);
    CUBLAS_STATUS_SUCCESS
}

/// # Safety
/// `value` must be null, or have `size` bytes. `T` is an integer.
unsafe fn set<T>(field: &mut T, value: *const c_void, size: usize) -> Result<(), Refusal> {
    valid(!value.is_null() && size == size_of::<T>(), "an attribute's value has the wrong size")?;
    // SAFETY: it has a `T`'s bytes, and any bytes make an integer.
    *field = unsafe { value.cast::<T>().read_unaligned() };
    Ok(())
}

fn problem(
    handle: usize,
    description: Option<&Description>,
    layouts: [Option<&Layout>; 4],
) -> Result<Problem, Refusal> {
    (handle == HANDLE).then_some(()).ok_or((CUBLAS_STATUS_NOT_INITIALIZED, "that is no handle"))?;
    let (Some(description), [Some(a), Some(b), Some(c), Some(d)]) = (description, layouts) else {
        return Err(NULL);
    };
    Problem::new(description, [a, b, c, d], SETTINGS.capability)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_100
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: &mut MaybeUninit<usize>) -> i32 {
    create(handle, HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(_handle: usize) -> i32 {
    CUBLAS_STATUS_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(
    description: &mut MaybeUninit<Box<Description>>,
    compute_type: i32,
    scale_type: i32,
) -> i32 {
    create(description, Box::new(Description::new(compute_type, scale_type)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    description: Option<&mut Description>,
    attribute: i32,
    value: *const c_void,
    size: usize,
) -> i32 {
    status(|| {
        let description = description.ok_or(NULL)?;
        // SAFETY: the caller gives `size` bytes.
        unsafe {
            match attribute {
                CUBLASLT_MATMUL_DESC_TRANSA => set(&mut description.operations[0], value, size),
                CUBLASLT_MATMUL_DESC_TRANSB => set(&mut description.operations[1], value, size),
                CUBLASLT_MATMUL_DESC_EPILOGUE => set(&mut description.epilogue, value, size),
                CUBLASLT_MATMUL_DESC_BIAS_POINTER => set(&mut description.bias, value, size),
                CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE => set(&mut description.bias_type, value, size),
                _ => valid(false, "this attribute is not simulated"),
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(_description: Option<Box<Description>>) -> i32 {
    CUBLAS_STATUS_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: &mut MaybeUninit<Box<Layout>>,
    data_type: i32,
    rows: u64,
    columns: u64,
    leading: i64,
) -> i32 {
    create(layout, Box::new(Layout { data_type, rows, columns, leading }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(_layout: Option<Box<Layout>>) -> i32 {
    CUBLAS_STATUS_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: &mut MaybeUninit<Box<Preference>>) -> i32 {
    let reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    create(preference, Box::new(Preference { workspace_bytes: 0, reductions, alignments: [256; 4] }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    preference: Option<&mut Preference>,
    attribute: i32,
    value: *const c_void,
    size: usize,
) -> i32 {
    status(|| {
        let Preference { workspace_bytes, reductions, alignments } = preference.ok_or(NULL)?;
        // SAFETY: the caller gives `size` bytes.
        unsafe {
            match attribute {
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES => set(workspace_bytes, value, size),
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK => set(reductions, value, size),
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES => set(&mut alignments[0], value, size),
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES => set(&mut alignments[1], value, size),
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES => set(&mut alignments[2], value, size),
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES => set(&mut alignments[3], value, size),
                _ => valid(false, "this attribute is not simulated"),
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(_preference: Option<Box<Preference>>) -> i32 {
    CUBLAS_STATUS_SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: usize,
    description: Option<&Description>,
    a: Option<&Layout>,
    b: Option<&Layout>,
    c: Option<&Layout>,
    d: Option<&Layout>,
    preference: Option<&Preference>,
    wanted: i32,
    results: *mut cublasLtMatmulHeuristicResult_t,
    found: &mut MaybeUninit<i32>,
) -> i32 {
    found.write(0);
    status(|| {
        valid(wanted > 0 && !results.is_null(), "no algorithm was asked for")?;
        let is_wrong = |place| SETTINGS.wrong.as_ref().is_some_and(|wrong| wrong == "all" || place == 0);
        let offers = algorithm::offers(
            &problem(handle, description, [a, b, c, d])?,
            preference.ok_or(NULL)?,
            is_wrong,
        );
        supported(!offers.is_empty(), "no algorithm suits the preference")?;
        let count = *found.write(wanted.min(offers.len() as i32));
        // SAFETY: the caller has room for `wanted`.
        unsafe { results.copy_from_nonoverlapping(offers.as_ptr(), count as usize) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasLtMatmul(
    handle: usize,
    description: Option<&Description>,
    alpha: Option<&f32>,
    a: u64,
    a_layout: Option<&Layout>,
    b: u64,
    b_layout: Option<&Layout>,
    beta: Option<&f32>,
    c: u64,
    c_layout: Option<&Layout>,
    d: u64,
    d_layout: Option<&Layout>,
    offer: Option<&cublasLtMatmulAlgo_t>,
    workspace: u64,
    workspace_bytes: usize,
    stream: usize,
) -> i32 {
    status(|| {
        let problem = &problem(handle, description, [a_layout, b_layout, c_layout, d_layout])?;
        let (&alpha, &beta) = alpha.zip(beta).ok_or(NULL)?;
        valid(![a, b, d].contains(&0) && (c != 0 || beta == 0.0) && problem.bias != Some(0), NULL.1)?;
        valid(
            c != d || problem.matrices[2].leading == problem.matrices[3].leading,
            "C is D, in another layout",
        )?;
        valid(workspace.is_multiple_of(256), "the workspace is not aligned to 256 bytes")?;
        valid(workspace != 0 || workspace_bytes == 0, NULL.1)?;
        let (algorithm, is_wrong) = Algorithm::read(offer.ok_or(NULL)?, problem)?;
        algorithm.check(problem, [a, b, c, d], workspace_bytes as u64)?;

        let (half, depth) = (problem.depth / 2, problem.depth);
        let ends = match algorithm.reduction {
            _ if is_wrong => vec![0, half],
            CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE => vec![0, half, depth],
            _ => vec![0, depth],
        };
        let parts = ends.windows(2).map(|ends| ends[0]..ends[1]).collect();
        let workspace = Use::new(workspace, algorithm.workspace_bytes(problem), true);
        let product = Product { problem: *problem, addresses: [a, b, c, d], workspace, alpha, beta, parts };

        let card = &mut *card();
        if card.fault.is_some() || card.order.end_of(stream).is_none() {
            return Err((CUBLAS_STATUS_EXECUTION_FAILED, "the card has failed, or that is no stream"));
        }
        card.launch(
            stream,
            Task { name: "cublasLtMatmul".into(), run: Arc::new(move |global, _| product.run(global)) },
        );
        Ok(())
    })
}
