use candle_core::DType;

/// Whether these little-endian values hold no NaN and no infinity.
pub fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    // The bits that are all set in a non-finite value, in each lane of a word. They end just below
    // the sign, so adding the lowest of them carries into the sign exactly when all are set.
    let mask: u64 = match dtype {
        DType::F64 => 0x7ff0_0000_0000_0000,
        DType::F32 => 0x7f80_0000_7f80_0000,
        DType::BF16 => 0x7f80_7f80_7f80_7f80,
        DType::F16 => 0x7c00_7c00_7c00_7c00,
        DType::F8E4M3 => 0x7f7f_7f7f_7f7f_7f7f,
        DType::F8E8M0 => return !bytes.contains(&0xff),
        _ => return true,
    };
    let lowest = mask & !(mask << 1);
    let signs = (mask << 1) & !mask;
    let carries = |word: &[u8; 8]| (u64::from_le_bytes(*word) & mask) + lowest;

    let (words, tail) = bytes.as_chunks::<8>();
    let mut last_word = [0; 8];
    last_word[..tail.len()].copy_from_slice(tail);

    // With no early exit, the compiler vectorises this loop.
    let mut all_carries = carries(&last_word);
    for word in words {
        all_carries |= carries(word);
    }
    all_carries & signs == 0
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};

    use super::*;

    #[test]
    fn agrees_with_candle_on_every_exponent_in_every_lane() {
        for dtype in [DType::F8E4M3, DType::F16, DType::BF16, DType::F32, DType::F64] {
            let width = dtype.size_in_bytes();
            let value = |top: u16| {
                let word = (u64::from(top) << 48).to_le_bytes();
                word[8 - width..].to_vec()
            };
            let values: Vec<_> = (0..=u16::MAX).step_by(7).map(value).collect();
            let tensor =
                Tensor::from_raw_buffer(&values.concat(), dtype, &[values.len()], &Device::Cpu);
            // candle never returns from casting `F8E4M3` straight to `F64`.
            let widened = tensor.unwrap().to_dtype(if width < 8 { DType::F32 } else { dtype });
            let expected = widened.unwrap().to_dtype(DType::F64).unwrap().to_vec1::<f64>().unwrap();
            assert!(expected.iter().any(|value| !value.is_finite()));
            for (index, (value, expected)) in values.iter().zip(expected).enumerate() {
                let bytes = [&vec![0; index % 9 * width][..], value].concat();
                assert_eq!(all_finite(dtype, &bytes), expected.is_finite(), "{dtype:?} {value:x?}");
            }
        }
    }
}
