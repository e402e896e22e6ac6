//! The instructions in which each lane works alone. Approximate ones are exact here.

use std::array::from_fn;

use super::memory::Space;
use super::types::{Opcode, Type};
use super::{Lanes, write};
use crate::wide::wide;

/// Sets the masked lanes of the first of five registers, from the other four.
pub type Lanewise = Box<dyn Fn(&mut [Lanes], &[usize; 5], u32) + Send + Sync>;

fn lanewise(each: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Option<Lanewise> {
    Some(Box::new(move |registers, [target, a, b, c, d], mask| {
        wide(
            #[inline(always)]
            || {
                let ([a, b, c, d], mut result) =
                    ([&registers[*a], &registers[*b], &registers[*c], &registers[*d]], [0; 32]);
                for lane in 0..32 {
                    result[lane] = each([a[lane], b[lane], c[lane], d[lane]]);
                }
                write(&mut registers[*target], &result, mask);
            },
        );
    }))
}

/// A function that gives a type. One that gives a constant gets loops of its own, which run on vectors.
trait Kind: Fn() -> Type + Copy + Send + Sync + 'static {}
impl<T: Fn() -> Type + Copy + Send + Sync + 'static> Kind for T {}

/// Evaluates `$body` with `$kind` as a [`Kind`], which is a constant for the types listed.
macro_rules! specialize {
    ($kind:ident in [$($common:ident$(($bits:literal))?),*] => $body:expr) => {
        match $kind {
            $(Type::$common$(($bits))? => {
                let $kind = || Type::$common$(($bits))?;
                $body
            })*
            _ => {
                let $kind = move || $kind;
                $body
            }
        }
    };
}

pub fn parse(opcode: &Opcode<'_>) -> Option<Lanewise> {
    let kind = *opcode.types.last()?;
    match opcode.name {
        "mov" => lanewise(|[a, ..]| a),
        "selp" => lanewise(|[a, b, c, _]| if c & 1 == 1 { a } else { b }),
        "cvta" => {
            let window = Space::of(opcode).window();
            let shift = if opcode.has("to") { window.wrapping_neg() } else { window };
            lanewise(move |[a, ..]| a.wrapping_add(shift))
        }
        "cvt" => {
            let to = opcode.types[0];
            specialize!(to in [F32, Bf16, Unsigned(32), Unsigned(64)] => {
                specialize!(kind in [F32, Bf16, Unsigned(16), Unsigned(32), Unsigned(64)] => convert(opcode, to, kind))
            })
        }
        "setp" => specialize!(kind in [F32, Unsigned(32), Signed(32), Unsigned(64)] => compare(opcode, kind)),
        _ if kind.is_float() => specialize!(kind in [F32, Bf16] => float(opcode, kind)),
        _ => {
            specialize!(kind in [Unsigned(32), Signed(32), Unsigned(64), Signed(64)] => integer(opcode, kind))
        }
    }
}

/// The new value in memory, from the old one and the operands.
pub type Atomic = Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>;

pub fn reduction(name: &str) -> Option<fn(i128, i128) -> i128> {
    Some(match name {
        "add" => |a, b| a + b,
        "min" => i128::min,
        "max" => i128::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "exch" => |_, b| b,
        "inc" => |a, b| if a >= b { 0 } else { a + 1 },
        _ => return None,
    })
}

pub fn atomic(opcode: &Opcode<'_>, kind: Type) -> Option<Atomic> {
    if kind == Type::F32 && opcode.has("add") {
        return Some(Box::new(move |[old, a, _]| kind.round(kind.float(old) + kind.float(a))));
    }
    if opcode.has("cas") {
        return Some(Box::new(move |[old, a, b]| if old == kind.cut(a) { b } else { old }));
    }
    let join = opcode.modifiers.iter().find_map(|name| reduction(name)).filter(|_| !kind.is_float())?;
    Some(Box::new(move |[old, a, _]| join(kind.integer(old), kind.integer(a)) as u64))
}

fn round_down(exact: f64) -> u64 {
    let nearest = exact as f32;
    if f64::from(nearest) > exact { nearest.next_down() } else { nearest }.to_bits().into()
}

/// What gives an f32 in the direction that `opcode` names, if it names one.
fn directed(opcode: &Opcode<'_>) -> Option<fn(f64) -> u64> {
    opcode.modifiers.iter().find_map(|mode| -> Option<fn(f64) -> u64> {
        Some(match *mode {
            "rm" => round_down,
            "rp" => |exact| round_down(-exact) ^ 1 << 31,
            "rz" => |exact| round_down(exact.abs()) | u64::from(exact.is_sign_negative()) << 31,
            _ => return None,
        })
    })
}

fn convert(opcode: &Opcode<'_>, to: impl Kind, from: impl Kind) -> Option<Lanewise> {
    let float = move |bits| from().float(bits);
    if ["rna", "relu", "satfinite"].iter().any(|mode| opcode.has(mode)) {
        return None;
    }
    if let Some(round) = directed(opcode) {
        return lanewise(move |[a, ..]| round(float(a))).filter(|_| to() == Type::F32);
    }
    if opcode.is_paired() {
        return lanewise(move |[high, low, ..]| to().round(float(high)) << 16 | to().round(float(low)));
    }
    if !to().is_float() && !from().is_float() {
        return lanewise(move |[a, ..]| to().integer(from().integer(a) as u64) as u64)
            .filter(|_| !opcode.has("sat"));
    }
    let whole: fn(f64) -> f64 = match *opcode.modifiers.first()? {
        "rni" => f64::round_ties_even,
        "rzi" => f64::trunc,
        "rmi" => f64::floor,
        "rpi" => f64::ceil,
        _ if opcode.has("sat") => |value| if value.is_nan() { 0.0 } else { value.clamp(0.0, 1.0) },
        _ => return lanewise(move |[a, ..]| to().round(float(a))),
    };
    lanewise(move |[a, ..]| to().round(whole(float(a))))
}

fn compare(opcode: &Opcode<'_>, kind: impl Kind) -> Option<Lanewise> {
    let test = *opcode.modifiers.first()?;
    let unordered = test == "nan" || test.len() == 3 && test.ends_with('u');
    let [less, equal, greater] = match test.strip_suffix('u').unwrap_or(test) {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        _ => return None,
    };
    let holds = move |[below, same, above]: [bool; 3]| {
        u64::from(below & less | same & equal | above & greater | !(below | same | above) & unordered)
    };
    fn order<T: PartialOrd>(a: T, b: T) -> [bool; 3] {
        [a < b, a == b, a > b]
    }
    match kind().is_float() {
        _ if opcode.is_paired() || ["and", "or", "xor"].iter().any(|logic| opcode.has(logic)) => None,
        true => lanewise(move |[a, b, ..]| holds(order(kind().float(a), kind().float(b)))),
        false => lanewise(move |[a, b, ..]| holds(order(kind().integer(a), kind().integer(b)))),
    }
}

fn float(opcode: &Opcode<'_>, kind: impl Kind) -> Option<Lanewise> {
    let rare: fn([f64; 3]) -> f64 = match opcode.name {
        "add" => return rounded(opcode, kind, |[a, b, _]| a + b),
        "sub" => return rounded(opcode, kind, |[a, b, _]| a - b),
        "mul" => return rounded(opcode, kind, |[a, b, _]| a * b),
        "fma" => return rounded(opcode, kind, |[a, b, c]| a * b + c),
        "max" => return rounded(opcode, kind, |[a, b, _]| a.max(b)),
        "div" => |[a, b, _]| a / b,
        "min" => |[a, b, _]| a.min(b),
        "copysign" => |[a, b, _]| b.copysign(a),
        "neg" => |[a, ..]| -a,
        "abs" => |[a, ..]| a.abs(),
        "rcp" => |[a, ..]| a.recip(),
        "sqrt" => |[a, ..]| a.sqrt(),
        "rsqrt" => |[a, ..]| a.sqrt().recip(),
        "ex2" => |[a, ..]| a.exp2(),
        "lg2" => |[a, ..]| a.log2(),
        "tanh" => |[a, ..]| a.tanh(),
        "sin" => |[a, ..]| a.sin(),
        "cos" => |[a, ..]| a.cos(),
        _ => return None,
    };
    rounded(opcode, kind, rare)
}

fn rounded(
    opcode: &Opcode<'_>,
    kind: impl Kind,
    exact: impl Fn([f64; 3]) -> f64 + Copy + Send + Sync + 'static,
) -> Option<Lanewise> {
    let value = move |[a, b, c, _]: [u64; 4]| exact([kind().float(a), kind().float(b), kind().float(c)]);
    if ["sat", "relu", "NaN"].iter().any(|mode| opcode.has(mode)) {
        None
    } else if let Some(round) = directed(opcode) {
        lanewise(move |bits| round(value(bits))).filter(|_| kind() == Type::F32)
    } else if opcode.is_paired() {
        lanewise(move |bits| {
            kind().round(value(bits.map(|bits| bits >> 16))) << 16 | kind().round(value(bits))
        })
    } else {
        lanewise(move |bits| kind().round(value(bits)))
    }
}

fn integer(opcode: &Opcode<'_>, kind: impl Kind) -> Option<Lanewise> {
    let int = move |bits| kind().integer(bits);
    let high = move |a, b| (int(a).wrapping_mul(int(b)) >> kind().bits()) as u64;
    let low = move |a, b| (int(a) as u64).wrapping_mul(int(b) as u64);
    // A reader takes only the bits of its own type, so results need not be cut to theirs.
    match opcode.name {
        _ if opcode.has("cc") || opcode.has("sat") => None,
        "add" => lanewise(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => lanewise(|[a, b, ..]| a.wrapping_sub(b)),
        "mul" if opcode.has("hi") => lanewise(move |[a, b, ..]| high(a, b)),
        "mad" if opcode.has("hi") => lanewise(move |[a, b, c, _]| high(a, b).wrapping_add(c)),
        "mul" => lanewise(move |[a, b, ..]| low(a, b)),
        "mad" => lanewise(move |[a, b, c, _]| low(a, b).wrapping_add(c)),
        "div" => lanewise(move |[a, b, ..]| int(a).checked_div(int(b)).unwrap_or(-1) as u64),
        "rem" => lanewise(move |[a, b, ..]| int(a).checked_rem(int(b)).unwrap_or(-1) as u64),
        "min" => lanewise(move |[a, b, ..]| int(a).min(int(b)) as u64),
        "max" => lanewise(move |[a, b, ..]| int(a).max(int(b)) as u64),
        "abs" => lanewise(move |[a, ..]| int(a).unsigned_abs() as u64),
        "neg" => lanewise(|[a, ..]| a.wrapping_neg()),
        "and" => lanewise(|[a, b, ..]| a & b),
        "or" => lanewise(|[a, b, ..]| a | b),
        "xor" => lanewise(|[a, b, ..]| a ^ b),
        "not" => lanewise(|[a, ..]| !a),
        "shl" => lanewise(|[a, b, ..]| a.unbounded_shl(b as u32)),
        "shr" if matches!(kind(), Type::Signed(_)) => {
            lanewise(move |[a, b, ..]| (int(a) as i64).unbounded_shr(b as u32) as u64)
        }
        "shr" => lanewise(move |[a, b, ..]| kind().cut(a).unbounded_shr(b as u32)),
        _ => bit_fields(opcode, kind()),
    }
}

fn bit_fields(opcode: &Opcode<'_>, kind: Type) -> Option<Lanewise> {
    let (width, int) = (kind.bits(), move |bits| kind.integer(bits));
    match opcode.name {
        "shf" => {
            let (left, wraps) = (opcode.has("l"), opcode.has("wrap"));
            lanewise(move |[a, b, c, _]| {
                let count = if wraps { c % 32 } else { kind.cut(c).min(32) };
                (b << 32 | kind.cut(a)) >> if left { 32 - count } else { count }
            })
        }
        "popc" => lanewise(move |[a, ..]| kind.cut(a).count_ones().into()),
        "clz" => lanewise(move |[a, ..]| (kind.cut(a).leading_zeros() + width - 64).into()),
        "brev" => lanewise(move |[a, ..]| a.reverse_bits() >> (64 - width)),
        "bfind" => {
            let as_shift = opcode.has("shiftamt");
            lanewise(move |[a, ..]| match int(a).max(!int(a)).checked_ilog2() {
                Some(place) => if as_shift { width - 1 - place } else { place }.into(),
                None => u64::MAX,
            })
        }
        "lop3" => lanewise(|[a, b, c, table]| {
            let term = |row: u64| {
                let pick = |bits: u64, place: u64| if row >> place & 1 == 1 { bits } else { !bits };
                pick(a, 2) & pick(b, 1) & pick(c, 0)
            };
            (0..8).filter(|row| table >> row & 1 == 1).fold(0, |bits, row| bits | term(row))
        }),
        "dp4a" => {
            let bytes = |kind| if kind == Type::Signed(32) { Type::Signed(8) } else { Type::Unsigned(8) };
            let (left, right) = (bytes(opcode.types[0]), bytes(kind));
            lanewise(move |[a, b, c, _]| {
                let products =
                    [0, 8, 16, 24].map(|shift| left.integer(a >> shift) * right.integer(b >> shift));
                c.wrapping_add(products.iter().sum::<i128>() as u64)
            })
        }
        "bfe" => lanewise(move |[a, start, length, _]| {
            let (bits, length) =
                ((int(a) >> (start as u32 & 255).min(width)) as u64, (length as u32 & 255).min(width));
            let field =
                if matches!(kind, Type::Signed(_)) { Type::Signed(length) } else { Type::Unsigned(length) };
            if length == 0 { 0 } else { field.integer(bits) as u64 }
        }),
        "bfi" => lanewise(|[a, b, start, length]| {
            let field = ((1u128 << (length & 127)) - 1) << (start & 127);
            (u128::from(b) & !field | u128::from(a) << (start & 127) & field) as u64
        }),
        "prmt" if opcode.modifiers.len() == 1 => lanewise(move |[a, b, selectors, _]| {
            let byte = |selector: u64| match ((b << 32 | kind.cut(a)) >> (8 * (selector & 7))) as u8 {
                byte if selector & 8 == 0 => byte,
                byte => (byte as i8 >> 7) as u8,
            };
            u32::from_le_bytes(from_fn(|index| byte(selectors >> (4 * index)))).into()
        }),
        _ => None,
    }
}
