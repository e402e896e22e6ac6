//! A started cuBLASLt, and its descriptions of one product.
//!
//! Its matrices are column-major, so it sees each of ours transposed, and computes `outputᵀ = weight·xᵀ`.

use std::ptr;

use super::sys::{self, Algorithm, Functions, Heuristic, Opaque};
use super::{Addresses, Element, Product, Storage};
use crate::driver::{Address, RawStream, Result};
use crate::toolkit::BlasLibrary;

/// How many of the heuristic's algorithms are tried, in its order.
const CANDIDATES: usize = 4;

#[derive(Debug)]
pub(super) struct Library {
    functions: Functions,
    handle: Opaque,
    workspace: Address,
    workspace_bytes: usize,
}

// SAFETY: cuBLASLt's handle may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: the same.
unsafe impl Sync for Library {}

fn check(status: i32, doing: &str) -> Result {
    match status {
        sys::CUBLAS_STATUS_SUCCESS => Ok(()),
        _ => Err(format!("cuBLASLt's status was {status} while {doing}")),
    }
}

/// One of the library's objects, which is destroyed with this.
struct Owned(Opaque, unsafe extern "C" fn(Opaque) -> i32);

impl Owned {
    fn new(
        destroy: unsafe extern "C" fn(Opaque) -> i32,
        create: impl FnOnce(*mut Opaque) -> i32,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(create(&raw mut object), "describing a product").map(|()| Self(object, destroy))
    }

    /// # Safety
    /// `set` must be this kind of object's, and `T` the attribute's type.
    unsafe fn set<T>(
        &self,
        set: unsafe extern "C" fn(Opaque, i32, *const std::ffi::c_void, usize) -> i32,
        attribute: i32,
        value: T,
    ) -> Result {
        // SAFETY: the library copies the value, whose size it is told.
        check(
            unsafe { set(self.0, attribute, (&raw const value).cast(), size_of::<T>()) },
            "describing a product",
        )
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object was made by the function that matches this one, and is used no more.
        unsafe { self.1(self.0) };
    }
}

impl Library {
    /// `workspace` must stay reserved for it.
    pub fn start(found: BlasLibrary, workspace: Address, workspace_bytes: usize) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `BlasLibrary` found it by name, and it gave its version.
        let functions = unsafe { Functions::load(found.library) }.map_err(|error| error.to_string())?;
        // SAFETY: the pointer is to a live handle.
        check(unsafe { (functions.cublasLtCreate)(&raw mut handle) }, "starting")?;
        Ok(Self { functions, handle, workspace, workspace_bytes })
    }

    /// The operation, and the layouts of the weight, `x` and the output.
    fn describe(&self, product: &Product, bias: Address) -> Result<[Owned; 4]> {
        let (functions, Product { rows, depth, columns, .. }) = (&self.functions, *product);
        let layout = |storage: Storage, [height, width]: [usize; 2]| {
            let kind = match storage.element {
                Element::F32 => sys::CUDA_R_32F,
                Element::F16 => sys::CUDA_R_16F,
                Element::Bf16 => sys::CUDA_R_16BF,
            };
            // SAFETY: `Owned` gives a pointer to a live handle.
            Owned::new(functions.cublasLtMatrixLayoutDestroy, |layout| unsafe {
                (functions.cublasLtMatrixLayoutCreate)(
                    layout,
                    kind,
                    height as u64,
                    width as u64,
                    storage.stride as i64,
                )
            })
        };
        // SAFETY: the same.
        let operation = Owned::new(functions.cublasLtMatmulDescDestroy, |operation| unsafe {
            (functions.cublasLtMatmulDescCreate)(operation, sys::CUBLAS_COMPUTE_32F, sys::CUDA_R_32F)
        })?;
        let (turn, weight) = match product.transposes_weight {
            true => (sys::CUBLAS_OP_T, [depth, columns]),
            false => (sys::CUBLAS_OP_N, [columns, depth]),
        };
        // SAFETY: these are the attributes' types in the header.
        unsafe {
            let set = functions.cublasLtMatmulDescSetAttribute;
            operation.set(set, sys::CUBLASLT_MATMUL_DESC_TRANSA, turn)?;
            if product.has_bias {
                operation.set(set, sys::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::CUBLASLT_EPILOGUE_BIAS)?;
                operation.set(set, sys::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
        }
        let (x, output) = (layout(product.x, [depth, rows])?, layout(product.output, [columns, rows])?);
        Ok([operation, layout(product.weight, weight)?, x, output])
    }

    /// The algorithms that take `product`, the likely fastest first. None is timed, so that every run makes the same
    /// choice, and none keeps a partial sum in less than f32.
    pub fn algorithms(&self, product: &Product, bias: Address) -> Result<Vec<Algorithm>> {
        let (functions, [operation, weight, x, output]) = (&self.functions, self.describe(product, bias)?);
        let (mut found, mut count) = ([Heuristic::default(); CANDIDATES], 0);
        // SAFETY: the attributes have the header's types, and the list has room for as many as are asked for.
        unsafe {
            let wishes = Owned::new(functions.cublasLtMatmulPreferenceDestroy, |wishes| {
                (functions.cublasLtMatmulPreferenceCreate)(wishes)
            })?;
            let set = functions.cublasLtMatmulPreferenceSetAttribute;
            wishes.set(set, sys::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, self.workspace_bytes as u64)?;
            for (attribute, value) in [
                (
                    sys::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    sys::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                ),
                (sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.weight.alignment),
                (sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.x.alignment),
                (sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product.output.alignment),
                (sys::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product.output.alignment),
            ] {
                wishes.set(set, attribute, value)?;
            }
            let (list, asked) = (found.as_mut_ptr(), CANDIDATES as i32);
            let status = (functions.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                operation.0,
                weight.0,
                x.0,
                output.0,
                output.0,
                wishes.0,
                asked,
                list,
                &raw mut count,
            );
            check(status, "choosing an algorithm")?;
        }
        let usable = found.iter().take(count as usize).filter(|it| it.state == sys::CUBLAS_STATUS_SUCCESS);
        Ok(usable.map(|it| it.algo).collect())
    }

    /// Queues the product, added to what the output holds if `accumulates`.
    ///
    /// # Safety
    /// The addresses must hold matrices as `product` describes them.
    pub unsafe fn multiply(
        &self,
        (product, algorithm): (&Product, &Algorithm),
        at: Addresses,
        accumulates: bool,
        stream: RawStream,
    ) -> Result {
        let [operation, weight, x, output] = self.describe(product, at.bias)?;
        let (alpha, beta) = (1.0, if accumulates { 1.0 } else { 0.0 });
        // SAFETY: the caller vouches for the matrices, and only this stream uses the workspace.
        let status = unsafe {
            (self.functions.cublasLtMatmul)(
                self.handle,
                operation.0,
                &alpha,
                at.weight,
                weight.0,
                at.x,
                x.0,
                &beta,
                at.output,
                output.0,
                at.output,
                output.0,
                algorithm,
                self.workspace,
                self.workspace_bytes,
                stream.0.cast(),
            )
        };
        check(status, "multiplying")
    }
}
