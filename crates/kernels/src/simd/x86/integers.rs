//! Products of 16-bit integers, in AVX2 and in AVX-512 with VNNI.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::{Avx2, Avx512};
use crate::simd::{IntegerSimd, Simd};

/// AVX2's `vpmaddwd`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Madd(Avx2);

impl Madd {
    pub fn new(simd: Avx2) -> Self {
        Self(simd)
    }

    /// Two of them start in a cycle from Skylake, the first of Intel's with XSAVEC, and from Zen 3, AMD's first with VAES.
    pub fn pays(self) -> bool {
        static PAYS: LazyLock<bool> = LazyLock::new(|| {
            // It is safe only in later releases of Rust.
            #[allow(unused_unsafe)]
            // SAFETY: every x86-64 processor has `cpuid`.
            let is_intel = unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Genu";
            is_x86_feature_detected!("vaes") || is_intel && is_x86_feature_detected!("xsavec")
        });
        *PAYS
    }
}

impl IntegerSimd for Madd {
    type Floats = Avx2;
    type Vector = __m256i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    #[inline(always)]
    fn splat(self, word: f32) -> __m256i {
        registers!(_mm256_castps_si256(_mm256_set1_ps(word)))
    }

    #[inline(always)]
    fn load(self, words: &[f32]) -> __m256i {
        // SAFETY: the processor has AVX2, and the slice is eight words long.
        unsafe { _mm256_loadu_si256(words[..8].as_ptr().cast()) }
    }

    #[inline(always)]
    fn dot(self, sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
        registers!(_mm256_add_epi32(sum, _mm256_madd_epi16(a, b)))
    }

    #[inline(always)]
    fn write(self, sum: __m256i, row_unit: f32, column_units: &[f32], out: &mut [f32], adds: bool) {
        let (units, out) = (column_units[..8].as_ptr(), out[..8].as_mut_ptr());
        // SAFETY: the processor has AVX2, and both slices are eight values long.
        unsafe {
            let value = _mm256_mul_ps(_mm256_cvtepi32_ps(sum), _mm256_set1_ps(row_unit));
            let value = _mm256_mul_ps(value, _mm256_loadu_ps(units));
            _mm256_storeu_ps(out, if adds { _mm256_add_ps(_mm256_loadu_ps(out), value) } else { value });
        }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m256i; 4]) -> [i32; 4] {
        bytemuck::cast(registers!({
            let halves = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
            _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))
        }))
    }

    #[inline(always)]
    fn expand(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, factor: f32, out: &mut [f32; 32]) {
        // SAFETY: the processor has AVX2, and each load and store lies within its array.
        unsafe {
            let (scale, factor) = (_mm256_set1_ps(scale), _mm256_set1_ps(factor));
            let lower = _mm256_mul_ps(_mm256_mul_ps(_mm256_loadu_ps(levels.as_ptr()), scale), factor);
            let upper = _mm256_mul_ps(_mm256_mul_ps(_mm256_loadu_ps(levels[8..].as_ptr()), scale), factor);
            // Each half of this has eight levels. They become one table of low bytes and one of high bytes, in both halves.
            let table = _mm256_packs_epi32(_mm256_cvtps_epi32(lower), _mm256_cvtps_epi32(upper));
            let by_byte = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
            let table = _mm256_shuffle_epi8(table, _mm256_broadcastsi128_si256(by_byte));
            let low = _mm256_permutevar8x32_epi32(table, _mm256_setr_epi32(0, 4, 1, 5, 0, 4, 1, 5));
            let high = _mm256_permutevar8x32_epi32(table, _mm256_setr_epi32(2, 6, 3, 7, 2, 6, 3, 7));
            // Unpacking works within halves, and undoes this order.
            let bytes = _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(codes.as_ptr().cast()));
            let out = out.as_mut_ptr().cast::<__m256i>();
            for (place, codes) in [(0, _mm256_srli_epi16::<4>(bytes)), (2, bytes)] {
                let codes = _mm256_and_si256(codes, _mm256_set1_epi8(15));
                let (low, high) = (_mm256_shuffle_epi8(low, codes), _mm256_shuffle_epi8(high, codes));
                _mm256_storeu_si256(out.add(place), _mm256_unpacklo_epi8(low, high));
                _mm256_storeu_si256(out.add(place + 1), _mm256_unpackhi_epi8(low, high));
            }
        }
    }
}

/// AVX-512's `vpdpwssd`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Vnni(());

impl Vnni {
    pub fn detect(_: Avx512<false>) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self(()))
    }
}

impl IntegerSimd for Vnni {
    type Floats = Avx512<false>;
    type Vector = __m512i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found VNNI, and its argument proves the rest.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, word: f32) -> __m512i {
        registers!(_mm512_castps_si512(_mm512_set1_ps(word)))
    }

    #[inline(always)]
    fn load(self, words: &[f32]) -> __m512i {
        // SAFETY: the processor has AVX-512, and the slice is 16 words long.
        unsafe { _mm512_loadu_si512(words[..16].as_ptr().cast()) }
    }

    #[inline(always)]
    fn dot(self, sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
        registers!(_mm512_dpwssd_epi32(sum, a, b))
    }

    #[inline(always)]
    fn write(self, sum: __m512i, row_unit: f32, column_units: &[f32], out: &mut [f32], adds: bool) {
        let (units, out) = (column_units[..16].as_ptr(), out[..16].as_mut_ptr());
        // SAFETY: the processor has AVX-512, and both slices are 16 values long.
        unsafe {
            let value = _mm512_mul_ps(_mm512_cvtepi32_ps(sum), _mm512_set1_ps(row_unit));
            let value = _mm512_mul_ps(value, _mm512_loadu_ps(units));
            _mm512_storeu_ps(out, if adds { _mm512_add_ps(_mm512_loadu_ps(out), value) } else { value });
        }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m512i; 4]) -> [i32; 4] {
        bytemuck::cast(registers!({
            let ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            let all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64::<1>(all));
            _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256::<1>(half))
        }))
    }

    #[inline(always)]
    fn expand(self, codes: &[u8; 32], levels: &[f32; 16], scale: f32, factor: f32, out: &mut [f32; 32]) {
        // SAFETY: the processor has AVX-512, and each load and store lies within its array.
        unsafe {
            let values = _mm512_mul_ps(_mm512_loadu_ps(levels.as_ptr()), _mm512_set1_ps(scale));
            let table = _mm512_cvtps_epi32(_mm512_mul_ps(values, _mm512_set1_ps(factor)));
            // Each level is the low half of a lane, so its index among 16-bit lanes is twice its code.
            let bytes = _mm512_cvtepu8_epi16(_mm256_loadu_si256(codes.as_ptr().cast()));
            let high = _mm512_and_si512(_mm512_srli_epi16::<3>(bytes), _mm512_set1_epi16(30));
            let out = out.as_mut_ptr().cast::<__m512i>();
            _mm512_storeu_si512(out, _mm512_permutexvar_epi16(high, table));
            _mm512_storeu_si512(out.add(1), _mm512_permutexvar_epi16(_mm512_add_epi16(bytes, bytes), table));
        }
    }
}
