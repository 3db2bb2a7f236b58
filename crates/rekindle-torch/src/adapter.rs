//! What PEFT's configuration says beyond an adapter's tensors.

use rekindle_checkpoint::{Result, raw::Foreign};
use rekindle_weights::peft::{self, ImportedAdapter};

use crate::{error::full_list, layout::AdapterFiles, weights::Weights};

/// Reads what the checkpoint has to record, and tells the user of it.
pub fn read(
    files: &AdapterFiles,
    weights: &Weights,
    foreign: &mut Foreign,
) -> Result<ImportedAdapter> {
    let shapes = weights.named_shapes();
    let adapter = ImportedAdapter::new(&files.config_text, &files.metadata, shapes, &files.names)?;
    for (name, value) in &adapter.extras {
        foreign.add_extra(name.clone(), value.clone());
    }
    let Some(lora) = &adapter.settings.lora else { return Ok(adapter) };
    if !lora.unsupported.is_empty() {
        let names = full_list(&lora.unsupported);
        foreign
            .notes
            .push(format!("`Lora` lacks the adapter's {names}, so it cannot go on with it"));
        return Ok(adapter);
    }

    let (alpha, dropout) = (lora.alpha, lora.dropout);
    foreign.carried.push(format!("the adapter's settings: alpha {alpha}, dropout {dropout}"));
    foreign.notes.push(format!(
        "the names are PEFT's, so build the model under `builder.pp({:?})`",
        peft::PREFIX
    ));
    if adapter.settings.base.is_some() {
        foreign.carried.push("the hash of the adapter's base, which a resume checks".into());
    } else {
        let note = "the source does not record its base's content, so the program's is not checked";
        foreign.notes.push(note.into());
    }
    Ok(adapter)
}
