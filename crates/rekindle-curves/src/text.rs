//! Formats names and numbers for a terminal, as the charts do.

/// `text` without what a terminal would obey, or XML would refuse.
pub fn printable(text: &str) -> String {
    let is_unprintable = |character: char| {
        let steers_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        character.is_control() || steers_layout || matches!(character, '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_unprintable, "\u{fffd}")
}

/// [`printable`], and cut to `length` characters.
pub fn shortened(text: &str, length: usize) -> String {
    match text.char_indices().nth(length) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

/// `value` to four significant digits.
pub fn figure(value: f64) -> String {
    rounded(value, 4)
}

/// `value` to `digits` significant digits, with an exponent only if it is very large or small.
pub(crate) fn rounded(value: f64, digits: usize) -> String {
    let decimals = digits.saturating_sub(1);
    let nearest = format!("{value:.decimals$e}").parse().unwrap_or(value);
    if nearest == 0. {
        "0".into()
    } else if (1e-4..1e7).contains(&f64::abs(nearest)) {
        format!("{nearest}")
    } else if nearest.is_finite() {
        format!("{nearest:e}")
    } else {
        // The largest numbers round up to infinity.
        format!("{value:.decimals$e}")
    }
}
