//! What PyTorch would make of a pickle's values: tensors, storages, dictionaries and modules.

use std::fmt;

use trainer_base::limits::WEIGHT_AXES;

use super::pickle::{Call, Id, Pickle, Value};

/// A type's storage class and `torch.dtype`, its name here, and its bytes.
const TYPES: [(&str, &str, &str, usize); 21] = [
    ("FloatStorage", "float32", "F32", 4),
    ("HalfStorage", "float16", "F16", 2),
    ("BFloat16Storage", "bfloat16", "BF16", 2),
    ("DoubleStorage", "float64", "F64", 8),
    ("LongStorage", "int64", "I64", 8),
    ("IntStorage", "int32", "I32", 4),
    ("ShortStorage", "int16", "I16", 2),
    ("CharStorage", "int8", "I8", 1),
    ("ByteStorage", "uint8", "U8", 1),
    ("UntypedStorage", "uint8", "U8", 1),
    ("BoolStorage", "bool", "BOOL", 1),
    ("", "uint16", "U16", 2),
    ("", "uint32", "U32", 4),
    ("", "uint64", "U64", 8),
    ("ComplexFloatStorage", "complex64", "complex64", 8),
    ("ComplexDoubleStorage", "complex128", "complex128", 16),
    ("QInt8Storage", "qint8", "qint8", 1),
    ("QUInt8Storage", "quint8", "quint8", 1),
    ("QInt32Storage", "qint32", "qint32", 4),
    ("QUInt4x2Storage", "quint4x2", "quint4x2", 1),
    ("QUInt2x4Storage", "quint2x4", "quint2x4", 1),
];

/// A parameter of a subclass of a tensor has two.
const WRAPPERS: usize = 4;

pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub count: u64,
    pub bytes: u64,
    dtype: (&'a str, usize),
    /// Before PyTorch 0.4, a storage could be a part of another.
    offset: usize,
}

pub(super) struct Tensor<'a> {
    pub storage: &'a str,
    pub dtype: &'a str,
    width: usize,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Tensor<'_> {
    pub fn lies_within(&self, bytes: u64) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides);
        let last = axes.try_fold(self.offset, |last, (size, stride)| {
            last.checked_add(size.checked_sub(1)?.checked_mul(*stride)?)
        });
        self.shape.contains(&0) || last.is_some_and(|it| (it as u64) < bytes / self.width as u64)
    }
}

/// What an item stands under in a dictionary or a list.
#[derive(Clone, Copy)]
pub(super) enum Key<'a> {
    Name(&'a str),
    Number(i64),
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}

