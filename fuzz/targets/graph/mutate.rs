//! Changes that leave most of a graph valid. They know operations only by the seeds' JSON, so a new
//! operation is fuzzed once it has a fixture.

use serde_json::{Value, json};
use trainer_core::op::{Binary, Reduce, Unary};
use trainer_core::{DType, Random, TensorType};
use trainer_fuzz::mutate::{EDGES, pick};

use crate::case::{Case, Fill, Item, Kind, Leaf};
use crate::seeds::CASES;

/// Around the widths of vectors and tiles.
const SIZES: [u32; 24] =
    [0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 48, 65, 512];
const VAST: [u32; 6] = [4096, 1 << 16, 1 << 20, 1 << 24, 1 << 30, i32::MAX as u32];
const FLOATS: [f64; 12] =
    [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-40, 0.999_999, 1e9, -1e9, 1e39, -1e39];

pub fn mutate(case: &mut Case, random: &mut Random) {
    let at = random.below(case.items.len() as u64) as usize;
    let (graph, nodes) = case.model();
    let types = Vec::from_iter(nodes.iter().map(|&node| graph.type_of(node).ok().cloned()));
    let own = types[at].clone().unwrap_or(TensorType::float([]));
    match random.below(16) {
        0 | 1 => case.settings ^= (random.bits() & random.bits() & random.bits()) as u32,
        2..=4 if !own.shape.is_empty() => {
            let sizes = [(pick(random, &own.shape) as u32, size(random))];
            case.items.iter_mut().for_each(|item| resize(item, &sizes));
        }
        5..=7 => change(&mut case.items[at], random),
        8 => {
            let inputs = case.items[at].inputs_mut();
            if let Some(input) = inputs.get_mut(random.below(inputs.len().max(1) as u64) as usize) {
                *input = random.below(at as u64 + 1) as u32;
            }
        }
        9 if at > 0 => {
            let stand_in = case.items.remove(at).inputs_mut().first().copied().unwrap_or(0);
            renumber(&mut case.items[at..], |input| match input.cmp(&(at as u32)) {
                std::cmp::Ordering::Less => input,
                std::cmp::Ordering::Equal => stand_in,
                std::cmp::Ordering::Greater => input - 1,
            });
        }
        10 | 11 => insert(case, at, graft(at, &own, random), random),
        _ => insert(case, at, follower(at as u32, &own, random), random),
    }
}

fn size(random: &mut Random) -> u32 {
    if random.chance(0.06) { pick(random, &VAST) } else { pick(random, &SIZES) }
}

fn renumber(items: &mut [Item], number: impl Fn(u32) -> u32) {
    items.iter_mut().flat_map(Item::inputs_mut).for_each(|input| *input = number(*input));
}

/// After `at`. Most of its readers then read the last new item.
fn insert(case: &mut Case, at: usize, new: Vec<Item>, random: &mut Random) {
    for input in case.items[at + 1..].iter_mut().flat_map(Item::inputs_mut) {
        if *input > at as u32 || *input == at as u32 && random.chance(0.8) {
            *input = input.saturating_add(new.len() as u32);
        }
    }
    case.items.splice(at + 1..at + 1, new);
}

/// Replaces each first size by its second.
fn resize(item: &mut Item, sizes: &[(u32, u32)]) {
    let new = |old: u64| sizes.iter().find(|it| u64::from(it.0) == old).map(|it| it.1);
    match item {
        Item::Leaf(leaf) => {
            leaf.shape.iter_mut().for_each(|it| *it = new((*it).into()).unwrap_or(*it))
        }
        Item::Op(json, _) => edit(json, |attributes| {
            for (key, value) in attributes {
                if let ("shape" | "count", Some(size)) = (&*key, value.as_u64().and_then(new)) {
                    *value = size.into();
                }
            }
        }),
        _ => {}
    }
}

