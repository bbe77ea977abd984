//! Checks for every kind: answers that do not depend on the instance or on the order of calls,
//! state that survives a restore, memory that stays flat, and calls that end.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use trainer_base::Fault;

use super::report::{Check, CheckLog, CheckResult, Failure, require};

/// The first stretch of the memory check ends at either of these.
const WARM_UP_CALLS: usize = 2000;
const WARM_UP_TIME: Duration = Duration::from_millis(100);
/// These tell nothing: a cache may still be filling, or a small leak using up the heap's spare room.
const SETTLING_STRETCHES: usize = 2;
/// Then a leak grows memory in each of this many, or by this much in one.
const GROWING_STRETCHES: usize = 4;
const PLAIN_LEAK: usize = 64 << 20;
/// The most times that state is handed to a fresh instance.
const RELAYS: usize = 250;

type Result<T, E = Fault> = std::result::Result<T, E>;
type Call<'a, I> = Box<dyn Fn(&mut I) -> Result<Box<dyn Debug>> + 'a>;

/// A call that can be repeated, on any instance.
pub struct Probe<'a, I> {
    title: String,
    ask: Call<'a, I>,
    /// The same question, put in other calls.
    otherwise: Option<Call<'a, I>>,
}

fn boxed<'a, I, T: Debug + 'static>(ask: impl Fn(&mut I) -> Result<T> + 'a) -> Call<'a, I> {
    Box::new(move |instance| Ok(Box::new(ask(instance)?)))
}

impl<'a, I> Probe<'a, I> {
    pub fn new<T: Debug + 'static>(title: String, ask: impl Fn(&mut I) -> Result<T> + 'a) -> Self {
        Self { title, ask: boxed(ask), otherwise: None }
    }

    /// A call for `count` things, which must give what it does for each alone, last one first.
    pub fn divisible<T: Debug + 'static>(
        title: String,
        count: usize,
        ask: impl Fn(&mut I, std::ops::Range<usize>) -> Result<Vec<T>> + Clone + 'a,
    ) -> Self {
        let whole = ask.clone();
        Self::new(title, move |it| whole(it, 0..count)).or_else(move |it| {
            let backward = (0..count).rev().map(|nth| ask(it, nth..nth + 1));
            Ok(backward
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .rev()
                .flatten()
                .collect::<Vec<_>>())
        })
    }

    #[must_use]
    pub fn or_else<T: Debug + 'static>(self, ask: impl Fn(&mut I) -> Result<T> + 'a) -> Self {
        Self { otherwise: Some(boxed(ask)), ..self }
    }
}

/// As text, in which one NaN equals another and each float has its own spelling.
fn answer<I>(ask: &Call<I>, instance: &mut I) -> Result<String> {
    ask(instance).map(|answer| format!("{answer:?}"))
}

/// How a kind with state saves and restores it.
pub struct SaveRestore<I> {
    pub save: fn(&mut I) -> Result<Vec<u8>>,
    pub restore: fn(&mut I, &[u8]) -> Result<()>,
}

pub struct Invariants<'a, I> {
    pub open: &'a dyn Fn() -> Result<I>,
    pub memory: fn(&I) -> usize,
    /// With this, the probes are a script, whose order matters.
    pub save_restore: Option<SaveRestore<I>>,
    pub probes: Vec<Probe<'a, I>>,
}

