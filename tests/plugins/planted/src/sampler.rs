//! Shuffles, and late in the run drops the quarter of the samples whose loss has been lowest.

use trainer_sdk::prelude::*;

use self::Mistake::*;

/// The first epoch without the easy samples.
const PRUNE_AT: u64 = 30;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// A resume brings the dropped samples back, from the next epoch on.
    PrunedNotSaved,
    /// The losses are saved as whole numbers, so a resumed run drops other samples.
    LossesRounded,
    /// Dropped samples get a loss of infinity, which JSON cannot save.
    InfinityInState,
    /// After pruning, the epoch is still planned as long as the set.
    StaleLength,
    /// It asks for `loss`, where the per-sample tensor is `sample_loss`.
    WrongTensorName,
    /// The range stops one short, so the last sample is never drawn.
    SkipsLastSample,
    /// Every epoch has the same shuffle, as when `set_epoch` is forgotten.
    SameShuffle,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    mistake: Option<Mistake>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    /// A moving average for each sample.
    losses: Vec<f32>,
    pruned: Vec<u64>,
    /// This epoch's samples.
    order: Vec<u64>,
}

pub struct Pruning {
    mistake: Option<Mistake>,
    state: State,
}

impl Sampler for Pruning {
    type Config = Config;

    fn open(Config { mistake }: Config, _data: &Description) -> Result<Self> {
        Ok(Self { mistake, state: State::default() })
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        let makes = |mistake| self.mistake == Some(mistake);
        let (tensor, State { losses, pruned, order }) = (self.tensor(), &mut self.state);
        losses.resize(epoch.dataset_length as usize, 0.0);
        *order = (0..epoch.dataset_length - u64::from(makes(SkipsLastSample))).collect();
        if epoch.number == PRUNE_AT {
            pruned.clone_from(order);
            pruned.sort_by(|&a, &b| losses[a as usize].total_cmp(&losses[b as usize]));
            pruned.truncate(order.len() / 4);
            if makes(InfinityInState) {
                pruned.iter().for_each(|&index| losses[index as usize] = f32::INFINITY);
            }
            pruned.sort_unstable();
        }
        order.retain(|index| pruned.binary_search(index).is_err());
        (if makes(SameShuffle) { Key(0) } else { epoch.key }).stream().shuffle(order);

        let length = if makes(StaleLength) { epoch.dataset_length } else { order.len() as u64 };
        Ok(Request::Begin(EpochPlan { length, distinct: true, observe: vec![tensor.into()] }))
    }

    fn index(&self, _epoch: &Epoch, position: u64) -> Result<u64> {
        Ok(self.state.order[position as usize])
    }

    fn observe(&mut self, observation: Observation) -> Result<()> {
        let losses = find(&observation.tensors, self.tensor())?.values::<f32>()?;
        for (&index, loss) in observation.indices.iter().zip(losses) {
            let average = &mut self.state.losses[index as usize];
            *average += 0.1 * (loss - *average);
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        let mut saved = self.state.clone();
        match self.mistake {
            Some(PrunedNotSaved) => saved.pruned.clear(),
            Some(LossesRounded) => saved.losses.iter_mut().for_each(|loss| *loss = loss.round()),
            _ => {}
        }
        state::save(&saved)
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.state = state::restore(saved)?;
        Ok(())
    }
}

impl Pruning {
    fn tensor(&self) -> &'static str {
        if self.mistake == Some(WrongTensorName) { "loss" } else { "sample_loss" }
    }
}
