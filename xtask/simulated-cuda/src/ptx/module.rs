//! A module's PTX, split into its variables and its kernels.

use super::parse::{Kernel, Scope, Variable, constant};
use crate::Fault;
use crate::global::Global;

/// The name of each kernel, and all the text that follows it.
pub fn entries(ptx: &str) -> impl Iterator<Item = (&str, &str)> {
    ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('('))
}

/// Parses every kernel, and puts the module's variables in `global`.
pub fn load(ptx: &str, global: &mut Global) -> Result<Vec<Kernel>, Fault> {
    let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    let is_code = |line: &&str| {
        let first = line.split_whitespace().next();
        !matches!(first, Some(".loc" | ".file" | ".version" | ".target" | ".address_size"))
    };
    let text = lines.filter(is_code).collect::<Vec<_>>().join(" ");
    let (mut scope, mut kernels) = (Scope::default(), Vec::new());
    for item in items(&text) {
        let head = item.split(['=', '{']).next().unwrap_or_default();
        let is = |directive| head.split_whitespace().any(|word| word == directive);
        let variable = || Variable::parse(head).ok_or_else(|| format!("`{head}` is malformed"));
        if let Some((name, rest)) = entries(item).next() {
            kernels.push(Kernel::parse(name, rest, &scope)?);
        } else if is(".shared") {
            scope.shared.push(variable()?);
        } else if is(".global") || is(".const") {
            let (variable, values) = (variable()?, item.split_once('=').map_or("", |(_, values)| values));
            scope.addresses.insert(variable.name.into(), initialize(&variable, values, global)?);
        }
    }
    Ok(kernels)
}

/// The declarations and definitions at the top level.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let items = text.split_inclusive(move |letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0 && matches!(letter, ';' | '}')
    });
    items.map(|item| item.trim_end_matches(';'))
}

fn initialize(variable: &Variable<'_>, values: &str, global: &mut Global) -> Result<u64, Fault> {
    let mut bytes = Vec::new();
    for value in values.split(['{', '}', ',', ' ']).filter(|value| !value.is_empty()) {
        let bits = constant(value).ok_or_else(|| format!("{}: `{value}` is not simulated", variable.name))?;
        bytes.extend(&bits.to_le_bytes()[..variable.element]);
    }
    bytes.resize(variable.bytes, 0);
    Ok(global.embed(&bytes))
}
