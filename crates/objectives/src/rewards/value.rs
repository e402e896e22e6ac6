//! The value of a number as people and models write it, in plain text or LaTeX.

use std::sync::LazyLock;

use regex::Regex;

/// Deeper brackets are no answer, and would exhaust the stack.
const MAX_DEPTH: usize = 24;

/// A number, with as much of its spelling as equality depends on.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Number {
    /// Without its percent sign.
    face: f64,
    is_percentage: bool,
    /// Whether it has a decimal point, and so may have been rounded.
    is_decimal: bool,
    /// A whole number that is too long for an f64.
    long_digits: Option<String>,
}

impl Number {
    /// As in math-verify: decimals agree to six places, and 25% is both 25 and a quarter.
    pub fn equals(&self, other: &Self) -> bool {
        let may_be_rounded = self.is_decimal || other.is_decimal;
        let agree = |a: f64, b: f64| {
            let rounded = [a, b].map(|value| (value * 1e6).round());
            (a - b).abs() <= 1e-14 * a.abs() && (a - b).abs() < 1.0
                || may_be_rounded && rounded[0] == rounded[1] && rounded[0] != 0.0
        };
        let digits = self.long_digits.as_ref().zip(other.long_digits.as_ref());
        digits.is_none_or(|(a, b)| a == b)
            && (agree(self.face, other.face) || agree(self.value(), other.value()))
    }

    fn value(&self) -> f64 {
        if self.is_percentage { self.face / 100.0 } else { self.face }
    }

    /// The value of `text`, if all of it is arithmetic.
    pub fn of_whole(text: &str) -> Option<Self> {
        let mut reader = Reader::new(text);
        let face = reader.sum()?;
        reader.finish(face, text).filter(|_| reader.rest.trim().is_empty())
    }

    /// Each value in prose, with its start and the text that follows it. There a dash may join a range, so nothing is
    /// added or subtracted.
    pub fn all_in(text: &str) -> impl Iterator<Item = (usize, Self, &str)> {
        // A minus is a sign only where it does not follow a word, a number or a bracket.
        static START: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?:\B-\$?)?(?:[0-9]|\B\.[0-9]|\\frac|\\sqrt|\\pi\b)").expect("a constant")
        });
        let mut from = 0;
        std::iter::from_fn(move || {
            loop {
                let found = START.find_at(text, from)?;
                let is_dash = found.as_str().starts_with('-') && text[..found.start()].ends_with(')');
                let start = found.start() + usize::from(is_dash);
                let mut reader = Reader::new(&text[start..]);
                let number = reader.product().and_then(|face| reader.finish(face, &text[start..]));
                from = (text.len() - reader.rest.len()).max(found.end());
                if let Some(number) = number {
                    return Some((start, number, reader.rest));
                }
            }
        })
    }
}

