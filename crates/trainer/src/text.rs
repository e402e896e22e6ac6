//! Numbers as messages show them.

/// `1234567` as `1,234,567`.
pub(crate) fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// Bytes in MiB or GiB.
pub(crate) fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        small @ ..1024.0 => format!("{small:.0} MiB"),
        large => format!("{:.2} GiB", large / 1024.0),
    }
}
