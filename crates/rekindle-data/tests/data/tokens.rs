//! Token files, as nanoGPT, llm.c and NumPy write them.

use std::{fs, ops::Range, path::Path};

use rekindle_data::{Tokens, Width};
use tempfile::tempdir;

use crate::*;

/// Little-endian integers of `size` bytes.
fn raw(tokens: Range<i64>, size: usize) -> Vec<u8> {
    tokens.flat_map(|token| token.to_le_bytes().into_iter().take(size)).collect()
}

fn llmc(magic: u32, version: u32, tokens: Range<i64>, size: usize) -> Vec<u8> {
    let count = tokens.clone().count() as u32;
    let mut bytes = [magic, version, count].map(u32::to_le_bytes).concat();
    bytes.resize(1024, 0);
    bytes.extend(raw(tokens, size));
    bytes
}

fn npy(dtype: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let fields = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}");
    let header = format!("{fields:117}\n");
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), values].concat()
}

fn all_of(tokens: &Tokens) -> Result<Vec<u32>> {
    let whole = tokens.windows(tokens.count() as usize);
    Ok(Loader::new(whole).next_batch()?.flatten_all()?.to_vec1()?)
}

#[test]
fn every_kind_of_file_gives_its_tokens() -> Result<()> {
    let folder = tempdir()?;
    let cases = [
        (raw(60_000..60_012, 2), Some(Width::U16)),
        (raw(60_000..60_012, 4), Some(Width::U32)),
        (llmc(20240520, 1, 60_000..60_012, 2), None),
        (llmc(20240520, 1, 60_000..60_012, 2), Some(Width::U16)),
        (llmc(20240801, 7, 60_000..60_012, 4), None),
        (npy("<u2", "(12,)", &raw(60_000..60_012, 2)), None),
        (npy("<i4", "(3, 4)", &raw(60_000..60_012, 4)), None),
        (npy("<i8", "(12,)", &raw(60_000..60_012, 8)), None),
    ];
    for (bytes, width) in cases {
        let path = folder.path().join("tokens.bin");
        fs::write(&path, bytes)?;
        let tokens = match width {
            Some(width) => Tokens::open_with_width(&path, width)?,
            None => Tokens::open(&path)?,
        };
        assert_eq!(all_of(&tokens)?, Vec::from_iter(60_000..60_012));
    }
    Ok(())
}

#[test]
fn a_pattern_joins_its_files_in_order_however_many_there_are() -> Result<()> {
    let parent = tempdir()?;
    let folder = parent.path().join("data [v2]");
    fs::create_dir(&folder)?;
    for number in 0..200 {
        fs::write(folder.join(format!("{number:03}.bin")), raw(3 * number..3 * number + 3, 2))?;
    }
    fs::write(folder.join("._000.bin"), "what macOS leaves beside a copy")?;

    let tokens = Tokens::open_with_width(folder.join("*.bin"), Width::U16)?;
    assert_eq!(all_of(&tokens)?, Vec::from_iter(0..600));
    let batch = Loader::new(tokens.windows(5)).batch(2).next_batch()?;
    assert_eq!(batch.to_vec2::<u32>()?, [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]);
    assert!(matches!(Tokens::open(folder.join("*.npy")), Err(Error::NoFiles { .. })));
    Ok(())
}

#[test]
fn a_width_is_asked_for_and_held_against_a_header() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("train.bin");
    fs::write(&path, raw(0..8, 4))?;
    assert!(matches!(Tokens::open(&path), Err(Error::UnknownWidth { .. })));

    fs::write(&path, llmc(20240801, 7, 0..8, 4))?;
    let message = Tokens::open_with_width(&path, Width::U16).unwrap_err().to_string();
    assert!(message.contains("holds u32 tokens by its header, and not u16"), "{message}");
    Ok(())
}

#[test]
fn a_file_with_a_header_is_refused_wherever_it_is_cut() -> Result<()> {
    let folder = tempdir()?;
    let files =
        [("a.bin", llmc(20240520, 1, 0..4, 2)), ("a.npy", npy("<u2", "(4,)", &raw(0..4, 2)))];
    for (name, bytes) in files {
        let path = folder.path().join(name);
        for size in 0..bytes.len() {
            fs::write(&path, &bytes[..size])?;
            assert!(Tokens::open(&path).is_err(), "{name} of {size} bytes");
        }
    }
    Ok(())
}

#[test]
fn what_holds_no_tokens_is_refused_with_the_reason() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("tokens.bin");
    let cases = [
        (vec![1, 2, 3], "no whole number of u16 tokens"),
        (Vec::new(), "is empty"),
        (llmc(20240520, 2, 0..4, 2), "version 2"),
        (npy("<f2", "(4,)", &raw(0..4, 2)), "has the dtype `<f2`"),
        (npy(">u2", "(4,)", &raw(0..4, 2)), "has the dtype `>u2`"),
        (npy("<i2", "(4,)", &raw(-1..3, 2)), "holds -1"),
    ];
    let read = |path: &Path| all_of(&Tokens::open_with_width(path, Width::U16)?);
    for (bytes, expected) in cases {
        fs::write(&path, bytes)?;
        let message = read(&path).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("tokens.bin"), "{message}");
    }
    Ok(())
}

