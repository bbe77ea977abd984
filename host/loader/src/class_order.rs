//! A set's classes, matched by name to the training set's, whatever plugin gives them.

use std::collections::HashMap;

use trainer_core::{
    Description, Element, Field, Mode, Named, Result, Role, Tensor, attributes, bail, with_elements,
};
use trainer_sandbox::FieldsAttributes;

/// For each field whose classes are in another order: the training set's number for each.
#[derive(Default)]
pub(crate) struct ClassOrder(Vec<(Field, Vec<i64>)>);

impl ClassOrder {
    /// Also gives `described` the training set's classes.
    pub fn align(
        described: &mut Description,
        role: &Role,
        attributes: &FieldsAttributes,
    ) -> Result<Self> {
        let mut reordered = Vec::new();
        for field in &mut described.fields {
            let trained = role.training.as_ref().and_then(|it| it.field(&field.name).ok());
            let Some(Field { classes: known, .. }) = trained else { continue };
            let is_by_name = match attributes.get(&field.name).and_then(|it| it.class_order) {
                Some(order) => order == attributes::ClassOrder::ByName,
                None => {
                    !is_counting(&field.classes)
                        && (!is_counting(known) || are_numbers(&field.classes))
                }
            };
            if field.classes == *known
                || known.is_empty()
                || field.classes.is_empty()
                || !is_by_name
            {
                continue;
            }
            let places: HashMap<_, _> = known.iter().zip(0..).collect();
            let place = |(name, own): (&String, i64)| match places.get(name) {
                // Two classes may have one name, as in ImageNet.
                _ if known.get(own as usize) == Some(name) => Ok(own),
                Some(&place) => Ok(place),
                None if role.mode == Mode::Predict => Ok(field.padding as i64),
                None => bail!(
                    "its `{}` has the class `{name}`, which the training set lacks",
                    field.name
                ),
            };
            let numbers = field.classes.iter().zip(0..).map(place).collect::<Result<_>>()?;
            field.classes.clone_from(known);
            reordered.push((field.clone(), numbers));
        }
        Ok(Self(reordered))
    }

    /// For a sample's tensors, or a micro-batch's. A number that was no class does not become one.
    pub fn apply(&self, tensors: &mut Named<Tensor>) {
        for (field, numbers) in &self.0 {
            let renumber = |class: f64| match numbers.get(class as usize) {
                _ if class < 0.0 || class == field.padding => class,
                Some(&number) => number as f64,
                None => class.max(field.classes.len() as f64),
            };
            for (_, tensor) in tensors.iter_mut().filter(|(name, _)| *name == field.name) {
                with_elements!(&mut tensor.elements, all => {
                    all.iter_mut().for_each(|it| *it = Element::from_f64(renumber(it.to_f64())))
                });
            }
        }
    }
}

fn are_numbers(classes: &[String]) -> bool {
    classes.iter().all(|name| name.parse::<u64>().is_ok())
}

/// "0", "1" and so on only stand in for names that a file does not have.
fn is_counting(classes: &[String]) -> bool {
    classes.iter().zip(0u64..).all(|(name, place)| name.parse() == Ok(place))
}
