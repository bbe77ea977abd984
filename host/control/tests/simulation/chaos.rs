//! Transient faults, injected from a seed.

use trainer_core::{Key, Random};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InjectedFault {
    Crash,
    /// What it had sent, and had not arrived, is lost too.
    CrashUnheard,
    FailedStart,
    /// Too short to be a fault.
    Pause,
    /// It wakes about when its deadline comes.
    Freeze,
    FreezeForGood,
    /// The step thread alone.
    Stuck,
    /// Work that outlasts every deadline, and progresses.
    Crawl,
    /// Its gradients reach no peer.
    Mute,
    Delay,
    LostCommand,
    LostReport,
    Flip,
    ReadError,
    NonFinite,
    /// The gradients are finite, and one device finds them not to be.
    NonFiniteOnOneRank,
    Stop,
    /// Its ranks die together, and its connection is closed. It may return.
    MachineCrash,
    /// Likewise, but the driver learns of it only from the silence.
    MachineSilence,
    /// One that the job did not start with.
    NewMachine,
}

/// With its chance at each opportunity, which for most is every move of every rank.
pub const INJECTED_FAULTS: [(InjectedFault, f32); 20] = [
    (InjectedFault::Crash, 0.004),
    (InjectedFault::CrashUnheard, 0.004),
    (InjectedFault::FailedStart, 0.3),
    (InjectedFault::Pause, 0.01),
    (InjectedFault::Freeze, 0.002),
    (InjectedFault::FreezeForGood, 0.002),
    (InjectedFault::Stuck, 0.002),
    (InjectedFault::Crawl, 0.001),
    (InjectedFault::Mute, 0.002),
    (InjectedFault::Delay, 0.05),
    (InjectedFault::LostCommand, 0.01),
    (InjectedFault::LostReport, 0.01),
    (InjectedFault::Flip, 0.002),
    (InjectedFault::ReadError, 0.01),
    (InjectedFault::NonFinite, 0.03),
    (InjectedFault::NonFiniteOnOneRank, 0.03),
    (InjectedFault::Stop, 0.002),
    (InjectedFault::MachineCrash, 0.004),
    (InjectedFault::MachineSilence, 0.004),
    (InjectedFault::NewMachine, 0.004),
];

pub struct Chaos {
    pub random: Random,
    chances: [f32; INJECTED_FAULTS.len()],
    /// Faults still to come, delays and pauses aside.
    left: u64,
    pub fired: Vec<InjectedFault>,
}

impl Chaos {
    /// The seed still picks how long everything takes.
    pub fn calm(seed: u64) -> Self {
        Self::of(seed, &[], 0)
    }

    pub fn of(seed: u64, kinds: &[InjectedFault], most: u64) -> Self {
        let mut chances = [0.0; INJECTED_FAULTS.len()];
        for (kind, chance) in INJECTED_FAULTS.into_iter().filter(|(kind, _)| kinds.contains(kind)) {
            chances[kind as usize] = chance;
        }
        Self { random: Key(seed).named("chaos").stream(), chances, left: most, fired: Vec::new() }
    }

    /// Each seed has only some kinds, since one kind may hide what another would show.
    pub fn mixed(seed: u64) -> Self {
        let mut random = Key(seed).named("kinds").stream();
        let kinds =
            INJECTED_FAULTS.into_iter().map(|(kind, _)| kind).filter(|_| random.chance(0.35));
        Self::of(seed, &kinds.collect::<Vec<_>>(), 1 + random.below(12))
    }

    /// `is_recovering` makes it likelier, or few faults would land in those short moments.
    pub fn fires(&mut self, kind: InjectedFault, is_recovering: bool) -> bool {
        let chance = self.chances[kind as usize] * if is_recovering { 4.0 } else { 1.0 };
        let failure_counts = self.left > 0 && chance > 0.0 && self.random.chance(chance.min(0.5));
        if failure_counts {
            self.left -= u64::from(!matches!(kind, InjectedFault::Delay | InjectedFault::Pause));
            self.fired.push(kind);
        }
        failure_counts
    }
}