/// An item's key is `None` if it cannot be written in a config.
type Items<'p, 'a> = Box<dyn ExactSizeIterator<Item = Option<(Key<'a>, Id)>> + 'p>;

impl<'a> Pickle<'a> {
    fn call(&self, id: Id) -> Option<(&Call, (&'a str, &'a str), &[Id])> {
        let Value::Call(call) = &self.values[id] else { return None };
        Some((call, self.global(call.callee)?, self.list(call.arguments)?))
    }

    /// The device that it was on makes no difference.
    pub fn storage(&self, id: Id) -> Option<Storage<'a>> {
        let Value::Persistent(parts) = self.values[id] else { return None };
        let &[_, class, key, _device, count, ref part @ ..] = self.list(parts)? else {
            return None;
        };
        let class = self.global(class)?.1;
        let &(.., dtype, width) = TYPES.iter().find(|known| known.0 == class)?;
        let offset = match part.first().and_then(|&part| self.list(part)) {
            Some(&[_, offset, _]) => self.size(offset)?,
            _ => 0,
        };
        let count = self.size(count)? as u64;
        let bytes = count.saturating_mul(width as u64);
        Some(Storage { key: self.name(key)?, count, bytes, dtype: (dtype, width), offset })
    }

    /// A plain tensor, a parameter, or a subclass of either that keeps its values as they do.
    pub fn tensor(&self, id: Id) -> Option<Tensor<'a>> {
        let (_, mut callee, mut arguments) = self.call(id)?;
        for _ in 0..WRAPPERS {
            match (callee, arguments) {
                (
                    ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
                    | ("torch.nn.parameter", "Parameter"),
                    &[inner, ..],
                ) => (_, callee, arguments) = self.call(inner)?,
                (
                    (
                        "torch._tensor" | "torch.tensor",
                        "_rebuild_from_type" | "_rebuild_from_type_v2",
                    ),
                    &[function, _, inner, ..],
                ) => (callee, arguments) = (self.global(function)?, self.list(inner)?),
                (("torch._utils", function), _) => return self.rebuilt(function, arguments),
                _ => break,
            }
        }
        None
    }

    fn rebuilt(&self, function: &str, arguments: &[Id]) -> Option<Tensor<'a>> {
        let (&[storage, offset, shape, strides], rest) = arguments.split_first_chunk()?;
        let storage = self.storage(storage)?;
        // One more argument would say that the values are to be negated or conjugated.
        let (dtype, width) = match (function, rest) {
            ("_rebuild_tensor", []) | ("_rebuild_tensor_v2", [_, _]) => storage.dtype,
            ("_rebuild_tensor_v3", &[_, _, dtype]) => {
                let name = self.global(dtype)?.1;
                let known = TYPES.iter().find(|known| known.1 == name);
                // Only PyTorch's own names are in lower case, so none can pass for one of ours.
                let other = name.starts_with(char::is_lowercase).then_some((name, 1));
                known.map(|known| (known.2, known.3)).or(other)?
            }
            _ => return None,
        };
        let (shape, strides) = (self.sizes(shape)?, self.sizes(strides)?);
        let (offset, storage) = (storage.offset.checked_add(self.size(offset)?)?, storage.key);
        (shape.len() == strides.len()).then_some(Tensor {
            storage,
            dtype,
            width,
            offset,
            shape,
            strides,
        })
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        let sizes = self.list(id).filter(|sizes| sizes.len() <= WEIGHT_AXES)?;
        sizes.iter().map(|&size| self.size(size)).collect()
    }

    /// Those of a dictionary of any class.
    pub fn entries(&self, id: Id) -> Option<Items<'_, 'a>> {
        let entry = |pair: &[Id]| {
            let &[key, value] = pair else { return None };
            match self.values[key] {
                Value::Int(number) => Some((Key::Number(number), value)),
                _ => Some((Key::Name(self.name(key)?), value)),
            }
        };
        let items = match (&self.values[id], self.call(id)) {
            (Value::Dict(items), _) => items,
            // As Python 2 wrote it.
            (_, Some((_, ("collections", "OrderedDict"), &[pairs]))) => {
                let pairs = self.list(pairs)?.iter();
                return Some(Box::new(pairs.map(move |&pair| entry(self.list(pair)?))));
            }
            (_, Some((call, (_, class), _)))
                if class == "OrderedDict" || !call.items.is_empty() =>
            {
                &call.items
            }
            _ => return None,
        };
        Some(Box::new(items.chunks_exact(2).map(entry)))
    }

    /// Those of a dictionary or a list.
    pub fn items(&self, id: Id) -> Option<Items<'_, 'a>> {
        let Some(items) = self.list(id) else { return self.entries(id) };
        let numbered = |(nth, &item)| Some((Key::Number(nth as i64), item));
        Some(Box::new(items.iter().enumerate().map(numbered)))
    }

    /// Every `nn.Module` has `_parameters` among its first attributes.
    pub fn is_module(&self, id: Id) -> bool {
        let Value::Call(call) = &self.values[id] else { return false };
        let attributes = call.state.and_then(|state| self.entries(state));
        let mut first = attributes.into_iter().flatten().take(16).flatten();
        first.any(|(key, _)| matches!(key, Key::Name("_parameters")))
    }

    /// Completes "it is …".
    pub fn describe(&self, id: Id) -> String {
        let what = match (&self.values[id], self.call(id).map(|(_, callee, _)| callee)) {
            _ if self.tensor(id).is_some() => "one tensor",
            _ if self.entries(id).is_some() => "a dictionary",
            (_, Some((_, "_rebuild_sparse_tensor"))) => "a sparse tensor",
            (_, Some((_, "_rebuild_qtensor"))) => "a quantized tensor",
            (_, Some((_, "_rebuild_meta_tensor_no_storage"))) => "a tensor on the meta device",
            (_, Some((module, _))) if module.starts_with("numpy") => "a NumPy value",
            (_, Some((module, name))) => return format!("an object made by `{module}.{name}`"),
            (Value::None, _) => "None",
            (Value::Int(_), _) => "a number",
            (Value::Text(_), _) => "text",
            (Value::List(_), _) => "a list",
            (Value::Other(what), _) => what,
            _ => "an object",
        };
        what.to_owned()
    }
}