/// Shows `change` each number, word and flag of an operation's attributes, with its key.
fn edit(json: &mut String, change: impl FnOnce(Vec<(String, &mut Value)>)) {
    let Ok(Value::Object(mut op)) = serde_json::from_str(json) else { return };
    let mut attributes = Vec::new();
    for (key, value) in op.iter_mut().filter(|(key, _)| *key != "op") {
        match value {
            Value::Array(all) => attributes.extend(all.iter_mut().map(|it| (key.clone(), it))),
            one => attributes.push((key.clone(), one)),
        }
    }
    change(attributes);
    *json = Value::Object(op).to_string();
}

fn change(item: &mut Item, random: &mut Random) {
    match item {
        Item::Leaf(leaf) => change_leaf(leaf, random),
        Item::Op(json, _) if random.chance(0.05) => {
            let mut bytes = [json.as_bytes(), &[0; 16]].concat();
            let length = libfuzzer_sys::fuzzer_mutate(&mut bytes, json.len(), json.len() + 16);
            *json = String::from_utf8_lossy(&bytes[..length]).into();
        }
        Item::Op(_, inputs) if random.chance(0.05) => drop(inputs.pop()),
        Item::Op(_, inputs) if random.chance(0.05) => inputs.extend(inputs.first().copied()),
        Item::Op(json, _) => edit(json, |mut attributes| {
            random.shuffle(&mut attributes);
            for (key, value) in attributes.into_iter().take(1 + random.below(2) as usize) {
                *value = match *value {
                    Value::Bool(flag) => json!(!flag),
                    Value::String(_) => word(&key, random),
                    _ if value.is_f64() => json!(pick(random, &FLOATS)),
                    _ if random.chance(0.1) => json!(pick(random, &EDGES)),
                    _ if random.chance(0.3) => json!(size(random)),
                    _ => json!(
                        value.as_i64().unwrap_or(0).wrapping_add(pick(random, &[-2, -1, 1, 2]))
                    ),
                };
            }
        }),
        _ => {}
    }
}

/// One that some seed has under this key.
fn word(key: &str, random: &mut Random) -> Value {
    let mut tries = (0..200).filter_map(|_| match seed(random).items.last()? {
        Item::Op(json, _) if json.contains(key) => serde_json::from_str::<Value>(json).ok(),
        _ => None,
    });
    tries.next().map_or(Value::Null, |op| op[key].clone())
}

fn seed(random: &mut Random) -> &'static Case {
    &CASES[random.below(CASES.len() as u64) as usize]
}

fn change_leaf(leaf: &mut Leaf, random: &mut Random) {
    let axis = random.below(leaf.shape.len() as u64 + 1) as usize;
    let [one, other] = [(); 2].map(|()| pick(random, &FLOATS));
    match random.below(12) {
        0..=2 => {
            let kinds = [Kind::Parameter, Kind::Frozen, Kind::Counter, Kind::Field, Kind::Constant];
            leaf.kind = pick(random, &kinds);
        }
        3 => leaf.dtype = pick(random, &[DType::Float32, DType::Int64, DType::Uint8]),
        4 => leaf.fill = Fill::Values(vec![one]),
        5 => leaf.fill = Fill::Noise(one, if random.chance(0.5) { other } else { 20.0 }),
        6 => leaf.fill = if random.chance(0.5) { Fill::Triangle(one, other) } else { Fill::NaN },
        7 if axis < leaf.shape.len() => drop(leaf.shape.remove(axis)),
        8.. if axis < leaf.shape.len() => leaf.shape[axis] = size(random),
        _ => leaf.shape.insert(axis, size(random)),
    }
}

/// A seed, resized so that item `at` can stand for one of its leaves.
fn graft(at: usize, own: &TensorType, random: &mut Random) -> Vec<Item> {
    for _ in 0..50 {
        let items = &seed(random).items;
        let place = random.below(items.len().min(4) as u64) as usize;
        if let Item::Leaf(leaf) = &items[place]
            && (leaf.dtype, leaf.shape.len()) == (own.dtype, own.shape.len())
        {
            let sizes = leaf.shape.iter().zip(&own.shape).map(|(&old, &new)| (old, new as u32));
            let (sizes, mut items) = (Vec::from_iter(sizes), items.clone());
            items.iter_mut().for_each(|item| resize(item, &sizes));
            let first = at as u32 + 1;
            renumber(&mut items, |it| if it == place as u32 { at as u32 } else { first + it });
            return items;
        }
    }
    Vec::new()
}

