//! Products of 16-bit integers, of which an instruction does twice as many as of f32s.

use std::array::from_fn;

#[cfg(target_arch = "x86_64")]
use super::x86::{Madd, Vnni};
use super::{Choice, Isa, Portable, Simd};

/// Rounds a value of at most 2²² to nearest, ties to even, as vector conversions do. Unlike a cast, it vectorises.
#[inline(always)]
pub(crate) fn nearest(value: f32) -> i16 {
    (value + 12_582_912.0).to_bits() as i16
}

/// Like [`Simd`], a value exists only if the processor has the instructions. A word is two i16s, kept in an `f32`.
pub(crate) trait IntegerSimd: Copy {
    /// The set whose vectors and tile are as wide.
    type Floats: Simd;
    /// Words, or sums as i32.
    type Vector: Copy;

    /// Runs `work` with the instructions enabled. All that it calls must be `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, word: f32) -> Self::Vector;
    fn load(self, words: &[f32]) -> Self::Vector;
    /// `sum` plus both products of each lane's pairs.
    fn dot(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Writes `(sum·row_unit)·column_units` to `out`, or adds it.
    fn write(self, sum: Self::Vector, row_unit: f32, column_units: &[f32], out: &mut [f32], adds: bool);
    /// The sum of each one's lanes.
    fn totals(self, sums: [Self::Vector; 4]) -> [i32; 4];
    /// Writes the [`nearest`] to `(level·scale)·factor` for each high nibble, and then for each low one.
    fn expand(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, factor: f32, out: &mut [f32; 32]);
}

/// Plain Rust, which defines the others.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Plain;

impl IntegerSimd for Plain {
    type Floats = Portable<false>;
    type Vector = [i32; 4];

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, word: f32) -> [i32; 4] {
        [word.to_bits().cast_signed(); 4]
    }

    fn load(self, words: &[f32]) -> [i32; 4] {
        from_fn(|lane| words[lane].to_bits().cast_signed())
    }

    fn dot(self, sum: [i32; 4], a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        let low = |word: i32| i32::from(word as i16);
        // The columns that pad a panel may hold anything.
        from_fn(|lane| {
            sum[lane]
                .wrapping_add(low(a[lane]) * low(b[lane]))
                .wrapping_add((a[lane] >> 16) * (b[lane] >> 16))
        })
    }

    fn write(self, sum: [i32; 4], row_unit: f32, column_units: &[f32], out: &mut [f32], adds: bool) {
        for ((sum, unit), out) in sum.into_iter().zip(column_units).zip(out) {
            let value = sum as f32 * row_unit * unit;
            *out = if adds { *out + value } else { value };
        }
    }

    fn totals(self, sums: [[i32; 4]; 4]) -> [i32; 4] {
        sums.map(|lanes| lanes.iter().sum())
    }

    fn expand(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, factor: f32, out: &mut [f32; 32]) {
        let (table, out) =
            (levels.map(|level| nearest(level * scale * factor)), bytemuck::cast_slice_mut(out));
        for (index, code) in codes.iter().enumerate() {
            (out[index], out[32 + index]) = (table[usize::from(code >> 4)], table[usize::from(code & 15)]);
        }
    }
}

/// The integer instructions that go with an [`Isa`]. All give the same bits.
#[derive(Debug, Clone, Copy)]
pub(crate) enum IntegerSet {
    Portable(Plain),
    #[cfg(target_arch = "x86_64")]
    Madd(Madd),
    #[cfg(target_arch = "x86_64")]
    Vnni(Vnni),
}

/// Runs `$body` with `$simd` bound to `$set`'s [`IntegerSimd`].
macro_rules! dispatch_integers {
    ($set:expr, |$simd:ident| $body:expr) => {{
        use $crate::simd::{IntegerSet, IntegerSimd};
        match $set {
            IntegerSet::Portable($simd) => $simd.enter(|| $body),
            #[cfg(target_arch = "x86_64")]
            IntegerSet::Madd($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            IntegerSet::Vnni($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch_integers;

impl Isa {
    /// Whether bf16 activations and four-bit weights are multiplied as 16-bit integers on this processor.
    pub fn multiplies_integers(self) -> bool {
        IntegerSet::of(self).is_some_and(IntegerSet::pays)
    }
}

impl IntegerSet {
    /// None for a set that multiplies pairs of bf16, which is as fast, or for AVX-512 without VNNI, which gains nothing.
    pub fn of(isa: Isa) -> Option<Self> {
        match isa.0 {
            Choice::Portable(_) => Some(Self::Portable(Plain)),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(simd) => Some(Self::Madd(Madd::new(simd))),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(simd) => Vnni::detect(simd).map(Self::Vnni),
            _ => None,
        }
    }

    /// Whether it beats f32. That goes by the processor's model and never by timing, so a resumed run chooses alike.
    pub fn pays(self) -> bool {
        match self {
            Self::Portable(_) => false,
            #[cfg(target_arch = "x86_64")]
            Self::Madd(simd) => simd.pays(),
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(_) => true,
        }
    }
}