/// Reads arithmetic from the start of a text.
#[derive(Clone, Copy)]
struct Reader<'a> {
    rest: &'a str,
    depth: usize,
    is_decimal: bool,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str) -> Self {
        Self { rest: text, depth: 0, is_decimal: false }
    }

    /// `text` is what it began with.
    fn finish(&mut self, face: f64, text: &str) -> Option<Number> {
        let digits = text[..text.len() - self.rest.len()].replace([',', ' ', '-', '+'], "");
        let is_long = face.abs() >= 9e15 && digits.bytes().all(|byte| byte.is_ascii_digit());
        face.is_finite().then(|| Number {
            face,
            is_percentage: self.take(&["%", "percent"]),
            is_decimal: self.is_decimal,
            long_digits: is_long.then_some(digits),
        })
    }

    /// Passes one of `marks`, if it is next on this line.
    fn take(&mut self, marks: &[&str]) -> bool {
        let rest = marks.iter().find_map(|mark| self.rest.trim_start_matches(' ').strip_prefix(mark));
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    /// `read`, after one of `marks`. If either fails, nothing is passed.
    fn after(&mut self, marks: &[&str], read: fn(&mut Self) -> Option<f64>) -> Option<f64> {
        let mut ahead = *self;
        let value = ahead.take(marks).then(|| read(&mut ahead))??;
        *self = ahead;
        Some(value)
    }

    fn sum(&mut self) -> Option<f64> {
        let mut total = self.product()?;
        while self.rest.trim_start_matches(' ').starts_with(['+', '-']) {
            total += self.product()?;
        }
        Some(total)
    }

    fn product(&mut self) -> Option<f64> {
        let mut value = self.signed()?;
        loop {
            if let Some(factor) = self.after(&["\\times", "\\cdot", "×", "*"], Self::signed) {
                value *= factor;
            } else if let Some(divisor) = self.after(&["/", "\\div", "÷"], Self::signed) {
                value /= divisor;
            } else if ["\\sqrt", "\\pi"]
                .iter()
                .any(|name| self.rest.trim_start_matches(' ').starts_with(name))
            {
                value *= self.power()?;
            } else {
                return Some(value);
            }
        }
    }

    fn signed(&mut self) -> Option<f64> {
        let sign = if self.take(&["-$", "-"]) { -1.0 } else { 1.0 };
        self.take(&["+"]);
        Some(sign * self.power()?)
    }

    fn power(&mut self) -> Option<f64> {
        let base = self.atom()?;
        let exponent =
            |reader: &mut Self| Some(if reader.take(&["-"]) { -1.0 } else { 1.0 } * reader.atom()?);
        Some(self.after(&["^"], exponent).map_or(base, |exponent| base.powf(exponent)))
    }

    fn atom(&mut self) -> Option<f64> {
        if self.take(&["\\frac"]) {
            self.fraction()
        } else if self.take(&["\\sqrt"]) {
            let degree = if self.take(&["["]) { self.group("]")? } else { 2.0 };
            Some(self.argument()?.powf(1.0 / degree))
        } else if self.take(&["\\pi"]) {
            Some(std::f64::consts::PI)
        } else if self.take(&["{"]) {
            self.group("}")
        } else if self.take(&["("]) {
            self.group(")")
        } else {
            self.digits()
        }
    }

    fn fraction(&mut self) -> Option<f64> {
        Some(self.argument()? / self.argument()?)
    }

    /// A command's argument: a group, or a single digit.
    fn argument(&mut self) -> Option<f64> {
        if self.take(&["{"]) {
            return self.group("}");
        }
        let rest = self.rest.trim_start_matches(' ');
        let digit = rest.chars().next()?.to_digit(10)?;
        self.rest = &rest[1..];
        Some(digit.into())
    }

    /// What follows an opening bracket.
    fn group(&mut self, close: &str) -> Option<f64> {
        if self.depth >= MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let value = self.sum().filter(|_| self.take(&[close]))?;
        self.depth -= 1;
        Some(value)
    }

    fn digits(&mut self) -> Option<f64> {
        static DIGITS: LazyLock<Regex> = LazyLock::new(|| {
            let whole = r"[1-9][0-9]{0,2}(?:[, ][0-9]{3})+(?-u:\b)|[0-9]+";
            Regex::new(&format!(r"^ *(?:(?:{whole})(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"))
                .expect("a constant")
        });
        let text = DIGITS.find(self.rest)?.as_str();
        let value: f64 = text.replace([',', ' '], "").parse().ok()?;
        (self.rest, self.is_decimal) = (&self.rest[text.len()..], self.is_decimal || text.contains('.'));
        if self.depth > 0 || value.fract() != 0.0 {
            return Some(value);
        }
        // A mixed number, as in 2\frac{1}{2} or 2 1/2.
        static PART: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^ ([0-9]+)/([0-9]+)").expect("a constant"));
        if let Some((text, [above, below])) = PART.captures(self.rest).map(|found| found.extract()) {
            self.rest = &self.rest[text.len()..];
            return Some(value + above.parse::<f64>().ok()? / below.parse::<f64>().ok()?);
        }
        let part = |reader: &mut Self| reader.fraction().filter(|part| *part > 0.0);
        Some(value + self.after(&["\\frac"], part).unwrap_or(0.0))
    }
}
