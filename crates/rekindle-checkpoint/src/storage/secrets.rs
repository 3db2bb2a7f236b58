//! Keeps credentials out of error messages, although a server or a gateway may echo a request.

const HIDDEN: &str = "[hidden]";

/// The query parameter that holds an Azure signature: as it is sent, and as part of a URL that has
/// been escaped once more.
const SIGNATURE_PREFIXES: [&str; 3] = ["sig=", "sig%3D", "sig%3d"];

/// Hides each of `secrets`, and any signature in a URL.
///
/// A signature is found by the name of its parameter. Its text would not do, since the client and
/// each gateway escape `/`, `+` and `=` in their own way.
pub fn hide(text: &str, secrets: &[String]) -> String {
    let mut text = text.to_owned();
    for prefix in SIGNATURE_PREFIXES {
        text = hide_values_after(&text, prefix);
    }
    for secret in secrets {
        text = text.replace(secret, HIDDEN);
    }
    text
}

fn hide_values_after(text: &str, prefix: &str) -> String {
    let mut pieces = text.split(prefix);
    let mut hidden = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        // The rest of the query goes too: an escaped `/` may itself start with `&`.
        let ends_url = |c: char| c.is_whitespace() || "\"'<>)".contains(c);
        let end = piece.find(ends_url).unwrap_or(piece.len());
        hidden.push_str(prefix);
        hidden.push_str(HIDDEN);
        hidden.push_str(&piece[end..]);
    }
    hidden
}

/// Names an option in an error. What was typed as its name may be a key, as in `--option c2VjcmV0=`,
/// so it is repeated only if it looks like a name.
pub fn describe_option(name: &str, value: &str) -> String {
    const LONGEST_NAME: usize = 48;
    let is_made_of = |is_letter: fn(&u8) -> bool| {
        name.bytes().all(|byte| is_letter(&byte) || b"_-".contains(&byte))
    };
    let has_one_case = is_made_of(u8::is_ascii_lowercase) || is_made_of(u8::is_ascii_uppercase);
    // Base64 ends in padding, which would pass for the `=` after a name.
    let has_value = !value.trim_matches('=').is_empty();
    if has_one_case && has_value && name.len() <= LONGEST_NAME {
        format!("the option `{name}`")
    } else {
        "an option (not repeated here, since it may hold a key)".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_hidden_however_it_is_escaped() {
        for query in [
            "?sv=1&sig=s3c/r3t+k3y=",
            "?sig=s3c%2Fr3t%2Bk3y%3D&sv=1",
            "%3Fsv%3D1%26sig%3Ds3c%252Fr3t%252Bk3y%253D",
            "?sv=1&amp;sig=s3c&#x2F;r3t&#x2B;k3y&#x3D;",
            r"?sig=s3c\/r3t+k3y=",
        ] {
            let hidden = hide(&format!("cannot GET /run{query} (twice: {query})"), &[]);
            assert!(["s3c", "r3t", "k3y"].iter().all(|part| !hidden.contains(part)), "{hidden}");
            assert!(hidden.starts_with("cannot GET /run") && hidden.contains(" (twice: "));
        }
    }
}
