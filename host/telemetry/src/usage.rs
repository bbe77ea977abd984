//! Adds up the ranks' profiles into `usage` events, and notices when loading is the bottleneck.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trainer_base::profile::{PluginId, Profile, TimeCategory};

use crate::event::{PluginUsage, RankUsage, Seconds, Usage};

const WINDOW: Duration = Duration::from_secs(2);
/// With many ranks windows are longer, so that the log grows no faster.
const WINDOW_A_RANK: Duration = Duration::from_millis(100);
/// Loading is the bottleneck if ranks wait for samples this share of the time, for this many
/// windows in a row.
const HELD_BACK_SHARE: f64 = 0.3;
const HELD_BACK_WINDOWS: u32 = 2;
const LOADING_KINDS: [&str; 2] = ["dataset", "transform"];

#[derive(Default)]
struct Window {
    ranks: BTreeMap<usize, [Duration; 3]>,
    plugins: BTreeMap<Arc<PluginId>, Duration>,
    /// A fault's waits say nothing of the usual speed.
    is_disturbed: bool,
}

pub struct UsageTracker {
    window: Window,
    opened: Instant,
    slow_windows: u32,
    has_advised: bool,
    loader_threads: usize,
}

impl UsageTracker {
    pub fn new(loader_threads: usize) -> Self {
        let (window, opened) = (Window::default(), Instant::now());
        Self { window, opened, slow_windows: 0, has_advised: false, loader_threads }
    }

    /// The supervisor has no rank.
    pub fn add(&mut self, rank: Option<usize>, profile: &Profile) {
        if let Some(rank) = rank {
            let categories = self.window.ranks.entry(rank).or_default().iter_mut();
            categories.zip(profile.categories).for_each(|(total, more)| *total += more);
        }
        for (plugin_id, time) in &profile.plugins {
            *self.window.plugins.entry(plugin_id.clone()).or_default() += *time;
        }
    }

    pub fn disturb(&mut self) {
        self.window.is_disturbed = true;
    }

    pub fn is_due(&self) -> bool {
        self.opened.elapsed() >= WINDOW.max(WINDOW_A_RANK * self.window.ranks.len() as u32)
    }

    /// Ends the window. Gives its event and, once per run, advice.
    pub fn close(
        &mut self,
        step: u64,
        memory: impl Fn(usize) -> Option<u64>,
    ) -> (Usage, Option<String>) {
        let (is_full, window) = (self.is_due(), mem::take(&mut self.window));
        self.opened = Instant::now();
        let ranks = window.ranks.iter().map(|(&rank, categories)| {
            let [loading, compute, waiting] = categories.map(seconds);
            RankUsage { rank, loading, compute, waiting, memory: memory(rank) }
        });
        let plugins = window.plugins.iter().map(|(id, &time)| PluginUsage {
            plugin: id.plugin.clone(),
            kind: id.kind.clone(),
            seconds: seconds(time),
        });
        let usage = Usage { step, ranks: ranks.collect(), plugins: plugins.collect() };

        let advice = self.advice(&window).filter(|_| is_full && !window.is_disturbed);
        self.slow_windows = if advice.is_some() { self.slow_windows + 1 } else { 0 };
        let is_news = self.slow_windows >= HELD_BACK_WINDOWS;
        (usage, advice.filter(|_| is_news && !mem::replace(&mut self.has_advised, true)))
    }

    fn advice(&self, window: &Window) -> Option<String> {
        // Ranks that wait for a peer which waits for samples are held back by loading too.
        let shares = window.ranks.values().map(|categories| {
            categories[TimeCategory::Loading as usize].div_duration_f64(categories.iter().sum())
        });
        let share = shares.reduce(f64::max).filter(|&share| share >= HELD_BACK_SHARE)?;
        let loaders = window.plugins.iter().filter(|(it, _)| LOADING_KINDS.contains(&&*it.kind));
        let (plugin_id, time) = loaders.clone().max_by_key(|(_, time)| **time)?;
        let (PluginId { kind, plugin }, threads) = (&**plugin_id, self.loader_threads);
        let its_share = time.div_duration_f64(loaders.map(|(_, time)| time).sum());
        let remedy = match &**kind {
            "dataset" => "keep its files smaller or on a faster disk",
            _ => "make it cheaper, or apply it to the files beforehand",
        };
        Some(format!(
            "data loading is the bottleneck: a rank waits for samples {:.0}% of the time, and \
             {kind} plugin {plugin:?} takes {:.0}% of the loading; try more loader.threads (now \
             {threads}), or {remedy}",
            100.0 * share,
            100.0 * its_share,
        ))
    }
}

fn seconds(time: Duration) -> Seconds {
    Seconds(time.as_micros() as f64 / 1e6)
}
