/// Splits `items` into runs that weigh at most `limit`. A heavier item is a run by itself.
pub fn runs<T>(items: &[T], limit: u64, weight: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut total = 0u64;
    let joins = |previous: &T, next: &T| {
        total = total.saturating_add(weight(previous));
        let joins = total.saturating_add(weight(next)) <= limit;
        if !joins {
            total = 0;
        }
        joins
    };
    items.chunk_by(joins).collect()
}
