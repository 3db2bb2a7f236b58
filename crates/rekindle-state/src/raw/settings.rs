//! Compares settings field by field, so that a difference has a name.

use std::collections::{BTreeSet, HashMap};

use crate::{
    Difference,
    json::{Json, escape},
};

/// Calls `visit` with the dotted name of every field that either side has and, where the two
/// differ, with both.
pub fn compare(
    name: &str,
    sides: [Option<&Json>; 2],
    visit: &mut impl FnMut(&str, Option<[Option<&Json>; 2]>),
) {
    let objects = sides.map(|side| side.filter(|json| escape(json).is_none())?.as_object());
    if let [Some(a), Some(b)] = objects {
        visit(name, None);
        for key in BTreeSet::from_iter(a.keys().chain(b.keys())) {
            compare(&format!("{name}.{key}"), [a.get(key), b.get(key)], visit);
        }
    } else {
        visit(name, (sides[0] != sides[1]).then_some(sides));
    }
}

/// [`compare`], in the words of a mismatch.
pub fn walk(
    name: &str,
    stored: Option<&Json>,
    live: Option<&Json>,
    visit: &mut impl FnMut(&str, Option<Difference>),
) {
    let show = |side: Option<&Json>| side.map_or("no such setting".into(), Json::to_string);
    compare(name, [stored, live], &mut |name, sides| {
        visit(name, sides.map(|[stored, live]| Difference::new(name, show(stored), show(live))));
    });
}

/// Like [`walk`], for settings from another tool: only those that it recorded count.
///
/// Its `groups` have no names, so each of their `parameters` is compared with the live group that
/// lists it, or else with the live settings themselves.
pub fn walk_imported(
    name: &str,
    stored: Option<&Json>,
    live: Option<&Json>,
    visit: &mut impl FnMut(&str, Option<Difference>),
) {
    let Some(stored) = stored else { return };
    if stored.get(GROUPS).is_none() {
        return walk(name, Some(stored), live, visit);
    }
    let live_group: HashMap<_, _> = groups(live)
        .flat_map(|(key, group)| parameters(group).map(move |parameter| (parameter, key)))
        .collect();
    for (_, group) in groups(Some(stored)) {
        for key in BTreeSet::from_iter(parameters(group).map(|name| live_group.get(name))) {
            let (name, live) = match key {
                Some(key) => (format!("{name}.{GROUPS}.{key}"), live.map(|l| &l[GROUPS][key])),
                None => (name.to_owned(), live),
            };
            for (field, stored) in fields(Some(group)).filter(|(field, _)| *field != PARAMETERS) {
                let live = live.and_then(|live| live.get(field));
                walk(&format!("{name}.{field}"), Some(stored), live, visit);
            }
        }
    }
}

const GROUPS: &str = "groups";
const PARAMETERS: &str = "parameters";

fn fields(json: Option<&Json>) -> impl Iterator<Item = (&String, &Json)> {
    json.and_then(Json::as_object).into_iter().flatten()
}

fn groups(settings: Option<&Json>) -> impl Iterator<Item = (&String, &Json)> {
    fields(settings.map(|settings| &settings[GROUPS]))
}

fn parameters(group: &Json) -> impl Iterator<Item = &str> {
    group[PARAMETERS].as_array().into_iter().flatten().filter_map(Json::as_str)
}
