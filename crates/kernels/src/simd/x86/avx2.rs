//! AVX2, with fused multiply-adds.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::nibbles::{look_up_avx2, transpose_avx2};
use crate::simd::{Levels, Simd};

vector!(Ymm(__m256): Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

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
