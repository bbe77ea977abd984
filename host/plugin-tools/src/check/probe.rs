//! Calls that can be made again, and the comparison of their answers.

use std::fmt::Debug;

use trainer_base::Fault;

use crate::failure::{Failure, require};

type Result<T, E = Fault> = std::result::Result<T, E>;
pub type Call<'a, I> = Box<dyn Fn(&mut I) -> Result<Box<dyn Debug>> + 'a>;

/// A call that can be repeated, on any instance.
pub struct Probe<'a, I> {
    pub title: String,
    pub ask: Call<'a, I>,
    /// The same question, put in other calls.
    pub otherwise: Option<Call<'a, I>>,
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
pub fn answer<I>(ask: &Call<I>, instance: &mut I) -> Result<String> {
    ask(instance).map(|answer| format!("{answer:?}"))
}

/// The answers of one instance.
pub fn answers<I>(probes: &[Probe<I>], mut instance: I) -> Result<Vec<String>> {
    probes.iter().map(|probe| answer(&probe.ask, &mut instance)).collect()
}

/// Repeated calls repeat whatever they log.
pub fn silence() -> tracing::subscriber::DefaultGuard {
    tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new())
}

pub fn same<I>(probe: &Probe<I>, first: &str, again: &str, how: &str) -> Result<(), Failure> {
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
