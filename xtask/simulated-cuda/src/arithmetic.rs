//! The instructions in which each lane works alone. Approximate ones are exact here.

use std::array::from_fn;
use std::cmp::Ordering;

use crate::Lanes;
use crate::memory::Space;
use crate::types::{Opcode, Type};

/// Makes a result from up to four sources.
pub type Lanewise = Box<dyn Fn([&Lanes; 4]) -> Lanes + Send + Sync>;

fn lanewise(each: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Option<Lanewise> {
    Some(Box::new(move |[a, b, c, d]| from_fn(|lane| each([a[lane], b[lane], c[lane], d[lane]]))))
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
        "cvt" => convert(opcode, opcode.types[0], kind),
        "setp" => compare(opcode, kind),
        _ if kind.is_float() => float(opcode, kind),
        _ => integer(opcode, kind),
    }
}

fn round_down(exact: f64) -> u64 {
    let nearest = exact as f32;
    if f64::from(nearest) > exact { nearest.next_down() } else { nearest }.to_bits().into()
}

fn convert(opcode: &Opcode<'_>, to: Type, from: Type) -> Option<Lanewise> {
    if opcode.is_paired() {
        return lanewise(move |[high, low, ..]| to.round(from.float(high)) << 16 | to.round(from.float(low)));
    }
    if !to.is_float() && !from.is_float() {
        return lanewise(move |[a, ..]| to.integer(from.integer(a) as u64) as u64)
            .filter(|_| !opcode.has("sat"));
    }
    let whole: fn(f64) -> f64 = match *opcode.modifiers.first()? {
        "rni" => f64::round_ties_even,
        "rzi" => f64::trunc,
        "rmi" => f64::floor,
        "rpi" => f64::ceil,
        "sat" => |value| if value.is_nan() { 0.0 } else { value.clamp(0.0, 1.0) },
        "rm" if to == Type::F32 => return lanewise(move |[a, ..]| round_down(from.float(a))),
        "rp" if to == Type::F32 => return lanewise(move |[a, ..]| round_down(-from.float(a)) ^ 1 << 31),
        "rz" if to == Type::F32 => {
            return lanewise(move |[a, ..]| {
                round_down(from.float(a).abs()) | u64::from(from.float(a) < 0.0) << 31
            });
        }
        "rz" | "rm" | "rp" | "rna" => return None,
        _ => |value| value,
    };
    lanewise(move |[a, ..]| to.round(whole(from.float(a))))
}

fn compare(opcode: &Opcode<'_>, kind: Type) -> Option<Lanewise> {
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
    let holds = move |order| match order {
        Some(Ordering::Less) => less,
        Some(Ordering::Equal) => equal,
        Some(Ordering::Greater) => greater,
        None => unordered,
    };
    match kind.is_float() {
        _ if opcode.is_paired() || ["and", "or", "xor"].iter().any(|logic| opcode.has(logic)) => None,
        true => lanewise(move |[a, b, ..]| holds(kind.float(a).partial_cmp(&kind.float(b))).into()),
        false => lanewise(move |[a, b, ..]| holds(kind.integer(a).partial_cmp(&kind.integer(b))).into()),
    }
}

fn float(opcode: &Opcode<'_>, kind: Type) -> Option<Lanewise> {
    let exact: fn([f64; 3]) -> f64 = match opcode.name {
        "add" => |[a, b, _]| a + b,
        "sub" => |[a, b, _]| a - b,
        "mul" => |[a, b, _]| a * b,
        "div" => |[a, b, _]| a / b,
        "fma" => |[a, b, c]| a * b + c,
        "min" => |[a, b, _]| a.min(b),
        "max" => |[a, b, _]| a.max(b),
        "copysign" => |[a, b, _]| b.copysign(a),
        "neg" => |[a, ..]| -a,
        "abs" => |[a, ..]| a.abs(),
        "rcp" => |[a, ..]| a.recip(),
        "sqrt" => |[a, ..]| a.sqrt(),
        "rsqrt" => |[a, ..]| a.sqrt().recip(),
        "ex2" => |[a, ..]| a.exp2(),
        "lg2" => |[a, ..]| a.log2(),
        _ => return None,
    };
    let value = move |[a, b, c, _]: [u64; 4]| exact([kind.float(a), kind.float(b), kind.float(c)]);
    if opcode.is_paired() {
        lanewise(move |bits| kind.round(value(bits.map(|bits| bits >> 16))) << 16 | kind.round(value(bits)))
    } else if opcode.has("rm") && kind == Type::F32 {
        lanewise(move |bits| round_down(value(bits)))
    } else if ["rz", "rm", "rp", "sat"].iter().any(|mode| opcode.has(mode)) {
        None
    } else {
        lanewise(move |bits| kind.round(value(bits)))
    }
}

fn integer(opcode: &Opcode<'_>, kind: Type) -> Option<Lanewise> {
    let (width, int) = (kind.bits(), move |bits| kind.integer(bits));
    let product_shift = if opcode.has("hi") { width } else { 0 };
    let product = move |a, b| (int(a).wrapping_mul(int(b)) >> product_shift) as u64;
    // A reader takes only the bits of its own type, so results need not be cut to theirs.
    match opcode.name {
        _ if opcode.has("cc") || opcode.has("sat") => None,
        "add" => lanewise(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => lanewise(|[a, b, ..]| a.wrapping_sub(b)),
        "mul" => lanewise(move |[a, b, ..]| product(a, b)),
        "mad" => lanewise(move |[a, b, c, _]| product(a, b).wrapping_add(c)),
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
        "shl" => lanewise(move |[a, b, ..]| (int(a) << (b as u32).min(width)) as u64),
        "shr" => lanewise(move |[a, b, ..]| (int(a) >> (b as u32).min(width)) as u64),
        "shf" if opcode.has("wrap") => {
            let left = opcode.has("l");
            lanewise(move |[a, b, c, _]| (b << 32 | kind.cut(a)) >> if left { 32 - c % 32 } else { c % 32 })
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
