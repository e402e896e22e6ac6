//! The bounds inside one expression. The engine allocates whatever a filter, a method or an operator asks for,
//! so each that can give more than it is given is checked before it runs.

use std::cell::RefCell;

use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::bounds::{MAX_TEXT_BYTES, deep_size, spend};

/// Filters that pass a value on: the left side of `*`, its right side, and an operand of a long expression.
pub(super) const LEFT: &str = "__left";
pub(super) const RIGHT: &str = "__right";
pub(super) const OPERAND: &str = "__operand";

thread_local! {
    /// The left sides of the products that are being worked out.
    static FACTORS: RefCell<Vec<Factor>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
enum Factor {
    Number(usize),
    Bytes(usize),
}

fn factor(value: &Value) -> Result<Factor, Error> {
    Ok(match value.kind() {
        ValueKind::Number | ValueKind::Bool => Factor::Number(value.as_usize().unwrap_or(usize::MAX)),
        _ => Factor::Bytes(deep_size(value)?),
    })
}

/// Forgets what a failed rendering on this thread left behind.
pub(super) fn reset() {
    FACTORS.with_borrow_mut(Vec::clear);
}

fn left(value: Value) -> Result<Value, Error> {
    let factor = factor(&value)?;
    FACTORS.with_borrow_mut(|factors| factors.push(factor));
    Ok(value)
}

/// The product stays as a left side if it `goes_on` with another `*`.
fn right(value: Value, goes_on: bool) -> Result<Value, Error> {
    let product = match (FACTORS.with_borrow_mut(Vec::pop), factor(&value)?) {
        (Some(Factor::Number(a)), Factor::Number(b)) => Factor::Number(a.saturating_mul(b)),
        (Some(Factor::Number(times)), Factor::Bytes(bytes))
        | (Some(Factor::Bytes(bytes)), Factor::Number(times)) => {
            spend(bytes.saturating_mul(times))?;
            Factor::Bytes(bytes * times)
        }
        (_, other) => other,
    };
    FACTORS.with_borrow_mut(|factors| factors.extend(goes_on.then_some(product)));
    Ok(value)
}

pub(super) fn install(environment: &mut Environment) {
    environment.add_filter(LEFT, left);
    environment.add_filter(RIGHT, right);
    environment.add_filter(OPERAND, |value: Value| spend(deep_size(&value)?).map(|()| value));
    macro_rules! checked {
        ($($name:ident)*) => {$(
            let filter = Value::from_function(filters::$name);
            environment.add_filter(stringify!($name), move |state: &State, Rest(all): Rest<Value>| {
                all.split_first().map_or(Ok(()), |(value, args)| check(stringify!($name), value, args))?;
                filter.call(state, &all)
            });
        )*};
    }
    checked!(batch capitalize chain escape format groupby indent join lines list lower map pprint reject rejectattr);
    checked!(replace reverse select selectattr slice sort split title unique upper zip);
    let escape = Value::from_function(filters::escape);
    environment.add_filter("e", move |state: &State, value: Value| {
        check("escape", &value, &[])?;
        escape.call(state, &[value])
    });
}

/// Checks the most that the filter or the method `name` can make of `value`.
pub(super) fn check(name: &str, value: &Value, args: &[Value]) -> Result<(), Error> {
    const ITEM: usize = size_of::<Value>();
    let text = value.as_str();
    let count = |needle: &str| text.map_or(MAX_TEXT_BYTES, |text| text.matches(needle).count());
    let argument = |at: usize| args.get(at).and_then(Value::as_str);
    let arguments = || args.iter().map(deep_size).sum::<Result<usize, Error>>();
    // A width or a count, by place or by name.
    let largest = || {
        let named = args
            .iter()
            .filter(|arg| arg.is_kwargs())
            .filter_map(|named| named.get_attr("width").ok()?.as_usize());
        args.iter().filter_map(Value::as_usize).chain(named).fold(4, usize::max)
    };
    let items = || text.map_or(value.len().unwrap_or(0), str::len);
    let size = match name {
        "replace" => {
            let matches = argument(0)
                .filter(|_| text.is_some())
                .map_or_else(|| deep_size(value), |from| Ok(count(from)))?;
            matches.saturating_mul(args.get(1).map_or(Ok(0), deep_size)?) + deep_size(value)?
        }
        "indent" => {
            text.map_or(1, |_| count("\n") + 1).saturating_mul(largest()).saturating_add(deep_size(value)?)
        }
        // As a method, it belongs to the text that goes between the items.
        "join" => {
            let gaps =
                args.first().and_then(Value::len).unwrap_or(0).saturating_mul(text.map_or(0, str::len));
            items()
                .saturating_mul(arguments()?)
                .min(if text.is_some() { gaps } else { usize::MAX })
                .saturating_add(deep_size(value)? + arguments()?)
        }
        "format" => {
            let digits = text
                .unwrap_or_default()
                .split(|c: char| !c.is_ascii_digit())
                .filter(|digits| !digits.is_empty());
            let widths =
                digits.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(0, usize::saturating_add);
            (count("%") + count("{"))
                .saturating_mul(arguments()?)
                .saturating_add(widths)
                .saturating_add(items())
        }
        "batch" | "slice" => largest().saturating_add(items()).saturating_mul(2 * ITEM),
        "split" | "rsplit" | "lines" | "splitlines" => {
            let pieces = argument(0)
                .map_or_else(|| text.map_or(0, |text| text.matches(char::is_whitespace).count()), count);
            pieces.saturating_mul(ITEM).saturating_add(items())
        }
        "chain" | "zip" => deep_size(value)? + arguments()?,
        "pprint" => deep_size(value)?.saturating_mul(16),
        "capitalize" | "escape" | "lower" | "title" | "upper" => deep_size(value)?,
        "groupby" | "list" | "map" | "reject" | "rejectattr" | "reverse" | "select" | "selectattr"
        | "sort" | "unique" => items().saturating_mul(ITEM),
        _ => return Ok(()),
    };
    spend(size)
}
