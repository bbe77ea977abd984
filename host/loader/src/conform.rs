//! Checks that a sample matches its description, so that the device never gets one that does not.

use trainer_core::{
    Batch, DType, Description, Element, Error, Field, Result, Sample, Tensor, bail, ensure,
    with_elements,
};

pub(crate) fn lookup<'a, T>(named: &'a [(String, T)], name: &str) -> Option<&'a T> {
    named.iter().find(|(other, _)| other == name).map(|(_, value)| value)
}

pub fn check(sample: &Sample, description: &Description) -> Result<()> {
    for field in &description.fields {
        let present = match (field.dtype, lookup(&sample.tensors, &field.name)) {
            (None, _) => lookup(&sample.texts, &field.name).is_some(),
            (Some(_), Some(tensor)) => {
                check_tensor(tensor, field, field.classes.len()).map(|()| true)?
            }
            (Some(_), None) => false,
        };
        ensure!(present || field.optional, "field `{}` is missing", field.name);
    }
    let tensors = sample.tensors.iter().map(|(name, _)| name);
    for name in tensors.chain(sample.texts.iter().map(|(name, _)| name)) {
        ensure!(description.field(name).is_ok(), "field `{name}` is not in its description");
    }
    Ok(())
}

/// As [`check`], for a micro-batch. It may hold more than is described, such as lengths.
pub fn check_batch(batch: &Batch, description: &Description) -> Result<()> {
    for field in description.fields.iter().filter(|field| field.dtype.is_some()) {
        let tensor = lookup(&batch.tensors, &field.name);
        let Some(tensor) = tensor else { bail!("field `{}` is missing", field.name) };
        let (mut shape, mut dtype, mut classes) =
            (field.shape.clone(), field.dtype, field.classes.len());
        // Mixing turns a class into the probability of each.
        let is_soft =
            tensor.dtype() == DType::Float32 && tensor.shape.len() == field.shape.len() + 2;
        if is_soft && classes > 0 {
            shape.insert(0, Some(std::mem::take(&mut classes)));
            dtype = Some(DType::Float32);
        }
        shape.insert(0, Some(batch.size));
        // Without the names of classes and columns, which may be very many.
        let stacked = Field { dtype, shape, padding: field.padding, ..Field::text(&field.name) };
        check_tensor(tensor, &stacked, classes)?;
    }
    Ok(())
}

/// Checks a batch that a dataset stacked itself, and makes it match what collation would give. An
/// error has the position of the sample that caused it, if there is one.
pub(crate) fn accept_stack(
    mut batch: Batch,
    description: &Description,
) -> Result<Batch, (Option<usize>, Error)> {
    batch
        .tensors
        .sort_by_key(|(name, _)| description.fields.iter().position(|it| it.name == *name));
    let check_row = |row: usize| {
        let mut tensors = batch.rows(row..row + 1).tensors;
        tensors.iter_mut().for_each(|(_, tensor)| _ = tensor.shape.remove(0));
        check(&Sample { tensors, ..Sample::default() }, description).map_err(|it| (Some(row), it))
    };
    check_row(0)?;
    if batch.tensors.len() != description.fields.len() {
        return Err((None, Error::new("its stack has a field twice")));
    }
    if let Err(error) = check_batch(&batch, description) {
        (1..batch.size).try_for_each(check_row)?;
        return Err((None, error));
    }
    Ok(batch)
}

fn check_tensor(tensor: &Tensor, field: &Field, classes: usize) -> Result<()> {
    let name = &field.name;
    let fits = tensor.shape.len() == field.shape.len()
        && field
            .shape
            .iter()
            .zip(&tensor.shape)
            .all(|(said, size)| said.is_none_or(|s| s == *size));
    if let Some(dtype) = field.dtype.filter(|&dtype| !fits || dtype != tensor.dtype()) {
        let size = |size: &Option<usize>| size.map_or("any".to_owned(), |size| size.to_string());
        let shape = field.shape.iter().map(size).collect::<Vec<_>>().join(", ");
        bail!("field `{name}` is {}, and is described as {dtype} [{shape}]", tensor.tensor_type());
    }
    if let Some(last) = classes.checked_sub(1) {
        let wrong = |class: &f64| !(0.0..=last as f64).contains(class) && *class != field.padding;
        let found = with_elements!(&tensor.elements, values => values.iter().map(|v| v.to_f64()).find(wrong));
        if let Some(class) = found {
            bail!("field `{name}` has class {class}; the classes are 0 to {last}");
        }
    }
    Ok(())
}
