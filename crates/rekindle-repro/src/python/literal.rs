use serde_json::Value;

/// A string literal, in printable ASCII. All text from a trace enters a script through this.
pub fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.into(),
        '\n' => "\\n".into(),
        ..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

pub fn tuple(items: impl IntoIterator<Item = impl ToString>) -> String {
    match &Vec::from_iter(items.into_iter().map(|item| item.to_string()))[..] {
        [only] => format!("({only},)"),
        items => format!("({})", items.join(", ")),
    }
}

/// Arrays become tuples, which Triton takes as arguments.
pub fn literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => quote(text),
        Value::Array(items) => tuple(items.iter().map(literal)),
        Value::Object(fields) => {
            let fields =
                fields.iter().map(|(key, value)| format!("{}: {}", quote(key), literal(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
    }
}
