//! What names say: patterns that select nodes, and which inputs are masks.

/// Whether `name` is `pattern`, in which `*` stands for any text.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

/// Whether an input of this name is a mask. ONNX has no other way to say so.
pub fn is_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask")
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn a_star_stands_for_any_text() {
        for pattern in ["/layer.1/Add", "*", "/layer*", "*Add", "*layer*/*", "/layer.1/Add*"] {
            assert!(matches_pattern(pattern, "/layer.1/Add"), "{pattern}");
        }
        for pattern in ["", "/layer.1", "*layer", "*Add*layer*", "/layer.1/A*Add"] {
            assert!(!matches_pattern(pattern, "/layer.1/Add"), "{pattern}");
        }
    }
}
