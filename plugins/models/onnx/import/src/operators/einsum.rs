//! Einsum, as matmuls from left to right.

use trainer_sdk::prelude::*;

use super::Operator;
use super::Rule::One;
use crate::call::{Call, check_limit};

pub const OPERATORS: &[Operator] = &[("Einsum", "equation", One(einsum))];

/// A tensor with a label for each axis. An axis under `...` has its place from their end.
struct Term<'g> {
    value: Value<'g>,
    labels: Vec<u8>,
}

fn einsum<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let equation = call.text("equation")?.unwrap_or_default().replace(' ', "");
    let (given, wanted) = equation.split_once("->").unzip();
    let (given, values) = (Vec::from_iter(given.unwrap_or(&equation).split(',')), call.all()?);
    ensure!(
        given.len() == check_limit(values.len(), 64, "inputs")?,
        "it has {} terms",
        given.len()
    );
    let terms = given.iter().zip(&values).map(|(text, value)| {
        let rank = value.shape().len();
        let labels = labels(text, (rank + 3).saturating_sub(text.len()))?;
        ensure!(labels.len() == rank, "{text:?} does not fit {:?}", value.shape());
        Ok(Term { value: value.float()?, labels })
    });
    let mut terms = terms.collect::<Result<Vec<_>>>()?;

    let all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    let dotted = all.iter().filter(|it| !it.is_ascii_alphabetic()).max().map_or(0, |last| last + 1);
    let once = (b'A'..=b'z').filter(|label| all.iter().filter(|it| *it == label).count() == 1);
    let implied = format!("...{}", String::from_iter(once.map(char::from)));
    let wanted = labels(wanted.unwrap_or(&implied), dotted.into())?;

    let mut result = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let later = terms.iter().flat_map(|term| &term.labels);
        result = result.times(next, &Vec::from_iter(later.chain(&wanted).copied()))?;
    }
    result.arranged(&wanted)?.cast(values[0].dtype())
}

fn labels(text: &str, dotted: usize) -> Result<Vec<u8>> {
    let (before, after) = text.split_once("...").unzip();
    let is_valid = text.replacen("...", "", 1).bytes().all(|it| it.is_ascii_alphabetic());
    ensure!(is_valid && text.len() < 16, "{text:.20} is not a valid einsum term");
    let middle = (0..after.map_or(0, |_| dotted as u8)).rev();
    let (before, after) = (before.unwrap_or(text).bytes(), after.unwrap_or_default().bytes());
    let labels: Vec<_> = before.chain(middle).chain(after).collect();
    let repeats = (0..labels.len()).any(|at| labels[..at].contains(&labels[at]));
    ensure!(!repeats, "a diagonal, as in {text:?}, is not supported");
    Ok(labels)
}

impl<'g> Term<'g> {
    fn axes(&self, labels: &[u8]) -> Result<Vec<isize>> {
        let axis = |label: &u8| match self.labels.iter().position(|it| it == label) {
            Some(axis) => Ok(axis as isize),
            None => bail!("no input has the subscript {:?}", char::from(*label)),
        };
        labels.iter().map(axis).collect()
    }

    fn sizes(&self, labels: &[u8]) -> Result<Vec<usize>> {
        self.axes(labels)?.into_iter().map(|axis| self.value.size(axis)).collect()
    }

    fn those(&self, is_it: impl Fn(&u8) -> bool) -> Vec<u8> {
        self.labels.iter().copied().filter(is_it).collect()
    }

    /// With these axes in this order, summed over the others.
    fn arranged(&self, labels: &[u8]) -> Result<Value<'g>> {
        let order = [labels, &self.those(|label| !labels.contains(label))].concat();
        let others = Vec::from_iter(labels.len() as isize..order.len() as isize);
        self.value.permute(&self.axes(&order)?)?.sum(&others)
    }

    /// The axes of `batch`, then one for all of `rows`, and one for all of `columns`.
    fn matrices(&self, [batch, rows, columns]: [&[u8]; 3]) -> Result<Value<'g>> {
        let sides = [self.sizes(rows)?, self.sizes(columns)?].map(|it| it.iter().product());
        let shape = [self.sizes(batch)?, sides.into()].concat();
        self.arranged(&[batch, rows, columns].concat())?.reshape(&shape)
    }

    /// Summed over every axis that is not `kept`.
    fn times(self, other: Self, kept: &[u8]) -> Result<Self> {
        let batch = self.those(|it| other.labels.contains(it) && kept.contains(it));
        let depth = self.those(|it| other.labels.contains(it) && !kept.contains(it));
        let [rows, columns] =
            [&self, &other].map(|term| term.those(|it| kept.contains(it) && !batch.contains(it)));
        let right = other.matrices([&batch, &depth, &columns])?;
        let product = self.matrices([&batch, &rows, &depth])?.matmul(right)?;
        let shape = [&product.shape()[..batch.len()], &self.sizes(&rows)?, &other.sizes(&columns)?];
        Ok(Self {
            value: product.reshape(&shape.concat())?,
            labels: [batch, rows, columns].concat(),
        })
    }
}
