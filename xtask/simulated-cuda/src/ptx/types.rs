//! PTX's types. A register holds a value's bits, in its low end.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Type {
    /// Unsigned, or untyped, with this many bits. A predicate has one.
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    /// A packed pair, such as `f16x2`, is named by its halves.
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches("x2") {
            "pred" => Self::Unsigned(1),
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f32" => Self::F32,
            "f64" => Self::F64,
            name => match name.split_at_checked(1)? {
                ("b" | "u", bits) => Self::Unsigned(bits.parse().ok()?),
                ("s", bits) => Self::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    #[inline(always)]
    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    #[inline(always)]
    pub fn is_float(self) -> bool {
        !matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    /// Drops the bits beyond the type's.
    #[inline(always)]
    pub fn cut(self, bits: u64) -> u64 {
        bits & (u64::MAX >> (64 - self.bits()))
    }

    #[inline(always)]
    pub fn integer(self, bits: u64) -> i128 {
        match self {
            Self::Signed(width) => i128::from((bits << (64 - width)) as i64 >> (64 - width)),
            _ => i128::from(self.cut(bits)),
        }
    }

    #[inline(always)]
    pub fn float(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            _ => self.integer(bits) as f64,
        }
    }

    /// The nearest float, or for an integer type the value cut to its range.
    #[inline(always)]
    pub fn round(self, value: f64) -> u64 {
        match self {
            Self::F16 => f16::from_f32(value as f32).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            Self::Unsigned(_) => (value as u64).min(self.cut(u64::MAX)),
            Self::Signed(bits) => (value as i128).clamp(-1 << (bits - 1), (1 << (bits - 1)) - 1) as u64,
        }
    }
}

/// An instruction's name, such as `ld.global.v4.u32`, in its parts.
pub struct Opcode<'a> {
    pub name: &'a str,
    pub modifiers: Vec<&'a str>,
    pub types: Vec<Type>,
}

impl<'a> Opcode<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut parts = text.split('.').map(|part| part.trim_end_matches("::cta"));
        let name = parts.next().unwrap_or_default();
        let modifiers: Vec<_> = parts.collect();
        Self { name, types: modifiers.iter().filter_map(|part| Type::parse(part)).collect(), modifiers }
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// Whether it works on two 16-bit floats in one register.
    pub fn is_paired(&self) -> bool {
        self.has("f16x2") || self.has("bf16x2")
    }
}
