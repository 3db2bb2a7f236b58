//! The order of a shuffled epoch.

/// The index of the item at `position` in a shuffled epoch of `len` items. It takes no memory, and
/// gives the same order in every release, since stored positions depend on it.
///
/// ```
/// use rekindle_data::shuffled_index;
///
/// let mut order = Vec::from_iter((0..5).map(|position| shuffled_index(position, 5, 7, 0)));
/// order.sort();
/// assert_eq!(order, [0, 1, 2, 3, 4]);
/// ```
///
/// # Panics
///
/// If `position` is not below `len`.
pub fn shuffled_index(position: u64, len: u64, seed: u64, epoch: u64) -> u64 {
    assert!(position < len, "position {position} is not within an epoch of {len} items");
    // A Feistel network over the next power of 4, applied until the result is in range.
    const ROUNDS: u64 = 8;
    let index_bits = u64::BITS - (len - 1).leading_zeros();
    // Halves of under 3 bits would leave some orders far likelier than others.
    let half_bits = index_bits.div_ceil(2).max(3);
    let mask = (1 << half_bits) - 1;
    let key = mix(mix(seed) ^ epoch);

    let mut index = position;
    loop {
        let mut left = index >> half_bits;
        let mut right = index & mask;
        for round in 0..ROUNDS {
            let round_input = (round << 32) | right;
            let next_right = left ^ (mix(key ^ round_input) & mask);
            left = right;
            right = next_right;
        }
        index = (left << half_bits) | right;
        if index < len {
            return index;
        }
    }
}

/// The output function of the `SplitMix64` generator.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
