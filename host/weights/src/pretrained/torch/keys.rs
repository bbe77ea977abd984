//! Where in a checkpoint the weights are: following `key`, and looking for a better one.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};

use trainer_graph::Slot;

use super::objects::Key;
use super::pickle::{Id, Pickle};
use crate::pretrained::{LISTED_IN_ERROR, Pretrained};

// These keep the error quick.
const DEEPEST: usize = 6;
const ITEMS_SEARCHED: usize = 200_000;

/// A value, and the way to it from the top.
#[derive(Clone)]
pub(super) struct Place<'a> {
    pub id: Id,
    path: Vec<Key<'a>>,
}

impl<'a> Place<'a> {
    pub fn top(id: Id) -> Self {
        Self { id, path: Vec::new() }
    }

    fn child(&self, key: Key<'a>, id: Id) -> Self {
        Self { id, path: [&self.path[..], &[key]].concat() }
    }

    /// A name may have dots of its own, so the longest that fits is taken.
    pub fn follow(mut self, pickle: &Pickle<'a>, dotted: &str) -> Option<Self> {
        let mut rest = Some(dotted);
        while let Some(dotted) = rest {
            let fitting = pickle.items(self.id)?.flatten().filter_map(|(key, id)| {
                let after = dotted.strip_prefix(&key.to_string())?;
                (after.is_empty() || after.starts_with('.')).then_some((key, id, after))
            });
            let (key, id, after) = fitting.max_by_key(|(.., after)| Reverse(after.len()))?;
            (self, rest) = (self.child(key, id), after.strip_prefix('.'));
        }
        Some(self)
    }

    fn key(&self) -> Option<String> {
        let parts: Vec<_> = self.path.iter().map(Key::to_string).collect();
        (!parts.is_empty()).then(|| parts.join("."))
    }

    pub fn title(&self) -> String {
        self.key().map_or("its top level".to_owned(), |key| format!("`{key}`"))
    }

    /// The lines that make a `state_dict` of the module that is here.
    pub fn unpickling(&self) -> [String; 2] {
        let subscript = |key: &Key| match *key {
            Key::Name(name) => format!("[{}]", serde_json::Value::from(name)),
            Key::Number(number) => format!("[{number}]"),
        };
        let path: String = self.path.iter().map(subscript).collect();
        [
            "If you trust the file, save its weights alone, where its classes can be imported:"
                .to_owned(),
            format!(
                "torch.save(torch.load(OLD, \"cpu\", weights_only=False){path}.state_dict(), NEW)"
            ),
        ]
    }
}

/// A dictionary with tensors in it.
struct Holder<'a> {
    place: Place<'a>,
    tensors: usize,
    /// Shapes tell, since the names may yet need `prefixes`.
    of_wanted_shape: usize,
}

/// Lines on where else the file has tensors, with the setting for the likeliest place. There are
/// none if that is `tried` already.
pub(super) fn advice(
    pickle: &Pickle,
    top: Id,
    tried: Option<Id>,
    setting: &Pretrained,
    wanted: &[Slot],
) -> Vec<String> {
    let (mut holders, module) = search(pickle, top, wanted);
    holders.sort_by_key(|holder| Reverse(holder.of_wanted_shape));
    let mut lines = Vec::new();
    if let Some(best) = holders.first().filter(|best| Some(best.place.id) != tried) {
        let line = |it: &Holder| format!("tensors in {}: {}", it.place.title(), it.tensors);
        lines.extend(holders.iter().take(LISTED_IN_ERROR).map(line));
        if holders.len() > LISTED_IN_ERROR {
            lines.push(format!("and in {} more places", holders.len() - LISTED_IN_ERROR));
        }
        lines.push(format!("To load {}, write under [model]:", best.place.title()));
        lines.push(Pretrained { key: best.place.key(), ..setting.clone() }.to_toml());
    }
    if let Some(module) = module {
        lines.push(format!("{} is a whole pickled nn.Module.", module.title()));
        lines.extend(module.unpickling());
    }
    lines
}

/// Also gives the first module that it meets.
fn search<'a>(
    pickle: &Pickle<'a>,
    top: Id,
    wanted: &[Slot],
) -> (Vec<Holder<'a>>, Option<Place<'a>>) {
    let shapes: HashSet<_> = wanted.iter().map(|slot| &slot.variable.shape).collect();
    let (mut holders, mut module, mut left) = (Vec::new(), None, ITEMS_SEARCHED);
    let (mut waiting, mut seen) = (VecDeque::from([Place::top(top)]), HashSet::from([top]));
    while let Some(place) = waiting.pop_front() {
        // A long list, such as a history of losses, must not use up the search.
        let Some(items) = pickle.items(place.id).filter(|items| items.len() <= left / 2) else {
            continue;
        };
        left -= items.len();
        let mut holder = Holder { place, tensors: 0, of_wanted_shape: 0 };
        for (key, id) in items.flatten() {
            if let Some(tensor) = pickle.tensor(id) {
                holder.tensors += 1;
                holder.of_wanted_shape += usize::from(shapes.contains(&tensor.shape));
            } else if pickle.is_module(id) {
                module.get_or_insert_with(|| holder.place.child(key, id));
            } else if holder.place.path.len() < DEEPEST && seen.insert(id) {
                waiting.push_back(holder.place.child(key, id));
            }
        }
        if holder.tensors > 0 && pickle.entries(holder.place.id).is_some() {
            holders.push(holder);
        }
    }
    (holders, module)
}
