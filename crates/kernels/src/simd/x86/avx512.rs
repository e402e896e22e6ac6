//! AVX-512, with or without bf16 products.

use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};
use std::ops::{Add, Div, Mul, Sub};

use half::bf16;

use super::avx2::Avx2;
use super::nibbles::{expand_avx512_bf16, look_up_avx512_bf16, transpose_avx512};
use crate::simd::{Levels, MAX_LANES, Simd, expand_each, expand_lanes, narrow_each};

vector!(Zmm(__m512): Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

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
