//! What the card says of itself, its context, and the profiler's range.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::status::{CONTEXT, INVALID_VALUE, Out, SUCCESS};
use crate::card::card;
use crate::settings::SETTINGS;

/// The shared memory that a block has without asking.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// By `CUdevice_attribute`.
fn attribute(attribute: i32) -> usize {
    let limits = SETTINGS.limits();
    match attribute {
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX as usize,
        6 | 7 => 65_535,
        8 => DEFAULT_SHARED_BYTES,
        10 => 32,
        12 | 82 => 1 << 16,
        14 => 512,
        16 => limits.multiprocessors,
        39 => limits.threads,
        75 => SETTINGS.capability / 10,
        76 => SETTINGS.capability % 10,
        81 => limits.shared_bytes + if SETTINGS.capability < 80 { 0 } else { 1 << 10 },
        97 => limits.shared_bytes,
        115 => 1,
        _ => 0,
    }
}

static RETAINED: OnceLock<usize> = OnceLock::new();

/// A context is its card's number plus one.
fn retain(ordinal: usize) -> usize {
    assert_eq!(*RETAINED.get_or_init(|| ordinal), ordinal, "a process uses one card");
    ordinal + 1
}

/// The card whose context this thread has.
pub fn current_card() -> Option<usize> {
    CONTEXT.get().checked_sub(1)
}

/// Entry points that only write a value through their first argument.
macro_rules! answers {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(result: Out<'_, $result>, $($argument: $kind),*) -> i32 {
            result.write($value);
            SUCCESS
        }
    )*};
}

answers! {
    cuDriverGetVersion() -> i32 = SETTINGS.driver as i32;
    cuDeviceGetCount() -> i32 = SETTINGS.cards as i32;
    cuDeviceGetUuid_v2(ordinal: i32) -> [i32; 4] = [ordinal; 4];
    cuDeviceGet(ordinal: i32) -> i32 = ordinal;
    cuDeviceGetName() -> [u8; 15] = *b"simulated card\0";
    cuDeviceGetAttribute(wanted: i32) -> i32 = attribute(wanted) as i32;
    cuDeviceTotalMem_v2() -> usize = SETTINGS.total_bytes;
    cuDevicePrimaryCtxRetain(ordinal: i32) -> usize = retain(ordinal as usize);
    cuDeviceGetDefaultMemPool() -> usize = 1;
    cuCtxGetCurrent() -> usize = CONTEXT.get();
}

/// Entry points that have nothing to do here.
macro_rules! idle {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            SUCCESS
        }
    )*};
}

idle! {
    cuDevicePrimaryCtxRelease_v2 cuStreamDestroy_v2 cuMemPoolSetAttribute cuMemPoolTrimTo
    cuTensorMapEncodeTiled
}

#[unsafe(no_mangle)]
extern "C" fn cuInit() -> i32 {
    SETTINGS.init_status as i32
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> i32 {
    CONTEXT.set(context);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuProfilerStart() -> i32 {
    card().counts.restart();
    SUCCESS
}

static REPORTED: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn cuProfilerStop() -> i32 {
    REPORTED.store(true, Ordering::Relaxed);
    let path = SETTINGS.counts.as_ref().filter(|_| RETAINED.get() == Some(&0));
    let written = path.map(|path| std::fs::write(path, card().counts.report()));
    written.transpose().map_or(INVALID_VALUE, |_| SUCCESS)
}

/// A process that never closes the range reports when it ends.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn report() {
        if !REPORTED.load(Ordering::Relaxed) {
            cuProfilerStop();
        }
    }
    report
};
