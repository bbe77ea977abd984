//! Checks that in evaluation, a model's output for a sample follows from that sample's input alone.

use trainer_base::Fault;
use trainer_core::{Batch, DType, Description, Key, Mode, Named, Tensor, find};

use super::report::CheckResult;
use super::targets::target_of;
use crate::batches::{is_label, numbers, padded, resized, rewrite, trimmed, without_labels};
use crate::failure::{Failure, require, unless_refused};
use crate::network::Network;

/// Of an output's largest value. Kernels may sum in another order for another shape.
const TOLERANCE: f64 = 1e-3;
const MORE_PADDING: usize = 5;
const PADDED_SAMPLES: usize = 8;

pub struct Independence<'a> {
    pub network: Network,
    pub data: &'a Description,
    /// A micro-batch of the evaluation set.
    pub fields: &'a Batch,
}

impl Independence<'_> {
    /// The float outputs with a row a sample. Whole numbers may change by a rounding.
    fn outputs(&mut self, mode: Mode, fields: &Batch, key: Key) -> Result<Named<Tensor>, Fault> {
        let mut all = self.network.outputs(mode, fields, key)?;
        all.retain(|(name, it)| {
            it.dtype() == DType::Float32
                && it.shape.first() == Some(&fields.size)
                && !is_label(name)
        });
        Ok(all)
    }

    fn evaluated(&mut self, fields: &Batch) -> Result<Named<Tensor>, Fault> {
        self.outputs(Mode::Evaluate, fields, Key(0))
    }

    pub fn twice(&mut self) -> CheckResult {
        for (mode, name) in [(Mode::Evaluate, "evaluation"), (Mode::Predict, "prediction")] {
            let [first, again] = [0, 1].map(|key| self.outputs(mode, self.fields, Key(key)));
            same(&first?, &again?, &format!("in a second {name}"))?;
        }
        Ok("it draws nothing at random in evaluation or prediction".into())
    }

    pub fn alone(&mut self) -> CheckResult {
        let size = self.fields.size;
        for mode in [Mode::Evaluate, Mode::Predict] {
            let tensors = self.outputs(mode, self.fields, Key(0))?;
            let together = Batch { size, tensors, ..Batch::default() };
            for rows in [0..1, size - 1..size, 1..3] {
                let how = format!("in a micro-batch of {}", rows.len());
                let apart = self.outputs(mode, &self.fields.rows(rows.clone()), Key(0));
                let apart = apart.map_err(|fault| Failure::from(fault).when(&how))?;
                let wanted = together.rows(rows).tensors;
                require!(
                    wanted.iter().all(|(name, _)| name != "output")
                        || find(&apart, "output").is_ok(),
                    "{how}, `output` has lost its batch axis"
                );
                same(&wanted, &apart, &how)?;
            }
        }
        Ok(format!("samples get the same outputs alone as among {size}"))
    }

    /// The smallest samples of `many` are tried first, since padding is most of their rows.
    pub fn padding(&mut self, many: &Batch, has_time: impl Fn() -> bool) -> CheckResult {
        let elements = |it: &Batch| it.tensors.iter().map(|(_, it)| it.count()).sum::<usize>();
        let mut lone = Vec::from_iter((0..many.size).map(|row| (row, trimmed(many, row))));
        lone.sort_by_key(|(_, it)| elements(it));
        let mut tried = 0;
        for (row, bare) in lone.into_iter().take(PADDED_SAMPLES) {
            if tried > 0 && !has_time() {
                break;
            }
            // It may have a least size, and a greatest.
            let Some(wanted) = unless_refused(self.evaluated(&bare))? else { continue };
            let others =
                [many.rows(row..row + 1), padded(&bare, self.data, MORE_PADDING, |_| true)];
            for other in others.iter().filter(|it| it.types() != bare.types()) {
                if let Some(found) = unless_refused(self.evaluated(other))? {
                    same(&wanted, &found, "with padding")?;
                    tried += 1;
                }
            }
        }
        let refused = Failure::Skip("it refuses the sizes that were tried");
        (tried > 0).then(|| "padding changes no output".into()).ok_or(refused)
    }

    /// With `is_meant`, the data is the author's choice for this model.
    pub fn labels(&mut self, is_meant: bool) -> CheckResult {
        let (wanted, mut other) = (self.evaluated(self.fields)?, self.fields.clone());
        let labels = Vec::from_iter(self.data.fields.iter().filter(|it| is_label(&it.name)));
        if labels.is_empty() {
            return Err(Failure::Skip("the samples have no labels"));
        }
        for field in labels {
            let classes = field.classes.len() as f64;
            let Ok(tensor) = other.tensor_mut(&field.name) else { continue };
            match tensor.dtype() {
                _ if classes > 0.0 => {
                    rewrite(tensor, |_, was| if was < 0.0 { was } else { (was + 1.0) % classes })
                }
                DType::Float32 => rewrite(tensor, |_, was| was + 1.0),
                _ => {}
            }
        }
        same(&wanted, &self.evaluated(&other)?, "with other labels")?;
        let predicted = self.outputs(Mode::Predict, &without_labels(self.fields), Key(0));
        predicted.map_err(|fault| Failure::from(fault).when("in prediction, without labels"))?;
        match is_meant && self.sees_no_later_token()? {
            true => {
                Ok("it reads no labels, and no token after the one that it predicts from".into())
            }
            false => Ok("it reads no labels in evaluation or prediction".into()),
        }
    }

    /// Where the target is the next token, the later tokens are labels too. False if it is not.
    fn sees_no_later_token(&mut self) -> Result<bool, Failure> {
        let mut lone = trimmed(self.fields, 0);
        let (Ok(input), targets) = (lone.tensor("input"), target_of(&lone)) else {
            return Ok(false);
        };
        let (tokens, length) = (numbers(input), input.count());
        let is_next = |(next, target): (&f64, &f64)| next == target || *target < 0.0;
        if input.dtype() != DType::Int64
            || input.shape != [1, targets.len()]
            || length < 4
            || !tokens[1..].iter().zip(&targets).all(is_next)
            || targets[..length - 1].iter().all(|&target| target < 0.0)
        {
            return Ok(false);
        }
        let (wanted, kept) = (self.evaluated(&lone)?, length / 2);
        let other = |was: f64| tokens.iter().copied().find(|&it| it != was).unwrap_or(was);
        rewrite(
            lone.tensor_mut("input")?,
            |place, was| if place < kept { was } else { other(was) },
        );
        let early = |outputs: Named<Tensor>| {
            let cut = outputs.into_iter().filter_map(|(name, it)| {
                let shape = match it.shape[..] {
                    [1, places, classes] if places == length && classes != length => {
                        [1, kept, classes]
                    }
                    [1, classes, places] if places == length && classes != length => {
                        [1, classes, kept]
                    }
                    _ => return None,
                };
                Some((name, resized(&it, &shape, 0.0)))
            });
            Vec::from_iter(cut)
        };
        let (wanted, found) = (early(wanted), early(self.evaluated(&lone)?));
        same(&wanted, &found, "with other tokens after those that it predicts from")?;
        Ok(!wanted.is_empty())
    }
}

/// Outputs that have grown with padding are compared where both have values.
fn same(wanted: &Named<Tensor>, found: &Named<Tensor>, how: &str) -> Result<(), Failure> {
    for (name, wanted) in wanted {
        let Ok(found) = find(found, name) else { continue };
        let (old, new) = (&wanted.shape, &found.shape);
        require!(old.len() == new.len(), "{how}, `{name}` is {new:?} and not {old:?}");
        let shared = Vec::from_iter(old.iter().zip(new).map(|(old, new)| *old.min(new)));
        let [wanted, found] = [wanted, found].map(|it| numbers(&resized(it, &shared, 0.0)));
        let largest =
            wanted.iter().filter(|it| it.is_finite()).fold(0.0, |most, it| it.abs().max(most));
        let differs = |(one, other): &(&f64, &f64)| {
            one != other && (*one - *other).abs() > TOLERANCE * largest
        };
        if let Some((wanted, found)) = wanted.iter().zip(&found).find(differs) {
            return Err(Failure::Wrong(format!(
                "{how}, a sample's `{name}` changes from {wanted:.4e} to {found:.4e}"
            )));
        }
    }
    Ok(())
}
