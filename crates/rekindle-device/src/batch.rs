//! Groups items so that each group has a bounded size.

/// Splits `items` into batches of at most `limit` in size. A larger item is a batch by itself.
pub fn batches<T>(items: &[T], limit: u64, size_of: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut batches = Vec::new();
    let mut start = 0;
    let mut total = 0u64;
    for (index, item) in items.iter().enumerate() {
        let size = size_of(item);
        if index > start && total.saturating_add(size) > limit {
            batches.push(&items[start..index]);
            start = index;
            total = 0;
        }
        total = total.saturating_add(size);
    }
    if start < items.len() {
        batches.push(&items[start..]);
    }
    batches
}
