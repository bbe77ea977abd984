//! Rearranging micro-batches: other rows, other padding, no labels.

use trainer_core::{Batch, Description, Element, Field, Sample, Tensor, with_elements};

/// The fields that have a row for each object.
pub const OBJECT_FIELDS: [&str; 4] = ["boxes", "labels", "crowds", "object_ids"];

/// Whether samples to predict lack that field. Also true of such a field's lengths.
pub fn is_label(name: &str) -> bool {
    let field = name.split('.').next().unwrap_or_default();
    matches!(field, "target" | "truths") || OBJECT_FIELDS.contains(&field)
}

pub fn without_labels(batch: &Batch) -> Batch {
    let mut batch = batch.clone();
    batch.tensors.retain(|(name, _)| !is_label(name));
    batch.texts.retain(|(name, _)| !is_label(name));
    batch
}

pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    with_elements!(&tensor.elements, all => all.iter().map(|it| it.to_f64()).collect())
}

/// Left, top, right and bottom.
pub fn boxes(sample: &Sample) -> Option<&[[f32; 4]]> {
    let tensor = sample.tensor("boxes").ok().filter(|it| matches!(it.shape[..], [_, 4]))?;
    Some(tensor.values().ok()?.as_chunks().0)
}

/// Replaces each element by a function of its place and its value.
pub fn rewrite(tensor: &mut Tensor, mut value: impl FnMut(usize, f64) -> f64) {
    with_elements!(&mut tensor.elements, all => for (place, it) in all.iter_mut().enumerate() {
        *it = Element::from_f64(value(place, it.to_f64()));
    });
}

/// Those rows, in that order. A tensor without a row a sample stays whole.
pub fn select_rows(tensor: &Tensor, size: usize, rows: &[usize]) -> Tensor {
    let Some((_, rest)) = tensor.shape.split_first().filter(|(first, _)| **first == size) else {
        return tensor.clone();
    };
    let each: usize = rest.iter().product();
    let elements = with_elements!(&tensor.elements, all => {
        Element::wrap(rows.iter().flat_map(|row| &all[row * each..][..each]).copied().collect())
    });
    Tensor { shape: [&[rows.len()], rest].concat(), elements }
}

pub fn select(batch: &Batch, rows: &[usize]) -> Batch {
    let tensors =
        batch.tensors.iter().map(|(name, it)| (name.clone(), select_rows(it, batch.size, rows)));
    let texts = batch.texts.iter().map(|(name, all)| {
        (name.clone(), rows.iter().filter_map(|&row| all.get(row).cloned()).collect())
    });
    Batch { size: rows.len(), tensors: tensors.collect(), texts: texts.collect() }
}

/// Cut or padded at the end of each axis. `shape` has as many axes as the tensor.
pub fn resized(tensor: &Tensor, shape: &[usize], padding: f64) -> Tensor {
    fn copy<T: Copy>((from, old): (&[T], &[usize]), (to, new): (&mut [T], &[usize])) {
        if old.len() <= 1 || from.is_empty() || to.is_empty() {
            let shared = from.len().min(to.len());
            return to[..shared].copy_from_slice(&from[..shared]);
        }
        let rows = from.chunks(from.len() / old[0]).zip(to.chunks_mut(to.len() / new[0]));
        rows.for_each(|(from, to)| copy((from, &old[1..]), (to, &new[1..])));
    }
    let elements = with_elements!(&tensor.elements, all => {
        let mut made = vec![Element::from_f64(padding); shape.iter().product()];
        copy((all, &tensor.shape), (&mut made, shape));
        Element::wrap(made)
    });
    Tensor { shape: shape.into(), elements }
}

/// With `extra` more padding along each axis that varies, in the fields that `chosen` picks.
pub fn padded(
    batch: &Batch,
    data: &Description,
    extra: usize,
    chosen: impl Fn(&Field) -> bool,
) -> Batch {
    let mut batch = batch.clone();
    for field in data.fields.iter().filter(|field| chosen(field)) {
        if let Ok(tensor) = batch.tensor_mut(&field.name)
            && tensor.shape.len() == 1 + field.shape.len()
        {
            let mut shape = tensor.shape.clone();
            let varying = shape[1..].iter_mut().zip(&field.shape).filter(|(_, it)| it.is_none());
            varying.for_each(|(size, _)| *size += extra);
            *tensor = resized(tensor, &shape, field.padding);
        }
    }
    batch
}

/// One sample as a micro-batch of its own, with no padding.
pub fn trimmed(batch: &Batch, row: usize) -> Batch {
    let lone = batch.rows(row..row + 1);
    let trim = |(name, tensor): &(String, Tensor)| {
        let lengths = lone.tensor(&format!("{name}.lengths")).map_or(Vec::new(), numbers);
        let sizes = lengths.iter().zip(tensor.shape.iter().skip(1));
        let shape =
            Vec::from_iter([1].into_iter().chain(sizes.map(|(&own, &all)| all.min(own as _))));
        let fits = !lengths.is_empty() && shape.len() == tensor.shape.len();
        (name.clone(), if fits { resized(tensor, &shape, 0.0) } else { tensor.clone() })
    };
    Batch { tensors: lone.tensors.iter().map(trim).collect(), ..lone.clone() }
}

/// The samples as they were before they were padded and stacked.
pub fn unstack(batch: &Batch) -> Vec<Sample> {
    let sample = |row| {
        let lone = trimmed(batch, row);
        let is_own = |name: &str| {
            let present = lone.tensor(&format!("{name}.present"));
            !name.ends_with(".lengths")
                && !name.ends_with(".present")
                && present.map_or(true, |it| numbers(it) != [0.0])
        };
        let texts = lone.texts.iter().filter(|(name, _)| is_own(name));
        let texts = texts.map(|(name, one)| (name.clone(), one.concat())).collect();
        let tensors = lone.tensors.iter().filter(|(name, _)| is_own(name)).map(|(name, it)| {
            let shape = it.shape.strip_prefix(&[1]).unwrap_or(&it.shape).into();
            (name.clone(), Tensor { shape, elements: it.elements.clone() })
        });
        Sample { name: String::new(), tensors: tensors.collect(), texts }
    };
    (0..batch.size).map(sample).collect()
}
