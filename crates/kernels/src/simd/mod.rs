//! The instruction sets, behind one small trait that every CPU kernel is written over.

mod integers;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::OnceLock;

use burn::tensor::DType;
use half::bf16;

pub(crate) use integers::{IntegerSet, IntegerSimd, dispatch_integers, nearest};
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// The lanes of the widest vector. Scratch rows are padded to a multiple of it.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set. A value exists only if the processor has it, so its operations are safe.
///
/// Products work on 32-bit words, which are kept in `f32`s: each is one f32, or with `PAIRS` two
/// bf16s that are neighbours along the summed axis.
pub(crate) trait Simd: Copy {
    type Vector: Copy
        + Add<Output = Self::Vector>
        + Sub<Output = Self::Vector>
        + Mul<Output = Self::Vector>
        + Div<Output = Self::Vector>;
    /// `LANES` vectors.
    type Square: AsMut<[Self::Vector]>;

    const LANES: usize;
    /// The width of a product's register tile, in vectors.
    const TILE_VECTORS: usize;
    const PAIRS: bool;

    /// Runs `work` with the instructions enabled. All that it calls must be `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    /// The first `LANES` values.
    fn load(self, values: &[f32]) -> Self::Vector;
    /// The first `4·LANES` bytes, as the bits of little-endian lanes.
    fn load_bytes(self, bytes: &[u8]) -> Self::Vector;
    fn store(self, vector: Self::Vector, values: &mut [f32]);
    /// `a·b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The larger of each pair, or `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The smaller of each pair, or `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sum(self, vector: Self::Vector) -> f32;
    /// Each lane's low bits, moved into the exponent's place.
    fn low_bits_as_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// The levels that `LANES / 2` bytes name, high nibble first.
    fn look_up_nibbles(self, bytes: &[u8], levels: &[f32; 16]) -> Self::Vector;
    /// The eight 32-bit words of `LANES` blocks of nibbles, which lie `stride` apart, with a block in each lane.
    fn transpose_codes(self, codes: &[[u8; 32]], stride: usize) -> [Self::Vector; 8];
    /// Gives `each` the words that each lane's eight codes make with its scale, in order, with their indices.
    fn look_up_lanes(
        self,
        codes: Self::Vector,
        levels: &Levels,
        scales: Self::Vector,
        each: impl FnMut(usize, Self::Vector),
    );
    fn zero_square(self) -> Self::Square;
    fn transpose(self, square: &mut Self::Square);

    /// `sum` plus the products of two vectors of words.
    fn dot_words(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// With `PAIRS`: a word from each lane of `low` and the same lane of `high`.
    fn pair_lanes(self, low: Self::Vector, high: Self::Vector) -> Self::Vector;
    /// With `PAIRS`: the `2·LANES` values of `first` and `second`, in order, as words.
    fn pair_neighbours(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// With `PAIRS`: words of a value from `low` and the same one from `high`, which each hold `2·LANES`.
    fn zip_words(self, low: Self::Vector, high: Self::Vector) -> [Self::Vector; 2];
    /// The first and the second bf16 of each lane.
    fn split_pairs(self, pairs: Self::Vector) -> [Self::Vector; 2];

    /// Expands `LANES` blocks of nibbles, which lie `stride` apart and each have a scale, to as many columns of
    /// `words`, whose rows lie a tile's width apart.
    #[inline(always)]
    fn expand_columns(
        self,
        codes: &[[u8; 32]],
        stride: usize,
        scales: &[f32; MAX_LANES],
        levels: &Levels,
        words: &mut [f32],
    ) {
        expand_lanes(self, self.transpose_codes(codes, stride), self.load(scales), levels, words);
    }

    /// The entries of `table` that the first `LANES` bytes name.
    #[inline(always)]
    fn look_up_bytes(self, bytes: &[u8], table: &[f32; 256]) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, byte) in lanes.iter_mut().zip(&bytes[..Self::LANES]) {
            *lane = table[usize::from(*byte)];
        }
        self.load(&lanes)
    }

