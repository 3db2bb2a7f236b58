//! The calls by which PyTorch pickles dicts and tensors.

use candle_core::DType;

use super::{Node, Result, Storages, numpy};
use crate::{item::Item, tensor::View};

const MALFORMED: &str = "it describes a tensor in a way that PyTorch does not";

/// What calling `function` with `arguments` would give.
pub fn call(nodes: &[Node], mut function: usize, mut arguments: usize) -> Result<Node> {
    let name_of = |index: usize| if let Node::Global(name) = &nodes[index] { &**name } else { "" };
    // A subclass of `Tensor` wraps the call that makes its data.
    if name_of(function) == "torch._tensor._rebuild_from_type_v2"
        && let &[inner, _class, inner_arguments, ..] = list(nodes, arguments)
    {
        (function, arguments) = (inner, inner_arguments);
    }
    let arguments = list(nodes, arguments);
    let [first, second] = [0, 1].map(|place| arguments.get(place).map(|index| &nodes[*index]));
    if let Some(node) = numpy::call(name_of(function), [first, second]) {
        return Ok(node);
    }
    Ok(match (name_of(function), first) {
        ("collections.OrderedDict" | "collections.defaultdict", _) => Node::Dict(Vec::new()),
        ("torch._utils._rebuild_tensor_v2", _) => Node::Leaf(tensor(nodes, arguments, false)?),
        ("torch._utils._rebuild_tensor_v3", _) => Node::Leaf(tensor(nodes, arguments, true)?),
        (
            "torch._utils._rebuild_parameter"
            | "torch._utils._rebuild_parameter_with_state"
            | "torch.torch_version.TorchVersion",
            Some(Node::Leaf(data)),
        ) => Node::Leaf(data.clone()),
        (name, _) if name.starts_with("torch._utils._rebuild") => {
            Node::Leaf(Item::Unheld("is sparse, quantised, sharded or without data".into()))
        }
        _ => Node::Leaf(Item::Object(match &nodes[function] {
            Node::Global(name) => name.clone(),
            _ => "object".into(),
        })),
    })
}

/// Resolves `("storage", class, key, device, length)`.
pub fn storage(nodes: &[Node], id: usize, storages: &Storages) -> Result<Node> {
    let &[_, class, key, ..] = list(nodes, id) else { return Err(MALFORMED) };
    let (Node::Global(class), Node::Leaf(Item::Text(key))) = (&nodes[class], &nodes[key]) else {
        return Err(MALFORMED);
    };
    let storage = Some(key).filter(|key| key.len() < 256).and_then(|key| storages.get(&**key));
    Ok(Node::Storage(
        storage.ok_or("it names a storage that is not in the file")?.clone(),
        class.clone(),
    ))
}

/// From a storage, an offset, a shape, strides, two that do not matter, perhaps a dtype, and
/// perhaps marks.
fn tensor(nodes: &[Node], arguments: &[usize], has_dtype: bool) -> Result<Item> {
    let &[storage, offset, shape, strides, _, _, ref rest @ ..] = arguments else {
        return Err(MALFORMED);
    };
    let Node::Storage(storage, class) = &nodes[storage] else { return Err(MALFORMED) };
    let mut rest = rest.iter().map(|index| &nodes[*index]);
    let name = match has_dtype.then(|| rest.next()) {
        None => class,
        Some(Some(Node::Global(dtype))) => dtype,
        Some(_) => return Err(MALFORMED),
    };
    let Some(dtype) = dtype(name) else {
        let name = String::from_iter(name.chars().take(40));
        return Ok(Item::Unheld(format!("is of {name:?}, which candle has no dtype for").into()));
    };
    if matches!(rest.next(), Some(Node::Dict(marks)) if !marks.is_empty()) {
        return Ok(Item::Unheld("is a negated view".into()));
    }
    let number = |index: &usize| match nodes[*index] {
        Node::Leaf(Item::Int(number)) => usize::try_from(number).map_err(|_| MALFORMED),
        _ => Err(MALFORMED),
    };
    // One past the limit on dimensions is enough to be refused.
    let numbers =
        |index| list(nodes, index).iter().take(33).map(number).collect::<Result<Vec<_>>>();
    let mut view =
        View::strided(storage, dtype, number(&offset)?, numbers(shape)?, &numbers(strides)?)?;
    view.was_bool = &**name == "torch.BoolStorage";
    Ok(Item::Tensor(view.into()))
}

fn dtype(name: &str) -> Option<DType> {
    Some(match name.strip_prefix("torch.")? {
        "DoubleStorage" => DType::F64,
        "FloatStorage" => DType::F32,
        "HalfStorage" => DType::F16,
        "BFloat16Storage" => DType::BF16,
        "LongStorage" => DType::I64,
        "IntStorage" => DType::I32,
        "ShortStorage" => DType::I16,
        "ByteStorage" | "BoolStorage" => DType::U8,
        "uint32" => DType::U32,
        "float8_e4m3fn" => DType::F8E4M3,
        "float8_e8m0fnu" => DType::F8E8M0,
        _ => return None,
    })
}

fn list(nodes: &[Node], index: usize) -> &[usize] {
    if let Node::List(items) = &nodes[index] { items } else { &[] }
}
