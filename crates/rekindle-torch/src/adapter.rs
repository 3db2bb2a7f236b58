//! What PEFT's configuration says beyond an adapter's tensors.

use rekindle_checkpoint::raw::Foreign;
use rekindle_weights::peft::{self, ImportedAdapter};

use crate::{error::full_list, layout::AdapterFiles, weights::Weights};

/// Reads what the checkpoint has to record, and tells the user of it.
pub fn read(
    files: &AdapterFiles,
    weights: &Weights,
    foreign: &mut Foreign,
) -> Option<ImportedAdapter> {
    foreign.add_extra(peft::CONFIG_EXTRA.into(), files.config.clone());
    let adapter = ImportedAdapter::new(&files.config, &files.metadata, weights.named_shapes())?;
    let lora = adapter.settings.lora.as_ref()?;
    if !lora.unsupported.is_empty() {
        let names = full_list(&lora.unsupported);
        foreign
            .notes
            .push(format!("`Lora` lacks the adapter's {names}, so it cannot go on with it"));
        return Some(adapter);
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
    Some(adapter)
}
