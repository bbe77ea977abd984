//! Formulas of the sizes that vary between micro-batches.

use std::collections::HashMap;

use serde_json::Value as Json;
use trainer_sdk::MAX_ELEMENTS;
use trainer_sdk::prelude::*;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Size {
    Whole(i64),
    Real(f64),
    Symbol(String),
    Call(Function, Vec<Size>),
}

/// With Python's meanings. A truth value is 0 or 1.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    Add,
    Mul,
    Div,
    Pow,
    Mod,
    Min,
    Max,
    Floor,
    Trunc,
    Round,
    Eq,
    Lt,
}

/// The value of each symbol.
#[derive(Default)]
pub struct Sizes(HashMap<String, f64>);

impl Sizes {
    /// A lone symbol takes the size, if it has none yet.
    pub fn bind(&mut self, formula: &Size, size: usize) {
        if let Size::Symbol(name) = formula {
            self.0.entry(name.clone()).or_insert(size as f64);
        }
    }

    pub fn value(&self, formula: &Size) -> Result<f64> {
        let (function, operands) = match formula {
            &Size::Whole(number) => return Ok(number as f64),
            &Size::Real(number) => return Ok(number),
            Size::Symbol(name) => {
                let unknown = || Error::new(format!("no field gives the size `{name}`"));
                return self.0.get(name).copied().ok_or_else(unknown);
            }
            Size::Call(function, operands) => (*function, operands),
        };
        let operands = operands.iter().map(|it| self.value(it)).collect::<Result<Vec<_>>>()?;
        Ok(match (function, &operands[..]) {
            (Function::Add, all) => all.iter().sum(),
            (Function::Mul, all) => all.iter().product(),
            (Function::Min, all) => all.iter().copied().fold(f64::INFINITY, f64::min),
            (Function::Max, all) => all.iter().copied().fold(f64::NEG_INFINITY, f64::max),
            (Function::Div, [a, b]) => a / b,
            (Function::Pow, [a, b]) => a.powf(*b),
            (Function::Mod, [a, b]) => a - b * (a / b).floor(),
            (Function::Floor, [x]) => x.floor(),
            (Function::Trunc, [x]) => x.trunc(),
            (Function::Round, [x]) => x.round_ties_even(),
            (Function::Eq, [a, b]) => f64::from(a == b),
            (Function::Lt, [a, b]) => f64::from(a < b),
            (_, all) => bail!("a formula has a function that does not take {} operands", all.len()),
        })
    }

    pub fn count(&self, formula: &Size) -> Result<usize> {
        let value = self.value(formula)?;
        let is_size = (0.0..=MAX_ELEMENTS as f64).contains(&value) && value.fract() == 0.0;
        ensure!(is_size, "one of its sizes would be {value}");
        Ok(value as usize)
    }

    pub fn fill_in(&self, json: &mut Json) -> Result<()> {
        match json {
            Json::Object(object) if let Some(formula) = object.get("formula") => {
                *json = self.count(&Size::deserialize(formula)?)?.into();
                Ok(())
            }
            Json::Object(object) => object.values_mut().try_for_each(|it| self.fill_in(it)),
            Json::Array(items) => items.iter_mut().try_for_each(|it| self.fill_in(it)),
            _ => Ok(()),
        }
    }
}
