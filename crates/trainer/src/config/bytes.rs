//! Amounts of memory.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A number of bytes, parsed from text such as `8GiB`, `7.5G` or `512 MB`. A bare `G` or `M` is binary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        const ADVICE: &str = "write a size with its unit, such as 8GiB";
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit: u64 = match unit.trim().to_lowercase().as_str() {
            "" | "b" => 1,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            "t" | "tib" => 1 << 40,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            _ => return Err(ADVICE),
        };
        // Less than a mebibyte is a number whose unit was forgotten.
        let bytes = number.trim().parse::<f64>().map_err(|_| ADVICE)? * unit as f64;
        if (1_048_576.0..1e18).contains(&bytes) { Ok(Self(bytes as u64)) } else { Err(ADVICE) }
    }
}
