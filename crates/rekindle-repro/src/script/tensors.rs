//! Tensor arguments: their storages, their views of those, and their values.

use std::{
    ops::Range,
    path::{self, Path, PathBuf},
};

use serde_json::Value;

use crate::{
    event::Tensor,
    python::{quote, tuple},
};

/// The size in bytes of a dtype that PyTorch has, written as `torch.float16`.
pub fn element_size(dtype: &str) -> Option<u64> {
    match dtype.strip_prefix("torch.")? {
        "bool" | "int8" | "uint8" | "float4_e2m1fn_x2" => Some(1),
        "float8_e4m3fn" | "float8_e4m3fnuz" | "float8_e5m2" | "float8_e5m2fnuz"
        | "float8_e8m0fnu" => Some(1),
        "int16" | "uint16" | "float16" | "bfloat16" => Some(2),
        "int32" | "uint32" | "float32" => Some(4),
        "int64" | "uint64" | "float64" | "complex64" => Some(8),
        "complex128" => Some(16),
        _ => None,
    }
}

/// A launch's tensors, as the statements that build them into the dict `tensors`.
pub struct Tensors<'a> {
    views: Vec<View<'a>>,
}

struct View<'a> {
    name: &'a str,
    traced: &'a Tensor,
    stride: Vec<u64>,
    element_size: u64,
    /// From the start of its storage to the end of its last element, as addresses.
    reach: Range<u64>,
    /// Whether those addresses are the real ones.
    is_located: bool,
}

impl<'a> Tensors<'a> {
    pub fn new(traced: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<Self, String> {
        let view = |(name, traced)| {
            View::new(name, traced).map_err(|problem| format!("tensor {} {problem}", quote(name)))
        };
        Ok(Self { views: traced.map(view).collect::<Result<_, _>>()? })
    }

    pub fn statements(&self, trace_folder: &Path, missing: &mut Vec<String>) -> Vec<String> {
        let mut lines = Vec::new();
        for (index, views) in self.storages().iter().enumerate() {
            let start = views[0].reach.start;
            let size = views.iter().map(|view| view.reach.end - start).max().unwrap_or(0);
            let device = quote(views[0].traced.device.as_deref().unwrap_or("cuda"));
            lines.push(format!("storage_{index} = traced_storage({size}, {device})"));
            for View { name, traced, stride, element_size, reach, .. } in views {
                let offset = (reach.start - start) / element_size + traced.storage_offset;
                let (name, shape, stride) = (quote(name), tuple(&traced.shape), tuple(stride));
                // `element_size` has vouched for the dtype.
                let layout =
                    format!("{}, shape={shape}, stride={stride}, offset={offset}", traced.dtype);
                lines.push(format!("tensors[{name}] = traced_view(storage_{index}, {layout})"));
            }
        }
        let mut note = |what: &str, select: &dyn Fn(&View) -> bool| {
            let names = Vec::from_iter(
                self.views.iter().filter(|view| select(view)).map(|view| quote(view.name)),
            );
            missing.extend((!names.is_empty()).then(|| what.replace("{}", &names.join(", "))));
        };
        let blob = |view: &View| find_blob(view.traced.blob_path.as_deref()?, trace_folder);
        let is_drawn = |view: &View| blob(view).is_none() && !view.traced.shape.contains(&0);
        note("the trace lacks the strides of {}, so they are taken as contiguous", &|view| {
            view.traced.stride.is_none()
        });
        note("the trace lacks the addresses of {}, so they alias nothing", &|view| {
            view.traced.data_ptr.is_none()
        });
        note(
            "the saved values of {} were not found; put saved_tensors beside the trace",
            &|view| is_drawn(view) && view.traced.blob_path.is_some(),
        );
        note("the trace has only statistics of {}, so values are drawn to fit them", &|view| {
            is_drawn(view) && view.statistics().is_some()
        });
        note("the trace says that {} held NaNs or infinities, which are not reproduced", &|view| {
            is_drawn(view) && view.traced.mean.is_some() && view.statistics().is_none()
        });
        note(
            "the trace lacks the values of {}, so they are made up; trace with enable_tensor_blob_storage=True",
            &|view| is_drawn(view) && view.statistics().is_none(),
        );

        // Where tensors overlap, what is known best is written last.
        let mut fills = Vec::from_iter(self.views.iter().map(|view| {
            let tensor = format!("tensors[{}]", quote(view.name));
            match (blob(view), view.statistics()) {
                (Some(path), _) => {
                    (2, format!("fill_from_blob({tensor}, {})", quote(&path.to_string_lossy())))
                }
                (None, Some(statistics)) => {
                    (1, format!("fill_from_statistics({tensor}, {statistics})"))
                }
                (None, None) => (0, format!("fill_with_made_up_values({tensor})")),
            }
        }));
        fills.sort_by_key(|(certainty, _)| *certainty);
        lines.extend(fills.into_iter().map(|(_, line)| line));
        lines
    }

    /// Groups the views whose memory overlaps. In each group, the first starts lowest.
    fn storages(&self) -> Vec<Vec<&View<'a>>> {
        let mut views = Vec::from_iter(self.views.iter().enumerate());
        views.sort_by_key(|(_, view)| (view.is_located, &view.traced.device, view.reach.start));
        let mut storages: Vec<(usize, Vec<&View>)> = Vec::new();
        for (place, view) in views {
            match storages.last_mut().filter(|(_, others)| view.lies_in(others)) {
                Some((first, others)) => {
                    *first = place.min(*first);
                    others.push(view);
                }
                None => storages.push((place, vec![view])),
            }
        }
        // The order of the arguments, so that addresses do not show in the script.
        storages.sort_by_key(|(first, _)| *first);
        storages.into_iter().map(|(_, views)| views).collect()
    }
}