impl<I> Invariants<'_, I> {
    pub fn examine(&self, log: &mut CheckLog) {
        self.examine_with(None, log);
    }

    /// `roam` is a call that differs each time, for the memory check alone.
    pub fn examine_with(&self, roam: Option<Probe<I>>, log: &mut CheckLog) {
        // These calls are repeats, and so is whatever they log.
        let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
        let first = std::cell::OnceCell::new();
        let first = || first.get_or_init(|| self.in_order()).as_deref().map_err(Clone::clone);
        match &self.save_restore {
            None => {
                log.check(Check::Fresh, || self.in_fresh_instances(first()?));
                log.check(Check::Order, || self.backward(first()?));
            }
            Some(save_restore) => {
                log.check(Check::State, || self.in_relay(save_restore, first()?));
                log.check(Check::Order, || self.with_saves(save_restore, first()?));
            }
        }
        log.check(Check::Memory, || self.watch_memory(roam.as_ref()));
        log.check(Check::Time, || self.time());
    }

    fn in_order(&self) -> Result<Vec<String>> {
        let mut instance = (self.open)()?;
        self.probes.iter().map(|probe| answer(&probe.ask, &mut instance)).collect()
    }

    fn in_fresh_instances(&self, first: &[String]) -> CheckResult {
        for (probe, first) in self.probes.iter().zip(first) {
            let again = answer(&probe.ask, &mut (self.open)()?)?;
            same(probe, first, &again, "in a fresh instance")?;
        }
        Ok(format!("{} calls give the same answers in a fresh instance", first.len()))
    }

    fn backward(&self, first: &[String]) -> CheckResult {
        let mut instance = (self.open)()?;
        for (probe, first) in self.probes.iter().zip(first).rev() {
            same(probe, first, &answer(&probe.ask, &mut instance)?, "in another order")?;
            if let Some(otherwise) = &probe.otherwise {
                same(probe, first, &answer(otherwise, &mut instance)?, "in pieces")?;
            }
        }
        Ok(format!("{} calls give the same answers in reverse order", first.len()))
    }

    fn in_relay(
        &self,
        SaveRestore { save, restore }: &SaveRestore<I>,
        first: &[String],
    ) -> CheckResult {
        let (mut instance, stride) = ((self.open)()?, first.len().div_ceil(RELAYS));
        for (nth, (probe, first)) in self.probes.iter().zip(first).enumerate() {
            if nth % stride == 0 {
                let saved = save(&mut instance)?;
                instance = (self.open)()?;
                restore(&mut instance, &saved)?;
            }
            let again = answer(&probe.ask, &mut instance)?;
            same(probe, first, &again, "after a save, and a restore in a fresh instance,")?;
        }
        Ok(format!("handed to a fresh instance {} times", first.len().div_ceil(stride)))
    }

    /// A run saves when the clock says so, and asks for pages as it has room.
    fn with_saves(&self, save_restore: &SaveRestore<I>, first: &[String]) -> CheckResult {
        let (mut instance, stride) = ((self.open)()?, first.len().div_ceil(RELAYS));
        for (nth, (probe, first)) in self.probes.iter().zip(first).enumerate() {
            if nth % stride == 0 {
                (save_restore.save)(&mut instance)?;
            }
            let again = answer(probe.otherwise.as_ref().unwrap_or(&probe.ask), &mut instance)?;
            same(probe, first, &again, "with saves between calls, and pages split differently,")?;
        }
        Ok(format!("{} calls give the same answers with saves between them", first.len()))
    }

    /// Each stretch is as long as all before it, so a list that doubles its room grows in each.
    fn watch_memory(&self, roam: Option<&Probe<I>>) -> CheckResult {
        let mut instance = (self.open)()?;
        let start = self.save_restore.as_ref().map(|it| (it.save)(&mut instance)).transpose()?;
        let round = |instance: &mut I| {
            if let (Some(save_restore), Some(start)) = (&self.save_restore, &start) {
                (save_restore.restore)(instance, start)?;
            }
            roam.map(|probe| (probe.ask)(instance)).transpose()?;
            self.probes.iter().try_for_each(|probe| (probe.ask)(instance).map(drop))
        };
        let (began, mut rounds) = (Instant::now(), 0);
        let calls = |rounds| rounds * self.probes.len();
        while rounds == 0 || calls(rounds) < WARM_UP_CALLS && began.elapsed() < WARM_UP_TIME {
            round(&mut instance)?;
            rounds += 1;
        }
        let warm = (self.memory)(&instance);
        for stretch in 0..SETTLING_STRETCHES + GROWING_STRETCHES {
            let before = (self.memory)(&instance);
            (0..rounds).try_for_each(|_| round(&mut instance))?;
            rounds *= 2;
            let growth = (self.memory)(&instance) - before;
            match growth {
                _ if stretch < SETTLING_STRETCHES => {}
                0 => {
                    return Ok(format!("steady at {} after {} calls", size(before), calls(rounds)));
                }
                PLAIN_LEAK.. => break,
                _ => {}
            }
        }
        let (from, to, calls) = (size(warm), size((self.memory)(&instance)), calls(rounds));
        Err(Failure::Wrong(format!("it keeps growing: from {from} to {to} in {calls} calls")))
    }

    /// It fails by `limits.plugin_call`, in whichever check meets that. Here it is only measured.
    fn time(&self) -> CheckResult {
        let (began, mut best) = (Instant::now(), vec![Duration::MAX; self.probes.len()]);
        let mut instance = (self.open)()?;
        let opening = began.elapsed();
        for _ in 0..3 {
            for (probe, best) in self.probes.iter().zip(&mut best) {
                let began = Instant::now();
                (probe.ask)(&mut instance)?;
                *best = began.elapsed().min(*best);
            }
            if self.save_restore.is_some() {
                instance = (self.open)()?;
            }
        }
        let slowest = best.into_iter().zip(&self.probes).max_by_key(|(time, _)| *time);
        let (time, probe) = slowest.ok_or(Failure::Skip("there is no call to time"))?;
        Ok(format!("{opening:.1?} to open; the slowest call, {}, takes {time:.1?}", probe.title))
    }
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

fn same<I>(probe: &Probe<I>, first: &str, again: &str, how: &str) -> Result<(), Failure> {
    require!(first == again, "{} gave {}", probe.title, contrast(first, again, how));
    Ok(())
}

/// The two answers, around the first place where they differ.
fn contrast(first: &str, again: &str, how: &str) -> String {
    let alike = first.bytes().zip(again.bytes()).take_while(|(one, other)| one == other).count();
    let around = |text: &str| {
        let [start, end] =
            [alike.saturating_sub(30), alike + 20].map(|it| text.floor_char_boundary(it));
        let dots = |is_cut| if is_cut { "…" } else { "" };
        format!("`{}{}{}`", dots(start > 0), &text[start..end], dots(end < text.len()))
    };
    format!("{}, and {how} {}", around(first), around(again))
}
