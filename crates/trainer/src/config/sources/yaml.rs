//! YAML from outside, within limits that its parser does not have.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// The parser's time grows with the square of their nesting. A long chat template has about a thousand.
const MAX_BRACKETS: usize = 4096;
/// For values and their text together, with each alias written out.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// About what a value takes besides its text.
const VALUE_BYTES: usize = 64;

/// A key that is given twice is refused.
pub(crate) fn parse(text: &str) -> Result<Value, String> {
    if text.matches(['[', '{']).count() > MAX_BRACKETS {
        return Err(format!(
            "a YAML file may have {MAX_BRACKETS} opening brackets; put long text in a file of its own"
        ));
    }
    let read = || {
        Allowance(&mut { MAX_EXPANDED_BYTES }).deserialize(serde_norway::Deserializer::from_str(text))?;
        let mut tree: serde_norway::Value = serde_norway::from_str(text)?;
        tree.apply_merge().map(|()| tree)
    };
    serde_json::to_value(read().map_err(|cause| cause.to_string())?).map_err(|cause| cause.to_string())
}

/// Walks a document, and stops once the bytes that are left have run out.
struct Allowance<'a>(&'a mut usize);

impl Allowance<'_> {
    fn spend<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        let too_large =
            || E::custom(format!("with its aliases written out it passes {} MiB", MAX_EXPANDED_BYTES >> 20));
        *self.0 = self.0.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Allowance<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, deserializer: D) -> Result<(), D::Error> {
        self.spend(VALUE_BYTES)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($kind:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Allowance<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value without a tag")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Allowance(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key_seed(Allowance(self.0))?.is_some() {
            fields.next_value_seed(Allowance(self.0))?;
        }
        Ok(())
    }
}
