//! The Markdown pages are doctests too, and a line that rustdoc hides would show on the page.

use std::fs;

use anyhow::{Result, bail};

use crate::programs::{Run, command};

pub fn check() -> Result<()> {
    for page in command("git", "ls-files *.md").read()?.lines() {
        if let Some(line) = find_hidden_line(&fs::read_to_string(page)?) {
            bail!(
                "{page}:{line} starts with `#`, which only rustdoc hides; make it part of the example"
            );
        }
    }
    Ok(())
}

/// The number of the first line in a Rust block that rustdoc would hide.
fn find_hidden_line(page: &str) -> Option<usize> {
    let mut is_in_rust = false;
    for (number, line) in (1..).zip(page.lines().map(str::trim)) {
        if let Some(language) = line.strip_prefix("```") {
            is_in_rust = language.starts_with("rust");
        } else if is_in_rust && (line == "#" || line.starts_with("# ")) {
            return Some(number);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::find_hidden_line;

    #[test]
    fn only_a_hidden_line_of_rust_is_found() {
        let page = "# Title\n```sh\n# comment\n```\n```rust,no_run\n#[test]\n# use x;\n```\n";
        assert_eq!(find_hidden_line(page), Some(7));
        assert_eq!(find_hidden_line(&page.replace("# use", "use")), None);
    }
}