#[test]
fn a_file_that_is_cut_during_the_run_is_an_error() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("train.bin");
    fs::write(&path, raw(0..100, 2))?;
    let tokens = Tokens::open_with_width(&path, Width::U16)?;
    fs::File::options().write(true).open(&path)?.set_len(50)?;
    let message = Loader::new(tokens.windows(4)).next_batch().unwrap_err().to_string();
    assert!(
        message.contains("has been cut since it was opened, from 200 bytes to 50"),
        "{message}"
    );
    Ok(())
}

/// Megatron's index for one sequence of `count` tokens.
fn megatron_index(code: u8, count: i32) -> Vec<u8> {
    let mut bytes = b"MMIDIDX\0\0".to_vec();
    bytes.extend(1_u64.to_le_bytes());
    bytes.push(code);
    bytes.extend([1_u64, 2].map(u64::to_le_bytes).concat());
    bytes.extend(count.to_le_bytes());
    bytes.extend([0_i64, 0, 1].map(i64::to_le_bytes).concat());
    bytes
}

#[test]
fn raw_tokens_may_be_called_npy() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("part-0-00000.npy");
    fs::write(&path, raw(70_000..70_012, 4))?;
    assert!(matches!(Tokens::open(&path), Err(Error::UnknownWidth { .. })));
    assert_eq!(
        all_of(&Tokens::open_with_width(&path, Width::U32)?)?,
        Vec::from_iter(70_000..70_012)
    );
    Ok(())
}

#[test]
fn megatrons_index_gives_the_width_and_is_never_read_as_tokens() -> Result<()> {
    let folder = tempdir()?;
    let [tokens, index] = ["corpus.bin", "corpus.idx"].map(|name| folder.path().join(name));
    for (code, size, other_width) in [(4, 4, Width::U16), (8, 2, Width::U32)] {
        fs::write(&tokens, raw(60_000..60_012, size))?;
        fs::write(&index, megatron_index(code, 12))?;
        for pattern in [&tokens, &folder.path().join("corpus*")] {
            assert_eq!(all_of(&Tokens::open(pattern)?)?, Vec::from_iter(60_000..60_012));
        }
        let message = Tokens::open_with_width(&tokens, other_width).unwrap_err().to_string();
        assert!(message.contains(&format!("{size} bytes by its index `corpus.idx`")), "{message}");
    }
    let message = Tokens::open_with_width(&index, Width::U16).unwrap_err().to_string();
    assert!(message.contains("give the `.bin` file"), "{message}");

    fs::write(&index, megatron_index(8, 13))?;
    assert!(Tokens::open(&tokens).unwrap_err().to_string().contains("says 26"));
    let whole = megatron_index(8, 12);
    for size in 9..46 {
        fs::write(&index, &whole[..size])?;
        assert!(Tokens::open(&tokens).unwrap_err().to_string().contains("corpus.idx` is cut"));
    }
    Ok(())
}

#[test]
fn litgpts_header_is_not_read_as_tokens() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("packed.bin");
    let header = [b"LITPKDS", &1_u64.to_le_bytes()[..], &[8], &12_u64.to_le_bytes()].concat();
    fs::write(&path, [header, raw(100..112, 2)].concat())?;
    for tokens in [Tokens::open(&path)?, Tokens::open_with_width(&path, Width::U16)?] {
        assert_eq!(all_of(&tokens)?, Vec::from_iter(100..112));
    }
    Ok(())
}

#[test]
fn four_byte_tokens_are_not_taken_for_twice_as_many_of_two() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("train.bin");
    fs::write(&path, raw(65_500..65_600, 4))?;
    let message = Tokens::open_with_width(&path, Width::U16).unwrap_err().to_string();
    assert!(message.contains("give `Width::U32`"), "{message}");
    Ok(())
}

#[test]
#[ignore = "needs REKINDLE_CORPUS"]
fn corpus_files_of_dolma_megatron_and_litgpt_give_their_tokens() -> Result<()> {
    let field = Path::new(&std::env::var("REKINDLE_CORPUS")?).join("field");
    let dolma = field.join("headerless-npy/part-0-00000.npy");
    let megatron = field.join("width-beside-the-file/corpus.bin");
    for tokens in [Tokens::open_with_width(&dolma, Width::U32)?, Tokens::open(&megatron)?] {
        assert_eq!(tokens.count(), 64);
        assert_eq!(all_of(&tokens)?[..4], [1999, 3998, 5997, 7996]);
    }
    assert!(matches!(Tokens::open(&dolma), Err(Error::UnknownWidth { .. })));
    assert!(Tokens::open_with_width(&megatron, Width::U16).is_err());

    let litgpt = field.join("width-beside-the-file/packed.bin");
    assert_eq!(Tokens::open_with_width(litgpt, Width::U16)?.count(), 64);
    Ok(())
}
