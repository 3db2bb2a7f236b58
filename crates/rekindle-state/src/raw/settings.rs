//! Compares settings field by field, so that a difference has a name.

use std::collections::BTreeSet;

use crate::{
    Difference,
    json::{Json, escape},
};

/// Calls `visit` with the dotted name and both sides of every setting that either side has.
pub fn walk(
    name: &str,
    stored: Option<&Json>,
    live: Option<&Json>,
    visit: &mut impl FnMut(&str, Option<Difference>),
) {
    let fields = |side: Option<&'_ Json>| {
        side.filter(|json| escape(json).is_none()).and_then(Json::as_object).cloned()
    };
    if let (Some(stored), Some(live)) = (fields(stored), fields(live)) {
        visit(name, None);
        for key in stored.keys().chain(live.keys()).collect::<BTreeSet<_>>() {
            walk(&format!("{name}.{key}"), stored.get(key), live.get(key), visit);
        }
    } else {
        let show = |side: Option<&Json>| side.map_or("no such setting".into(), Json::to_string);
        visit(name, (stored != live).then(|| Difference::new(name, show(stored), show(live))));
    }
}