/// Items that fit after `at`. Most keep its shape, so that its readers meet a view of another kind.
fn follower(at: u32, own: &TensorType, random: &mut Random) -> Vec<Item> {
    let (shape, rank) = (&own.shape, own.shape.len());
    let axis = random.below(rank.max(1) as u64) as usize;
    let length = shape.get(axis).copied().unwrap_or(1);
    let cut = random.below(length as u64 + 1) as usize;
    let mut axes = Vec::from_iter(0..rank);
    random.shuffle(&mut axes);

    let op = |json: Value, inputs: &[u32]| Item::Op(json.to_string(), inputs.into());
    let chain =
        |ops: &[Value]| ops.iter().zip(at..).map(|(it, at)| op(it.clone(), &[at])).collect();
    let slice = |start: usize, count: usize, step: i64| json!({"op": "slice", "axis": axis, "start": start, "count": count, "step": step});
    let pad = |before: usize, after: usize| json!({"op": "pad", "axis": axis, "before": before, "after": after, "value": 0.0});
    let shaped = |name: &str, shape: &[usize]| json!({"op": name, "shape": shape});
    let permute = json!({"op": "permute", "axes": axes});
    let permuted = Vec::from_iter(axes.iter().map(|&it| shape[it]));
    let concat = json!({"op": "concat", "axis": axis});
    let binary = json!({"op": "binary", "function": pick(random, Binary::ALL)});
    let some = &axes[..random.below(rank as u64 + 1) as usize];
    let function = pick(random, Reduce::ALL);
    let reduce =
        |keep| json!({"op": "reduce", "function": function, "axes": some, "keep_axes": keep});
    match random.below(20) {
        0 => chain(&[permute]),
        1 => chain(&[permute, shaped("reshape", shape)]),
        2 => chain(&[shaped("reshape", &permuted)]),
        3 => chain(&[slice(length.saturating_sub(1), length, -1)]),
        4 => chain(&[slice(cut, random.below((length - cut) as u64 + 1) as usize, 1)]),
        5 => chain(&[slice(cut / 2, 1, 1), shaped("broadcast", shape)]),
        6 => chain(&[pad(cut, length - cut), slice(0, length, 2)]),
        7 => chain(&[pad(size(random) as usize, random.below(3) as usize)]),
        8 => chain(&[shaped("broadcast", &[&[size(random) as usize], &shape[..]].concat())]),
        9 => chain(&[reduce(random.chance(0.5))]),
        10 => chain(&[reduce(true), shaped("broadcast", shape)]),
        11 => chain(&[json!({"op": "unary", "function": pick(random, Unary::ALL)})]),
        12 => chain(
            &[pick(random, &[DType::Int64, DType::Uint8]), DType::Float32]
                .map(|to| json!({"op": "cast", "to": to})),
        ),
        13 => {
            let halves = [slice(cut, length - cut, 1), slice(0, cut, 1)].map(|it| op(it, &[at]));
            [&halves[..], &[op(concat, &[at + 1, at + 2])]].concat()
        }
        14 => vec![op(binary, &[at, random.below(u64::from(at) + 1) as u32])],
        15 | 16 => {
            let kind = pick(random, &[Kind::Parameter, Kind::Field, Kind::Constant]);
            let sizes = shape[some.len()..].iter();
            let shape = sizes.map(|&it| if random.chance(0.3) { 1 } else { it as u32 }).collect();
            let fill = Fill::Values(vec![pick(random, &FLOATS)]);
            vec![
                Item::Leaf(Leaf { kind, dtype: own.dtype, shape, fill }),
                op(binary, &[at, at + 1]),
            ]
        }
        17 => vec![Item::Output(at)],
        18 => vec![Item::Averaged(at)],
        _ => vec![Item::Followed(at, pick(random, &[1.0, 0.5]))],
    }
}
