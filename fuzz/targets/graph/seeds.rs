//! The graphs that the engine's tests hold to PyTorch, which have every operation and pattern.

use std::fs;
use std::sync::LazyLock;

use serde_json::{Value, from_value};
use trainer_core::{DType, Element, Tensor, with_elements};

use crate::case::{Case, Fill, Item, Kind, Leaf};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/engine/fixtures");

pub static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let mut paths = Vec::from_iter(fs::read_dir(FIXTURES).unwrap().map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "jsonl"));
    paths.sort();
    let text: String = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.filter_map(|record| case(record.get("graph")?)).collect()
});

fn case(graph: &Value) -> Option<Case> {
    let leaves = graph["leaves"].as_array()?.iter().map(leaf);
    let nodes = graph["nodes"].as_array()?.iter();
    let nodes = nodes.map(|it| Item::Op(it[0].to_string(), from_value(it[1].clone()).unwrap()));
    Some(Case { settings: 0, items: leaves.chain(nodes).collect() })
}

fn leaf(leaf: &Value) -> Item {
    let kinds =
        [("parameter", Kind::Parameter), ("field", Kind::Field), ("constant", Kind::Constant)];
    let (kind, source) =
        kinds.into_iter().find_map(|(key, kind)| Some((kind, leaf.get(key)?))).unwrap();
    let (dtype, fill) = match from_value::<Tensor>(source.clone()) {
        Ok(tensor) if !matches!(kind, Kind::Parameter) => (tensor.dtype(), fill(&tensor)),
        _ => (DType::Float32, Fill::Noise(-1.0, 1.0)),
    };
    Item::Leaf(Leaf { kind, dtype, shape: from_value(source["shape"].clone()).unwrap(), fill })
}

/// A causal mask stays one when its size is changed.
fn fill(tensor: &Tensor) -> Fill {
    let mut values: Vec<_> = with_elements!(&tensor.elements, all => all.iter().map(|it| it.to_f64().clamp(-1e39, 1e39)).collect());
    if let [.., rows @ (2..), columns @ (2..)] = tensor.shape[..]
        && let [below, above, ..] = values[..]
        && values.iter().enumerate().all(|(at, &value)| {
            value == if at % columns <= at / columns % rows { below } else { above }
        })
    {
        return Fill::Triangle(below, above);
    }
    values.truncate(24);
    Fill::Values(values)
}
