//! Numbers, and text from users and plugins, as the page shows them.

use std::time::{Duration, UNIX_EPOCH};

use trainer_base::limits::REPORT_LINE_BYTES;
use trainer_base::text::{clipped, printable};

/// As much of a name as is kept.
pub fn head(text: &str) -> &str {
    &text[..text.floor_char_boundary(REPORT_LINE_BYTES)]
}

/// A name or a line from a user or a plugin.
pub fn line(text: &str) -> String {
    printable(head(text)) + if text.len() > REPORT_LINE_BYTES { "…" } else { "" }
}

/// A message, which keeps its line breaks.
pub fn paragraph(text: &str) -> String {
    clipped(text.lines().map(printable).collect::<Vec<_>>().join("\n"))
}

/// As `1,234,567`.
pub fn count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// As `1 rank` or `2 ranks`.
pub fn several(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// To four significant digits, or whole.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e3..1e9 => {
            format!("{}{}", if value < 0.0 { "-" } else { "" }, count(size.round() as u64))
        }
        size @ 1e-3..1e3 => {
            let digits = format!("{value:.*}", (3.0 - size.log10().floor()).max(1.0) as usize);
            digits.trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => {
            let text = format!("{value:.2e}");
            text.replace("0e", "e").replace(".0e", "e")
        }
    }
}

/// As `25k`, for an axis.
pub fn short(value: f64) -> String {
    match value.abs() {
        1e4..1e6 => figure(value / 1e3) + "k",
        1e6..1e9 => figure(value / 1e6) + "M",
        _ => figure(value),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

pub fn bytes(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).to_string().replace(".0 ", " ")
}

/// In the two largest units.
pub fn duration(seconds: f64) -> String {
    let (large, small, units) = match seconds.round() as u64 {
        _ if seconds > 0.0 && seconds < 1.0 => return format!("{:.0}ms", seconds * 1e3),
        0..60 => return figure((seconds * 10.0).round() / 10.0) + "s",
        whole @ 60..3600 => (whole / 60, whole % 60, ["m", "s"]),
        whole @ 3600..86_400 => (whole / 3600, whole % 3600 / 60, ["h", "m"]),
        whole => (whole / 86_400, whole % 86_400 / 3600, ["d", "h"]),
    };
    match small {
        0 => format!("{large}{}", units[0]),
        _ => format!("{large}{} {small}{}", units[0], units[1]),
    }
}

/// An event's time.
pub fn date(time: f64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(time as u64);
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}
