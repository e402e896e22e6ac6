//! AVX2 and AVX-512.
//!
//! Only `detect` makes an instruction set's value, and only that value makes its vectors. Holding
//! either is therefore proof that the processor has the instructions.

/// Calls intrinsics that touch no memory.
macro_rules! registers {
    ($work:expr) => {
        // SAFETY: `self` is an instruction set or one of its vectors, so the processor has it.
        unsafe { $work }
    };
}

macro_rules! vector {
    ($vector:ident($raw:ty): $($name:ident $method:ident $intrinsic:ident),*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $vector($raw);
        $(impl $name for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(registers!($intrinsic(self.0, other.0)))
            }
        })*
    };
}

/// Transposes the 4×4 blocks that lie in each 128-bit lane of each four vectors.
macro_rules! transpose_blocks {
    ($square:expr, $low:ident, $high:ident, $shuffle:ident) => {
        for rows in $square.as_chunks_mut::<4>().0 {
            let (low01, high01) = ($low(rows[0].0, rows[1].0), $high(rows[0].0, rows[1].0));
            let (low23, high23) = ($low(rows[2].0, rows[3].0), $high(rows[2].0, rows[3].0));
            (rows[0].0, rows[1].0) = ($shuffle::<0x44>(low01, low23), $shuffle::<0xee>(low01, low23));
            (rows[2].0, rows[3].0) = ($shuffle::<0x44>(high01, high23), $shuffle::<0xee>(high01, high23));
        }
    };
}

// After the macros, which they use.
mod avx2;
mod avx512;
mod integers;
mod nibbles;

pub(crate) use avx2::Avx2;
pub(crate) use avx512::Avx512;
pub(crate) use integers::{Madd, Vnni};