impl<'a> View<'a> {
    fn new(name: &'a str, traced: &'a Tensor) -> Result<Self, String> {
        let unknown = || format!("has the dtype {}, which is not known", quote(&traced.dtype));
        let element_size = element_size(&traced.dtype).ok_or_else(unknown)?;
        let stride = traced.stride.clone().unwrap_or_else(|| contiguous(&traced.shape));
        if stride.len() != traced.shape.len() {
            return Err("does not have one stride for each dimension".into());
        }
        let mut steps = traced.shape.iter().zip(&stride);
        let span = steps.try_fold(1, |span: u64, (len, step)| {
            span.checked_add(len.saturating_sub(1).checked_mul(*step)?)
        });
        let span = if traced.shape.contains(&0) { Some(0) } else { span };
        let size = span
            .and_then(|span| span.checked_add(traced.storage_offset)?.checked_mul(element_size));
        let size = size.filter(|size| *size < 1 << 48).ok_or("is larger than any memory")?;

        let address = traced
            .data_ptr
            .as_deref()
            .and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        let start = address.filter(|address| (1..1 << 63).contains(address));
        let start =
            start.and_then(|address| address.checked_sub(traced.storage_offset * element_size));
        let reach = start.unwrap_or(0)..start.unwrap_or(0) + size;
        Ok(Self { name, traced, stride, element_size, reach, is_located: start.is_some() })
    }

    fn lies_in(&self, storage: &[&Self]) -> bool {
        let first = storage[0];
        let is_comparable =
            self.is_located && first.is_located && self.traced.device == first.traced.device;
        is_comparable
            && storage.iter().any(|other| self.reach.start < other.reach.end)
            && (self.reach.start - first.reach.start).is_multiple_of(self.element_size)
    }

    /// As keyword arguments, if they are finite.
    fn statistics(&self) -> Option<String> {
        let Tensor { min, max, mean, std, .. } = self.traced;
        let [low, high, mean, std] =
            [min, max, mean, std].map(|value| value.as_ref().and_then(Value::as_f64));
        let (low, high) = (low?, high?);
        // The sums behind these two can overflow, and a single element has no deviation.
        let (mean, std) = (mean.unwrap_or(low.midpoint(high)), std.unwrap_or(high / 4. - low / 4.));
        Some(format!("low={low:?}, high={high:?}, mean={mean:?}, std={std:?}"))
    }
}

fn contiguous(shape: &[u64]) -> Vec<u64> {
    let after =
        |dim: usize| shape[dim + 1..].iter().fold(1, |step: u64, len| step.saturating_mul(*len));
    (0..shape.len()).map(after).collect()
}

/// The recorded path is that of the machine that was traced, so the trace's own folder comes first.
fn find_blob(recorded: &str, trace_folder: &Path) -> Option<PathBuf> {
    let name = Path::new(recorded).file_name()?.to_str()?;
    let saved = Path::new("saved_tensors").join(name.get(..2).unwrap_or_default()).join(name);
    let places = [&saved, &Path::new("..").join(&saved), Path::new(recorded), Path::new(name)];
    let found =
        places.into_iter().map(|place| trace_folder.join(place)).find(|path| path.is_file())?;
    path::absolute(found).ok()
}
