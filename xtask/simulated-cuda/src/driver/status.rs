//! `CUresult`, and the checks that every call begins with.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::card::{Card, card};

/// Where a call writes a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

pub const SUCCESS: i32 = 0;
pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
pub const INVALID_CONTEXT: i32 = 201;
pub const NO_BINARY_FOR_GPU: i32 = 209;
pub const INVALID_PTX: i32 = 218;
pub const UNSUPPORTED_PTX_VERSION: i32 = 222;
pub const INVALID_HANDLE: i32 = 400;
pub const ILLEGAL_STATE: i32 = 401;
pub const NOT_FOUND: i32 = 500;
pub const NOT_READY: i32 = 600;
pub const ILLEGAL_ADDRESS: i32 = 700;
const SYSTEM_DRIVER_MISMATCH: i32 = 803;
pub const CAPTURE_UNSUPPORTED: i32 = 900;
pub const CAPTURE_INVALIDATED: i32 = 901;

thread_local! {
    /// This thread's current context, or zero.
    pub static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

/// Does a call's work, unless there has been a fault.
pub fn call_while_capturing(work: impl FnOnce(&mut Card) -> Result<(), i32>) -> i32 {
    let card = &mut *card();
    if card.fault.is_some() { ILLEGAL_ADDRESS } else { work(card).err().unwrap_or(SUCCESS) }
}

/// For a call that spoils this thread's capture, if there is one.
pub fn call(work: impl FnOnce(&mut Card) -> Result<(), i32>) -> i32 {
    call_while_capturing(|card| match &mut card.capture {
        Some(capture) if capture.thread == std::thread::current().id() => {
            capture.tasks = None;
            Err(CAPTURE_UNSUPPORTED)
        }
        _ => work(card),
    })
}

/// For a call that has no stream to tell it the context.
pub fn call_in_context(work: impl FnOnce(&mut Card) -> Result<(), i32>) -> i32 {
    if CONTEXT.get() == 0 { INVALID_CONTEXT } else { call(work) }
}

pub fn call_on(stream: usize, work: impl FnOnce(&mut Card) -> Result<(), i32>) -> i32 {
    call(|card| card.order.end_of(stream).ok_or(INVALID_HANDLE).and_then(|_| work(card)))
}

pub fn require(holds: bool) -> Result<(), i32> {
    holds.then_some(()).ok_or(INVALID_VALUE)
}

fn describe(status: i32) -> [&'static CStr; 2] {
    match status {
        SUCCESS => [c"CUDA_SUCCESS", c"no error"],
        OUT_OF_MEMORY => [c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
        NO_DEVICE => [c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected"],
        SYSTEM_DRIVER_MISMATCH => [c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", c"the driver's parts do not match"],
        INVALID_CONTEXT => [c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context"],
        NO_BINARY_FOR_GPU => [c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image suits the device"],
        INVALID_PTX => [c"CUDA_ERROR_INVALID_PTX", c"a PTX JIT compilation failed"],
        UNSUPPORTED_PTX_VERSION => {
            [c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver"]
        }
        INVALID_HANDLE => [c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle"],
        ILLEGAL_STATE => {
            [c"CUDA_ERROR_ILLEGAL_STATE", c"the operation cannot be performed in the present state"]
        }
        CAPTURE_UNSUPPORTED => [c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted during a capture"],
        CAPTURE_INVALIDATED => {
            [c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error spoilt the capture"]
        }
        NOT_FOUND => [c"CUDA_ERROR_NOT_FOUND", c"named symbol not found"],
        NOT_READY => [c"CUDA_ERROR_NOT_READY", c"device not ready"],
        ILLEGAL_ADDRESS => [c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered"],
        _ => [c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"],
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: i32, text: Out<'_, *const c_char>) -> i32 {
    text.write(describe(status)[0].as_ptr());
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: i32, text: Out<'_, *const c_char>) -> i32 {
    text.write(describe(status)[1].as_ptr());
    SUCCESS
}
