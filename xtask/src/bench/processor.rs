//! What the processor is, and how fast it can multiply.

use std::time::Instant;
use std::{fs, thread};

use crate::program::Options;

pub struct Processor {
    pub name: String,
    pub has_bf16: bool,
    /// Zen 1 or 2, which multiply integers no faster than floats.
    pub is_early_zen: bool,
    is_kept_to_avx2: bool,
}

impl Processor {
    pub fn detect(is_kept_to_avx2: bool) -> Self {
        let whole = Self::parse(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
        if !is_kept_to_avx2 {
            return whole;
        }
        Self { name: format!("{}, kept to AVX2", whole.name), has_bf16: false, is_kept_to_avx2, ..whole }
    }

    /// Keeps temper, PyTorch and its libraries to the instructions that may be used.
    pub fn limit(&self, options: Options) -> Options {
        let limits = [
            ("TEMPER_CPU", "avx2"),
            ("ATEN_CPU_CAPABILITY", "avx2"),
            ("ONEDNN_MAX_CPU_ISA", "AVX2"),
            ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
        ];
        let limits = limits.into_iter().filter(|_| self.is_kept_to_avx2);
        limits.fold(options, |options, (name, value)| options.env(name, value))
    }

    /// The operations a second of all threads on multiply-adds between registers: the best of several tries.
    pub fn peak(&self) -> Option<f64> {
        // Long enough for the threads to have settled on their own cores.
        const ROUNDS: usize = 100_000_000;
        let (spin, threads) = (self.spinner()?, thread::available_parallelism().ok()?.get());
        let rate = |_| {
            let start = Instant::now();
            let done: usize = thread::scope(|scope| {
                let running: Vec<_> = (0..threads).map(|_| scope.spawn(|| spin(ROUNDS))).collect();
                running.into_iter().map(|thread| thread.join().expect("it only computes")).sum()
            });
            done as f64 / start.elapsed().as_secs_f64()
        };
        (0..10).map(rate).max_by(f64::total_cmp)
    }

    /// A function that does rounds of independent multiply-adds, and returns its count of operations.
    #[cfg(target_arch = "x86_64")]
    fn spinner(&self) -> Option<fn(usize) -> usize> {
        macro_rules! spinner {
            ($instruction:literal, $register:literal, $operations:literal) => {
                |rounds: usize| {
                    // SAFETY: the instruction was detected. Only registers that the C ABI lets go are changed.
                    unsafe {
                        std::arch::asm!(
                            "vzeroall",
                            "2:",
                            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                            concat!($instruction, " ", $register, "\\n, ", $register, "14, ", $register, "15"),
                            ".endr",
                            "dec rax",
                            "jnz 2b",
                            "vzeroupper",
                            inout("rax") rounds.max(1) => _,
                            clobber_abi("sysv64"),
                            options(nomem, nostack),
                        );
                    }
                    rounds * 14 * $operations
                }
            };
        }
        let is_wide = !self.is_kept_to_avx2;
        if is_wide && is_x86_feature_detected!("avx512bf16") {
            Some(spinner!("vdpbf16ps", "zmm", 64))
        } else if is_wide && is_x86_feature_detected!("avx512f") {
            Some(spinner!("vfmadd231ps", "zmm", 32))
        } else if is_x86_feature_detected!("fma") {
            Some(spinner!("vfmadd231ps", "ymm", 16))
        } else {
            None
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn spinner(&self) -> Option<fn(usize) -> usize> {
        None
    }

    fn parse(cpuinfo: &str) -> Self {
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let flags = field("flags").or(field("Features")).unwrap_or_default();
        let notable = ["avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16"];
        let notable: Vec<_> = flags.split_whitespace().filter(|flag| notable.contains(flag)).collect();
        Self {
            name: format!(
                "{} [{}]",
                field("model name").unwrap_or(std::env::consts::ARCH),
                notable.join(" ")
            ),
            has_bf16: notable.iter().any(|flag| flag.ends_with("bf16")),
            is_early_zen: field("cpu family") == Some("23"),
            is_kept_to_avx2: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_gets_bf16_only_where_the_processor_has_it() {
        let processor =
            Processor::parse("model\t: 1\nmodel name\t: Some CPU\nflags\t: fpu avx2 avx512_bf16\n");
        assert_eq!((processor.name.as_str(), processor.has_bf16), ("Some CPU [avx2 avx512_bf16]", true));
        assert!(!Processor::parse("flags\t: fpu avx2 avx512f\n").has_bf16);
    }
}