    /// Replaces each nibble, the high one first, with its level times `scale`, rounded.
    #[inline(always)]
    fn expand_to_bf16(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, out: &mut [bf16; 64]) {
        expand_each(codes, levels, scale, out);
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    fn narrow(self, values: &[f32], out: &mut [MaybeUninit<bf16>]) {
        narrow_each(values, out);
    }

    /// The same, over values that are already there.
    #[inline(always)]
    fn round(self, values: &[f32], out: &mut [bf16]) {
        // SAFETY: the two types have one layout, and `narrow` writes only initialised values.
        self.narrow(values, unsafe { &mut *(std::ptr::from_mut(out) as *mut [MaybeUninit<bf16>]) });
    }
}

/// What four-bit codes stand for.
pub(crate) struct Levels {
    values: [f32; 16],
    /// The first byte of every value, then the second, and so on.
    #[cfg(target_arch = "x86_64")]
    bytes: [[u8; 16]; 4],
}

impl Levels {
    pub fn new(values: &[f32; 16]) -> Self {
        Self {
            values: *values,
            #[cfg(target_arch = "x86_64")]
            bytes: std::array::from_fn(|byte| values.map(|value| value.to_le_bytes()[byte])),
        }
    }
}

#[inline(always)]
fn expand_lanes<S: Simd>(
    simd: S,
    codes: [S::Vector; 8],
    scales: S::Vector,
    levels: &Levels,
    words: &mut [f32],
) {
    let (width, count) = (S::TILE_VECTORS * S::LANES, if S::PAIRS { 4 } else { 8 });
    let words = &mut words[..(8 * count - 1) * width + S::LANES];
    for (index, codes) in codes.iter().enumerate() {
        let words = &mut words[index * count * width..][..(count - 1) * width + S::LANES];
        simd.look_up_lanes(
            *codes,
            levels,
            scales,
            #[inline(always)]
            |row, found| simd.store(found, &mut words[row * width..]),
        );
    }
}

#[inline(always)]
fn expand_each(codes: &[u8; 32], levels: &[f32; 16], scale: f32, out: &mut [bf16; 64]) {
    let table = levels.map(|level| bf16::from_f32(level * scale));
    for (code, out) in codes.iter().zip(out.as_chunks_mut::<2>().0) {
        *out = [code >> 4, code & 15].map(|nibble| table[usize::from(nibble)]);
    }
}

/// Free of branches, so that the compiler vectorises it.
#[inline(always)]
fn narrow_each(values: &[f32], out: &mut [MaybeUninit<bf16>]) {
    for (value, out) in values.iter().zip(out) {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
        out.write(bf16::from_bits(if value.is_nan() { 0x7fc0 } else { rounded as u16 }));
    }
}

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa(pub(crate) Choice);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Choice {
    /// Four lanes in plain Rust, which compile to NEON or SSE2.
    Portable(Portable<false>),
    /// Slow. It lets any processor test the code that handles bf16 pairs.
    PortablePairs(Portable<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
}

/// Runs `$body` with `$simd` bound to `$isa`'s [`Simd`], compiled once for each set.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::simd::{Choice, Simd};
        match $isa.0 {
            Choice::Portable($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            Choice::PortablePairs($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512Bf16($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use dispatch;

static USUAL: OnceLock<Isa> = OnceLock::new();

thread_local! {
    static CHOSEN: Cell<Option<Isa>> = const { Cell::new(None) };
}

impl Isa {
    /// Every set that this processor can run, slowest first.
    pub fn available() -> Vec<Self> {
        let choices = [
            Some(Choice::PortablePairs(Portable)),
            Some(Choice::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Choice::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Choice::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Choice::Avx512Bf16),
        ];
        choices.into_iter().flatten().map(Self).collect()
    }

    /// The set that kernels called from this thread use: the fastest, unless one was chosen.
    pub fn current() -> Self {
        let fastest = || Self::available().pop().expect("the portable set is always there");
        CHOSEN.get().unwrap_or_else(|| *USUAL.get_or_init(fastest))
    }

    /// Makes kernels called from this thread use this set from now on.
    pub fn choose(self) {
        CHOSEN.set(Some(self));
    }

    /// Makes this the set of every thread that chooses none. It has no effect once a kernel has run.
    pub fn choose_for_process(self) {
        USUAL.get_or_init(|| self);
    }

    /// The current set, without bf16 products unless the activations are bf16 anyway.
    pub(crate) fn for_dtype(dtype: DType) -> Self {
        match Self::current().0 {
            choice if dtype == DType::BF16 => Self(choice),
            Choice::PortablePairs(_) => Self(Choice::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512Bf16(simd) => Self(Choice::Avx512(simd.without_bf16())),
            choice => Self(choice),
        }
    }

    /// The values in a product's word: 1 or 2.
    pub(crate) fn word_values(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            1 + usize::from(S::PAIRS)
        }
        dispatch!(self, |simd| of(simd))
    }

    /// Runs plain loops, which the compiler vectorises for this set if `work` is `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        dispatch!(self, |simd| work())
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            Choice::Portable(_) => "portable",
            Choice::PortablePairs(_) => "emulated-bf16",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512Bf16(_) => "avx512-bf16",
        })
    }
}
