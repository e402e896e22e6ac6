//! AVX2 and AVX-512.
//!
//! Only `detect` makes an instruction set's value, and only that value makes its vectors. Holding
//! either is therefore proof that the processor has the instructions.

use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};
use std::ops::{Add, Div, Mul, Sub};

use half::bf16;

use super::x86_nibbles::{
    expand_avx512_bf16, look_up_avx2, look_up_avx512_bf16, transpose_avx2, transpose_avx512,
};
use super::{Levels, MAX_LANES, Simd, expand_each, expand_lanes, narrow_each};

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
vector!(Ymm(__m256): Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
vector!(Zmm(__m512): Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = Ymm;
    type Square = [Ymm; 8];

    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const PAIRS: bool = false;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Ymm {
        Ymm(registers!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Ymm {
        // SAFETY: the processor has AVX2, and the slice is eight values long.
        Ymm(unsafe { _mm256_loadu_ps(values[..8].as_ptr()) })
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Ymm {
        // SAFETY: the processor has AVX2, and the slice is 32 bytes long.
        Ymm(unsafe { _mm256_loadu_ps(bytes[..32].as_ptr().cast()) })
    }

    #[inline(always)]
    fn store(self, vector: Ymm, values: &mut [f32]) {
        // SAFETY: the processor has AVX2, and the slice is eight values long.
        unsafe { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector.0) }
    }

    #[inline(always)]
    fn mul_add(self, a: Ymm, b: Ymm, c: Ymm) -> Ymm {
        Ymm(registers!(_mm256_fmadd_ps(a.0, b.0, c.0)))
    }

    #[inline(always)]
    fn max(self, a: Ymm, b: Ymm) -> Ymm {
        Ymm(registers!(_mm256_max_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn min(self, a: Ymm, b: Ymm) -> Ymm {
        Ymm(registers!(_mm256_min_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn sum(self, vector: Ymm) -> f32 {
        registers!({
            let four = _mm_add_ps(_mm256_castps256_ps128(vector.0), _mm256_extractf128_ps::<1>(vector.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: Ymm) -> Ymm {
        Ymm(registers!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector.0)))))
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8], levels: &[f32; 16]) -> Ymm {
        let word = i32::from_le_bytes(*bytes.first_chunk().expect("a vector's nibbles"));
        let (lower, upper) = (self.load(levels).0, self.load(&levels[8..]).0);
        Ymm(registers!({
            let shifts = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
            let codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
            let is_upper = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(lower, codes),
                _mm256_permutevar8x32_ps(upper, codes),
                is_upper,
            )
        }))
    }

    #[inline(always)]
    fn transpose_codes(self, codes: &[[u8; 32]], stride: usize) -> [Ymm; 8] {
        // SAFETY: the processor has AVX2, and both types are eight plain vectors.
        unsafe {
            transmute::<[[__m256i; 4]; 2], [Ymm; 8]>([
                transpose_avx2(codes, stride, 0),
                transpose_avx2(codes, stride, 1),
            ])
        }
    }

    #[inline(always)]
    fn look_up_lanes(self, codes: Ymm, levels: &Levels, scales: Ymm, mut each: impl FnMut(usize, Ymm)) {
        for first in [0, 4] {
            let found = registers!(look_up_avx2(_mm256_castps_si256(codes.0), levels, first > 0));
            for (index, found) in found.into_iter().enumerate() {
                each(first + index, Ymm(found) * scales);
            }
        }
    }

    #[inline(always)]
    fn zero_square(self) -> [Ymm; 8] {
        [self.splat(0.0); 8]
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Ymm; 8]) {
        registers!({
            transpose_blocks!(square, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps);
            for row in 0..4 {
                let (top, bottom) = (square[row].0, square[row + 4].0);
                square[row].0 = _mm256_permute2f128_ps::<0x20>(top, bottom);
                square[row + 4].0 = _mm256_permute2f128_ps::<0x31>(top, bottom);
            }
        });
    }

    #[inline(always)]
    fn dot_words(self, sum: Ymm, a: Ymm, b: Ymm) -> Ymm {
        self.mul_add(a, b, sum)
    }

    fn pair_lanes(self, _: Ymm, _: Ymm) -> Ymm {
        unreachable!("AVX2's words are f32")
    }

    fn pair_neighbours(self, _: Ymm, _: Ymm) -> Ymm {
        unreachable!("AVX2's words are f32")
    }

    fn zip_words(self, _: Ymm, _: Ymm) -> [Ymm; 2] {
        unreachable!("AVX2's words are f32")
    }

    #[inline(always)]
    fn split_pairs(self, pairs: Ymm) -> [Ymm; 2] {
        registers!([
            Ymm(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs.0)))),
            Ymm(_mm256_and_ps(pairs.0, _mm256_castsi256_ps(_mm256_set1_epi32(-1 << 16)))),
        ])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let found = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        found.then_some(Self(()))
    }

    pub fn without_bf16(self) -> Avx512<false> {
        Avx512(())
    }
}

/// The order of 16-bit lanes that takes turns between those from `low` on and those from `high` on.
const fn interleaving(low: u16, high: u16) -> __m512i {
    let (mut lanes, mut lane) = ([0u16; 32], 0);
    while lane < 32 {
        lanes[lane] = lane as u16 / 2 + if lane % 2 == 0 { low } else { high };
        lane += 1;
    }
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { transmute(lanes) }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = Zmm;
    type Square = [Zmm; 16];

    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const PAIRS: bool = BF16;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled_with_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { if BF16 { enabled_with_bf16(work) } else { enabled(work) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Zmm {
        Zmm(registers!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Zmm {
        // SAFETY: the processor has AVX-512, and the slice is 16 values long.
        Zmm(unsafe { _mm512_loadu_ps(values[..16].as_ptr()) })
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> Zmm {
        // SAFETY: the processor has AVX-512, and the slice is 64 bytes long.
        Zmm(unsafe { _mm512_loadu_ps(bytes[..64].as_ptr().cast()) })
    }

    #[inline(always)]
    fn store(self, vector: Zmm, values: &mut [f32]) {
        // SAFETY: the processor has AVX-512, and the slice is 16 values long.
        unsafe { _mm512_storeu_ps(values[..16].as_mut_ptr(), vector.0) }
    }

    #[inline(always)]
    fn mul_add(self, a: Zmm, b: Zmm, c: Zmm) -> Zmm {
        Zmm(registers!(_mm512_fmadd_ps(a.0, b.0, c.0)))
    }

    #[inline(always)]
    fn max(self, a: Zmm, b: Zmm) -> Zmm {
        Zmm(registers!(_mm512_max_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn min(self, a: Zmm, b: Zmm) -> Zmm {
        Zmm(registers!(_mm512_min_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn sum(self, vector: Zmm) -> f32 {
        registers!(_mm512_reduce_add_ps(vector.0))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: Zmm) -> Zmm {
        Zmm(registers!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector.0)))))
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8], levels: &[f32; 16]) -> Zmm {
        let words = i64::from_le_bytes(*bytes.first_chunk().expect("a vector's nibbles"));
        let levels = self.load(levels).0;
        Zmm(registers!({
            let halves = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
            let shifts = _mm512_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24);
            let spread = _mm512_permutexvar_epi32(halves, _mm512_set1_epi64(words));
            _mm512_permutexvar_ps(_mm512_srlv_epi32(spread, shifts), levels)
        }))
    }

    #[inline(always)]
    fn transpose_codes(self, codes: &[[u8; 32]], stride: usize) -> [Zmm; 8] {
        // SAFETY: the processor has AVX-512, and both types are eight plain vectors.
        unsafe { transmute::<[[__m512i; 4]; 2], [Zmm; 8]>(transpose_avx512(codes, stride)) }
    }

    #[inline(always)]
    fn look_up_lanes(self, codes: Zmm, levels: &Levels, scales: Zmm, mut each: impl FnMut(usize, Zmm)) {
        let (codes, levels) = (registers!(_mm512_castps_si512(codes.0)), self.load(&levels.values).0);
        if BF16 {
            for (index, words) in
                registers!(look_up_avx512_bf16(codes, levels, scales.0)).into_iter().enumerate()
            {
                each(index, Zmm(words));
            }
            return;
        }
        for index in 0..8 {
            let codes = registers!(_mm512_srl_epi32(codes, _mm_cvtsi32_si128(4 * (index ^ 1) as i32)));
            each(index, Zmm(registers!(_mm512_permutexvar_ps(codes, levels))) * scales);
        }
    }

    #[inline(always)]
    fn expand_columns(
        self,
        codes: &[[u8; 32]],
        stride: usize,
        scales: &[f32; MAX_LANES],
        levels: &Levels,
        words: &mut [f32],
    ) {
        if !BF16 {
            return expand_lanes(self, self.transpose_codes(codes, stride), self.load(scales), levels, words);
        }
        // SAFETY: the processor has AVX-512 with bf16.
        unsafe { expand_avx512_bf16(codes, stride, scales, levels, words) }
    }

    /// Eight look-ups in 32 entries each, and a choice between them, are faster than a gather.
    #[inline(always)]
    fn look_up_bytes(self, bytes: &[u8], table: &[f32; 256]) -> Zmm {
        // SAFETY: the processor has AVX-512, and the slice is 16 bytes long.
        let indices = unsafe { _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())) };
        let mut found = [self.splat(0.0).0; 8];
        for (found, table) in found.iter_mut().zip(table.as_chunks::<32>().0) {
            let (lower, upper) = (self.load(table).0, self.load(&table[16..]).0);
            *found = registers!(_mm512_permutex2var_ps(lower, indices, upper));
        }
        for half in [4, 2, 1] {
            let is_upper = registers!(_mm512_test_epi32_mask(indices, _mm512_set1_epi32(32 * half as i32)));
            for index in 0..half {
                found[index] = registers!(_mm512_mask_blend_ps(is_upper, found[index], found[index + half]));
            }
        }
        Zmm(found[0])
    }

    #[inline(always)]
    fn zero_square(self) -> [Zmm; 16] {
        [self.splat(0.0); 16]
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Zmm; 16]) {
        registers!({
            transpose_blocks!(square, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps);
            for row in 0..4 {
                let [a, b, c, d] = [square[row].0, square[row + 4].0, square[row + 8].0, square[row + 12].0];
                let (even_ab, odd_ab) =
                    (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (even_cd, odd_cd) =
                    (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                square[row].0 = _mm512_shuffle_f32x4::<0x88>(even_ab, even_cd);
                square[row + 4].0 = _mm512_shuffle_f32x4::<0x88>(odd_ab, odd_cd);
                square[row + 8].0 = _mm512_shuffle_f32x4::<0xdd>(even_ab, even_cd);
                square[row + 12].0 = _mm512_shuffle_f32x4::<0xdd>(odd_ab, odd_cd);
            }
        });
    }

    #[inline(always)]
    fn dot_words(self, sum: Zmm, a: Zmm, b: Zmm) -> Zmm {
        if !BF16 {
            return self.mul_add(a, b, sum);
        }
        Zmm(registers!(_mm512_dpbf16_ps(
            sum.0,
            transmute::<__m512, __m512bh>(a.0),
            transmute::<__m512, __m512bh>(b.0)
        )))
    }

    #[inline(always)]
    fn pair_lanes(self, low: Zmm, high: Zmm) -> Zmm {
        let halves = self.pair_neighbours(low, high).0;
        let order = const { interleaving(0, 16) };
        Zmm(registers!(_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, _mm512_castps_si512(halves)))))
    }

    #[inline(always)]
    fn pair_neighbours(self, first: Zmm, second: Zmm) -> Zmm {
        assert!(BF16, "these words are f32");
        Zmm(registers!(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0))))
    }

    #[inline(always)]
    fn zip_words(self, low: Zmm, high: Zmm) -> [Zmm; 2] {
        registers!({
            let (low, high) = (_mm512_castps_si512(low.0), _mm512_castps_si512(high.0));
            let first = _mm512_permutex2var_epi16(low, const { interleaving(0, 32) }, high);
            let second = _mm512_permutex2var_epi16(low, const { interleaving(16, 48) }, high);
            [Zmm(_mm512_castsi512_ps(first)), Zmm(_mm512_castsi512_ps(second))]
        })
    }

    #[inline(always)]
    fn split_pairs(self, pairs: Zmm) -> [Zmm; 2] {
        registers!([
            Zmm(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(pairs.0)))),
            Zmm(_mm512_and_ps(pairs.0, _mm512_castsi512_ps(_mm512_set1_epi32(-1 << 16)))),
        ])
    }

    #[inline(always)]
    fn expand_to_bf16(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, out: &mut [bf16; 64]) {
        if !BF16 {
            return expand_each(codes, levels, scale, out);
        }
        // The table is there twice, so that the bit above a nibble does not matter.
        let scaled = self.load(levels) * self.splat(scale);
        let table = self.pair_neighbours(scaled, scaled).0;
        for (codes, out) in codes.as_chunks::<16>().0.iter().zip(out.as_chunks_mut::<32>().0) {
            // SAFETY: the processor has AVX-512. The load takes 16 bytes, and the store 32 bf16s.
            unsafe {
                let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(codes.as_ptr().cast()));
                let nibbles = _mm512_or_si512(_mm512_srli_epi32::<4>(bytes), _mm512_slli_epi32::<16>(bytes));
                let values = _mm512_permutexvar_epi16(nibbles, _mm512_castps_si512(table));
                _mm512_storeu_si512(out.as_mut_ptr().cast(), values);
            }
        }
    }

    #[inline(always)]
    fn narrow(self, values: &[f32], out: &mut [MaybeUninit<bf16>]) {
        if !BF16 {
            return narrow_each(values, out);
        }
        let ((values, last_values), (out, last_out)) = (values.as_chunks::<32>(), out.as_chunks_mut::<32>());
        for (values, out) in values.iter().zip(out) {
            let words = self.pair_neighbours(self.load(values), self.load(&values[16..]));
            // SAFETY: the processor has AVX-512, and 32 bf16s are one vector's bytes.
            unsafe { _mm512_storeu_ps(out.as_mut_ptr().cast(), words.0) }
        }
        narrow_each(last_values, last_out);
    }
}
